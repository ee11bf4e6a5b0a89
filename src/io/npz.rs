//! SciPy's `.npz`: a zip archive of NumPy arrays.

use super::arrays::{Arrays, check_values};
use super::npy::Array;
use crate::error::{ensure, fail};
use crate::format::{Csr, Entries, MAX_DIM, check_dims, check_entries, check_pointers, entry_rows};
use candle_core::{Error, Result};
use npyz::WriterBuilder;
use std::io::{Read, Seek, Write};
use zip::{ZipArchive, ZipWriter};

/// SciPy's name of the format, and of its two index arrays.
fn names(arrays: Arrays) -> [&'static str; 3] {
    match arrays {
        Arrays::Csr => ["csr", "indptr", "indices"],
        Arrays::Csc => ["csc", "indptr", "indices"],
        Arrays::Coo => ["coo", "row", "col"],
    }
}

struct Data {
    shape: Vec<usize>,
    values: Vec<f32>,
    is_boolean: bool,
}

struct Archive<R>(ZipArchive<R>);

impl<R: Read + Seek> Archive<R> {
    fn array<T>(&mut self, name: &str, using: impl FnOnce(Array) -> Result<T>) -> Result<T> {
        let Ok(mut member) = self.0.by_name(&format!("{name}.npy")) else {
            fail!("no readable array {name:?}: expected a file from scipy.sparse.save_npz");
        };
        let mut bytes = Vec::new();
        let read = member.read_to_end(&mut bytes).map_err(Error::from);
        read.and_then(|_| using(Array::parse(&bytes)?))
            .map_err(|error| Error::Msg(format!("array {name:?}: {error}")))
    }

    fn indices(&mut self, name: &str) -> Result<Vec<u32>> {
        self.array(name, |array| {
            array.numbers(|at, index| {
                ensure!(
                    f64::from(index as u32) == index,
                    "{index} at position {at}: expected a whole number from 0 to {}",
                    u32::MAX
                );
                Ok(index as u32)
            })
        })
    }

    fn data(&mut self) -> Result<Data> {
        self.array("data", |array| {
            let values = array.numbers(|_, value| Ok(value as f32))?;
            check_entries(values.len())?;
            check_values(&values)?;
            Ok(Data { shape: array.shape(), values, is_boolean: array.is_boolean() })
        })
    }

    /// The coordinates of each value in the blocks of a BSR matrix.
    fn block_places(
        &mut self,
        (rows, cols): (usize, usize),
        shape: &[usize],
    ) -> Result<(Vec<u32>, Vec<u32>)> {
        let (count, height, width) = match *shape {
            [count, height @ (1..), width @ (1..)] if rows % height == 0 && cols % width == 0 => {
                (count, height, width)
            }
            _ => fail!(
                "blocks of shape {shape:?}: expected [count, height, width] that tile {rows} x {cols}"
            ),
        };
        let (pointers, indices, across) =
            (self.indices("indptr")?, self.indices("indices")?, cols / width);
        ensure!(indices.len() == count, "{} block indices: expected {count}", indices.len());
        check_pointers(&pointers, rows / height, count)?;
        if let Some(at) = indices.iter().position(|&index| index as usize >= across) {
            fail!("block index {} at position {at}: expected one below {across}", indices[at]);
        }
        let (height, width) = (height as u32, width as u32);
        let inside = |(down, across)| {
            (0..height * width)
                .map(move |at| (down * height + at / width, across * width + at % width))
        };
        Ok(entry_rows(&pointers).zip(indices).flat_map(inside).unzip())
    }

    /// A diagonal's values are numbered by their column, and those outside the matrix are padding.
    fn diagonals(
        &mut self,
        (rows, cols): (usize, usize),
        shape: &[usize],
        values: &[f32],
    ) -> Result<Csr> {
        let offsets =
            self.array("offsets", |array| array.numbers(|_, offset| Ok(offset as i64)))?;
        let length = match *shape {
            [count, length] if count == offsets.len() => length,
            _ => fail!("diagonals of shape {shape:?}: expected [{}, length]", offsets.len()),
        };
        let entries =
            offsets.iter().zip(values.chunks(length.max(1))).flat_map(|(&offset, values)| {
                let placed =
                    values.iter().take(cols).zip(0i64..).map(move |(&value, column)| {
                        (column.saturating_sub(offset), column, value)
                    });
                placed
                    .filter(|entry| (0..rows as i64).contains(&entry.0))
                    .map(|(row, column, value)| (row as u32, column as u32, value))
            });
        let (row_ids, col_ids, values): (Vec<_>, Vec<_>, Vec<_>) = entries.collect();
        Arrays::Coo.join(Entries { dims: (rows, cols), values: &values }, &row_ids, &col_ids)
    }
}

