//! Writes a matrix of f32 whose rows come one block after another.

use anyhow::{Context, Result, bail, ensure};
use candle_core::Tensor;
use candle_sparse::tuning::Draft;
use std::fs::File;
use std::io::{Read, Seek, Write};
use std::path::{Path, PathBuf};

/// Our headers are padded to this length, as no other tool's are, which tells our files from the user's.
const HEADER_BYTES: usize = 448;

pub struct Vectors {
    path: PathBuf,
    is_npy: bool,
    /// It has no name, so a run that is killed leaves nothing.
    spool: File,
    rows: usize,
}

impl Vectors {
    pub fn create(path: &Path, input: &Path, may_replace: bool) -> Result<Self> {
        let ending = path.extension().unwrap_or_default().to_ascii_lowercase();
        if ending != "npy" && ending != "safetensors" {
            bail!("{path:?}: expected a name that ends in .npy or .safetensors");
        }
        let folder =
            path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
        let spool = tempfile::tempfile_in(folder).with_context(|| format!("{path:?}"))?;
        let vectors = Self { path: path.into(), is_npy: ending == "npy", spool, rows: 0 };
        if let Ok(existing) = path.canonicalize() {
            ensure!(
                input.canonicalize().ok() != Some(existing),
                "{path:?} is the input: expected another file"
            );
            let (mut start, own) = ([0; 24], vectors.header(0));
            let is_ours = File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok()
                && own.starts_with(&start);
            ensure!(
                path.is_file() && (is_ours || may_replace),
                "{path:?} exists, and embed did not write it: expected a new name, or --force"
            );
        }
        Ok(vectors)
    }

    fn header(&self, width: usize) -> Vec<u8> {
        let (rows, bytes) = (self.rows, 4 * self.rows * width);
        let (mut header, text) = if self.is_npy {
            let text =
                format!("{{'descr': '<f4', 'fortran_order': False, 'shape': ({rows}, {width}), }}");
            ([&b"\x93NUMPY\x01\x00"[..], &(HEADER_BYTES as u16 - 10).to_le_bytes()].concat(), text)
        } else {
            let text = format!(
                r#"{{"embeddings":{{"dtype":"F32","shape":[{rows},{width}],"data_offsets":[0,{bytes}]}}}}"#
            );
            ((HEADER_BYTES as u64 - 8).to_le_bytes().into(), text)
        };
        header.extend(text.bytes());
        header.resize(HEADER_BYTES - 1, b' ');
        header.push(if self.is_npy { b'\n' } else { b' ' });
        header
    }

    pub fn add(&mut self, rows: &Tensor) -> Result<()> {
        let bytes: Vec<_> =
            rows.flatten_all()?.to_vec1::<f32>()?.into_iter().flat_map(f32::to_le_bytes).collect();
        self.rows += rows.dim(0)?;
        self.spool.write_all(&bytes).with_context(|| format!("{:?}", self.path))
    }

    pub fn finish(mut self, width: usize) -> Result<()> {
        let header = self.header(width);
        let draft = Draft::write(&self.path, |file| {
            self.spool.rewind()?;
            Ok(std::io::copy(&mut header.chain(&self.spool), file).map(drop)?)
        });
        Ok(draft?.publish()?)
    }
}
