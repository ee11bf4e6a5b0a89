//! A matrix as three files of little-endian 32-bit numbers.

use super::arrays::{Arrays, check_values};
use super::files::{Draft, at};
use crate::error::{ensure, fail, filled};
use crate::format::{Csr, Entries, check_dims, check_entries, check_pointers};
use candle_core::Result;
use std::io::{Read, Write};
use std::path::Path;

/// A file of exactly `count` words.
fn words(path: &Path, count: usize) -> Result<Vec<u32>> {
    let expected = 4 * count.max(1) as u64;
    let mut file = std::fs::File::open(path)
        .map_err(|error| at(path)(format!("{error}, so 0 bytes: expected {expected}")))?;
    let size = file.metadata().map_err(at(path))?.len();
    ensure!(size == expected, "{path:?} has {size} bytes: expected {expected}");
    check_entries(count).map_err(at(path))?;
    let mut words = filled(0u32, count.max(1))?;
    file.read_exact(bytemuck::cast_slice_mut(&mut words)).map_err(at(path))?;
    words.iter_mut().for_each(|word| *word = u32::from_le(*word));
    Ok(words)
}

fn indices(path: &Path, count: usize) -> Result<Vec<u32>> {
    let indices = words(path, count)?;
    match indices.iter().position(|&index| (index as i32) < 0) {
        Some(at) => {
            fail!("{path:?} has {} at position {at}: expected 0 or more", indices[at] as i32)
        }
        None => Ok(indices),
    }
}

pub fn read(dims: (usize, usize), arrays: Arrays, paths: [&Path; 3]) -> Result<Csr> {
    check_dims(dims)?;
    let (first, count) = if arrays == Arrays::Coo {
        // Where two files agree, the third is the wrong one.
        let mut sizes = paths.map(|path| path.metadata().map_or(0, |file| file.len() as usize));
        sizes.sort();
        (indices(paths[0], sizes[1] / 4)?, sizes[1] / 4)
    } else {
        let lines = if arrays == Arrays::Csr { dims.0 } else { dims.1 };
        let pointers = indices(paths[0], lines + 1)?;
        let count = pointers[lines] as usize;
        check_pointers(&pointers, lines, count).map_err(at(paths[0]))?;
        (pointers, count)
    };
    let (second, values) = (indices(paths[1], count)?, bytemuck::cast_vec(words(paths[2], count)?));
    check_values(&values).map_err(at(paths[2]))?;
    arrays
        .join(Entries { dims, values: &values }, &first, &second)
        .map_err(|error| format!("{paths:?}: {error}"))
        .map_err(candle_core::Error::Msg)
}

pub fn write(matrix: Csr, arrays: Arrays, paths: [&Path; 3]) -> Result<()> {
    let (rows, cols) = matrix.dims();
    ensure!(
        rows > 0 && cols > 0,
        "a matrix of {rows} x {cols}: expected at least one row and column"
    );
    ensure!(
        paths[0] != paths[1] && paths[1] != paths[2] && paths[0] != paths[2],
        "{paths:?}: expected three different files"
    );
    let (mut first, mut second, mut values) = arrays.split(matrix)?;
    // Empty files are refused as failed writes, so a matrix of zeros lists its first one.
    if values.is_empty() {
        if arrays == Arrays::Coo {
            first.push(0)
        } else {
            first[1..].fill(1)
        }
        (second, values) = (vec![0], vec![0.0]);
    }
    let draft = |(path, words): (&Path, Vec<u32>)| {
        Draft::write(path, |file| {
            Ok(words.iter().try_for_each(|word| file.write_all(&word.to_le_bytes()))?)
        })
    };
    let drafts: Vec<_> = paths
        .into_iter()
        .zip([first, second, bytemuck::cast_vec(values)])
        .map(draft)
        .collect::<Result<_>>()?;
    drafts.into_iter().try_for_each(Draft::publish)
}
