//! A sparse matrix to and from its files.

use super::files::{Draft, at};
use super::{Arrays, market, npz, raw};
use crate::error::fail;
use crate::format::{Csr, Host};
use crate::{SparseActivations, SparseMatrix};
use candle_core::{DType, Device, Result};
use flate2::{Compression, bufread::MultiGzDecoder, write::GzEncoder};
use std::fs::File;
use std::io::BufReader;
use std::path::Path;

#[derive(PartialEq)]
enum Kind {
    Market,
    GzippedMarket,
    Npz,
}

impl Kind {
    fn of(path: &Path) -> Result<Self> {
        let ending = path.extension().unwrap_or_default().to_ascii_lowercase();
        Ok(match ending.to_str() {
            Some("mtx" | "mm") => Self::Market,
            Some("gz")
                if Self::of(&path.with_extension("")).is_ok_and(|inner| inner == Self::Market) =>
            {
                Self::GzippedMarket
            }
            Some("npz") => Self::Npz,
            _ => fail!("{path:?}: expected a name that ends in .mtx, .mtx.gz or .npz"),
        })
    }
}

impl SparseActivations {
    /// Writes [`to_matrix`](Self::to_matrix) as [`SparseMatrix::save`] does: a name that ends in `.npz` gives what
    /// `scipy.sparse.load_npz` reads.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.to_matrix()?.save(path)
    }
}

impl SparseMatrix {
    /// Reads a Matrix Market file (`.mtx`, `.mtx.gz`) or SciPy's `.npz`, by its ending. Duplicates
    /// are summed, and values rounded to f32 and then to `dtype`.
    ///
    /// # Errors
    /// If the file is damaged, or holds complex or non-finite values. The message names the line or
    /// the position. The limits are those of [`from_coo`](Self::from_coo).
    pub fn load(path: impl AsRef<Path>, dtype: DType, device: &Device) -> Result<Self> {
        let path = path.as_ref();
        let kind = Kind::of(path)?;
        let file = BufReader::with_capacity(1 << 18, File::open(path).map_err(at(path))?);
        let rows = match kind {
            Kind::Market => market::read(file),
            Kind::GzippedMarket => market::read(BufReader::new(MultiGzDecoder::new(file))),
            Kind::Npz => npz::read(file),
        };
        rows.and_then(|rows| Self::from_host(Host::Csr(rows), dtype, device)).map_err(at(path))
    }

    /// Writes what [`load`](Self::load) reads: `coordinate real general`, or CSR in an `.npz`. The
    /// file appears whole or not at all, here and in the other ways to save.
    ///
    /// # Errors
    /// If the name has another ending, or writing fails.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        match Kind::of(path.as_ref())? {
            Kind::Npz => self.save_npz(path, Arrays::Csr),
            _ => self.save_matrix_market(path, "coordinate real general"),
        }
    }

    /// Writes Matrix Market in the form that its banner would name, such as `array integer symmetric`.
    ///
    /// # Errors
    /// If that form would not give the same matrix back.
    pub fn save_matrix_market(&self, path: impl AsRef<Path>, form: &str) -> Result<()> {
        let (path, form, rows) = (path.as_ref(), form.parse()?, self.finite_rows()?);
        let draft = Draft::write(path, |file| {
            if Kind::of(path).ok() != Some(Kind::GzippedMarket) {
                return market::write(file, &rows, form);
            }
            let mut packed = std::io::BufWriter::new(GzEncoder::new(file, Compression::default()));
            market::write(&mut packed, &rows, form)?;
            Ok(packed.into_inner().map_err(|error| error.into_error())?.try_finish()?)
        });
        draft?.publish()
    }

    /// Writes what `scipy.sparse.load_npz` reads, with f32 values and 32-bit indices.
    ///
    /// # Errors
    /// If a value is not finite, or writing fails.
    pub fn save_npz(&self, path: impl AsRef<Path>, arrays: Arrays) -> Result<()> {
        Draft::write(path.as_ref(), |file| npz::write(file, self.finite_rows()?, arrays))?.publish()
    }

    /// Reads three little-endian files: the two i32 index arrays of `arrays`, then f32 values.
    ///
    /// # Errors
    /// If a file is missing, empty or of the wrong length, and as for [`from_csr`](Self::from_csr).
    pub fn load_raw(
        dims: (usize, usize),
        arrays: Arrays,
        paths: [impl AsRef<Path>; 3],
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        Self::from_host(
            Host::Csr(raw::read(dims, arrays, paths.each_ref().map(AsRef::as_ref))?),
            dtype,
            device,
        )
    }

    /// Writes what [`load_raw`](Self::load_raw) reads.
    ///
    /// # Errors
    /// If a value is not finite, a side is 0, two paths are the same, or writing fails.
    pub fn save_raw(&self, arrays: Arrays, paths: [impl AsRef<Path>; 3]) -> Result<()> {
        raw::write(self.finite_rows()?, arrays, paths.each_ref().map(AsRef::as_ref))
    }

    /// What could not be read back is not written.
    fn finite_rows(&self) -> Result<Csr> {
        let host = crate::format::Host::Csr(self.rows()?);
        host.check_finite()?;
        Ok(host.into_csr())
    }
}
