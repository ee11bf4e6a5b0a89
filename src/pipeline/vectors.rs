//! Writes a matrix of f32 whose rows come one block after another.

use crate::error::ensure;
use crate::io::files::{Draft, at, parent_of};
use candle_core::{Error, Result, Tensor};
use npyz::WriterBuilder;
use safetensors::tensor::{Dtype, Metadata, TensorInfo};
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
    pub fn create(path: &Path, may_replace: bool) -> Result<Self> {
        let ending = path.extension().unwrap_or_default().to_ascii_lowercase();
        ensure!(
            ending == "npy" || ending == "safetensors",
            "{path:?}: expected a name that ends in .npy or .safetensors"
        );
        let spool = tempfile::tempfile_in(parent_of(path)).map_err(at(path))?;
        let (vectors, mut start) =
            (Self { path: path.into(), is_npy: ending == "npy", spool, rows: 0 }, [0; 18]);
        let is_ours = path.is_file()
            && File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok()
            && vectors.header(0)?.starts_with(&start);
        ensure!(
            !path.exists() || is_ours || path.is_file() && may_replace,
            "{path:?} exists, and embed did not write it: expected a new name, or --force"
        );
        Ok(vectors)
    }

    /// Both formats start with the length of their text, which may end in spaces.
    fn header(&self, width: usize) -> Result<Vec<u8>> {
        let mut header = Vec::new();
        if self.is_npy {
            let options = npyz::WriteOptions::<f32>::new()
                .default_dtype()
                .shape(&[self.rows as u64, width as u64]);
            drop(options.writer(&mut header).begin_nd()?);
            // Candle's reader takes no comma after the last size.
            let text = String::from_utf8_lossy(&header.split_off(10)).replace(", )", ")");
            header.extend(text.trim_end().bytes());
            header[8..10].copy_from_slice(&(HEADER_BYTES as u16 - 10).to_le_bytes());
        } else {
            let tensor = TensorInfo {
                dtype: Dtype::F32,
                shape: vec![self.rows, width],
                data_offsets: (0, 4 * self.rows * width),
            };
            header.extend((HEADER_BYTES as u64 - 8).to_le_bytes());
            serde_json::to_writer(
                &mut header,
                &Metadata::new(None, vec![("embeddings".into(), tensor)])?,
            )
            .map_err(Error::msg)?;
        }
        header.resize(HEADER_BYTES - 1, b' ');
        header.push(if self.is_npy { b'\n' } else { b' ' });
        Ok(header)
    }

    pub fn add(&mut self, rows: &Tensor) -> Result<()> {
        self.rows += rows.dim(0)?;
        self.spool.write_all(&crate::ops::storage::bytes_in(rows)?).map_err(at(&self.path))
    }

    pub fn finish(mut self, width: usize) -> Result<()> {
        let header = self.header(width)?;
        let draft = Draft::write(&self.path, |file| {
            self.spool.rewind()?;
            Ok(std::io::copy(&mut header.chain(&self.spool), file).map(drop)?)
        });
        draft?.publish()
    }
}