pub fn read(file: impl Read + Seek) -> Result<Csr> {
    let mut archive = Archive(ZipArchive::new(file).map_err(Error::msg)?);
    let format = archive.array("format", |array| Ok(array.text()))?;
    let dims = match archive.indices("shape")?[..] {
        [rows, cols] => (rows as usize, cols as usize),
        ref other => fail!(
            "a shape of {} dimensions: expected rows and columns, each at most {MAX_DIM}",
            other.len()
        ),
    };
    check_dims(dims)?;
    let Data { shape, values, is_boolean } = archive.data()?;
    let known = [Arrays::Csr, Arrays::Csc, Arrays::Coo]
        .into_iter()
        .find(|&arrays| names(arrays)[0] == format);
    let (arrays, (first, second)) = match (known, format.as_str()) {
        (Some(Arrays::Coo), _) if archive.0.index_for_name("coords.npy").is_some() => {
            let mut row_ids = archive.indices("coords")?;
            let (got, count) = (row_ids.len(), values.len());
            ensure!(got == 2 * count, "{got} coords: expected 2 x {count}");
            let col_ids = row_ids.split_off(count);
            (Arrays::Coo, (row_ids, col_ids))
        }
        (Some(arrays), _) => {
            (arrays, (archive.indices(names(arrays)[1])?, archive.indices(names(arrays)[2])?))
        }
        (_, "bsr") => (Arrays::Coo, archive.block_places(dims, &shape)?),
        (_, "dia") => return archive.diagonals(dims, &shape, &values),
        _ => fail!("the format {format:?}: expected csr, csc, coo, bsr or dia"),
    };
    let matrix = arrays.join(Entries { dims, values: &values }, &first, &second)?;
    // In SciPy, true and true add up to true.
    Ok(if is_boolean { matrix.map_values(|_| 1.0) } else { matrix })
}

pub fn write(file: impl Write + Seek, matrix: Csr, arrays: Arrays) -> Result<()> {
    let ([format, first_name, second_name], (rows, cols)) = (names(arrays), matrix.dims());
    let (first, second, values) = arrays.split(matrix)?;
    let mut archive = ZipWriter::new(file);
    add(&mut archive, "format", "|S3", &[], [format.as_bytes()])?;
    add(&mut archive, "shape", "<i8", &[2], &[rows as i64, cols as i64])?;
    for (name, indices) in [(first_name, first), (second_name, second)] {
        add(
            &mut archive,
            name,
            "<i4",
            &[indices.len() as u64],
            bytemuck::cast_slice::<u32, i32>(&indices),
        )?;
    }
    add(&mut archive, "data", "<f4", &[values.len() as u64], &values)?;
    archive.finish().map(drop).map_err(Error::msg)
}

fn add<'a, T: npyz::Serialize + ?Sized + 'a>(
    archive: &mut ZipWriter<impl Write + Seek>,
    name: &str,
    kind: &str,
    shape: &[u64],
    items: impl IntoIterator<Item = &'a T>,
) -> Result<()> {
    let is_large = shape.iter().product::<u64>() >= 1 << 29;
    let options = zip::write::SimpleFileOptions::DEFAULT
        .compression_method(zip::CompressionMethod::Deflated)
        .large_file(is_large);
    archive.start_file(format!("{name}.npy"), options).map_err(Error::msg)?;
    let (mut buffered, kind) =
        (std::io::BufWriter::new(archive), npyz::DType::Plain(kind.parse().map_err(Error::msg)?));
    let mut writer =
        npyz::WriteOptions::<T>::new().dtype(kind).shape(shape).writer(&mut buffered).begin_nd()?;
    items.into_iter().try_for_each(|item| writer.push(item))?;
    writer.finish()?;
    Ok(buffered.flush()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn coords_stand_for_rows_and_columns() -> Result<()> {
        let mut archive = ZipWriter::new(std::io::Cursor::new(Vec::new()));
        add(&mut archive, "format", "|S3", &[], [&b"coo"[..]])?;
        add(&mut archive, "shape", "<i8", &[2], &[2i64, 3])?;
        add(&mut archive, "coords", "<i4", &[2, 2], &[0i32, 1, 2, 0])?;
        add(&mut archive, "data", "<f4", &[2], &[1f32, 2.0])?;
        assert_eq!(read(archive.finish().unwrap())?.to_dense()?, [0.0, 0.0, 1.0, 2.0, 0.0, 0.0]);
        Ok(())
    }

    #[test]
    fn duplicate_booleans_stay_one() -> Result<()> {
        let mut archive = ZipWriter::new(std::io::Cursor::new(Vec::new()));
        add(&mut archive, "format", "|S3", &[], [&b"coo"[..]])?;
        add(&mut archive, "shape", "<i8", &[2], &[1i64, 3])?;
        add(&mut archive, "row", "<i4", &[4], &[0i32; 4])?;
        add(&mut archive, "col", "<i4", &[4], &[0i32, 0, 1, 2])?;
        add(&mut archive, "data", "|b1", &[4], &[true, true, false, true])?;
        assert_eq!(read(archive.finish().unwrap())?.to_dense()?, [1.0, 0.0, 1.0]);
        Ok(())
    }
}
