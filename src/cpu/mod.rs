//! Packed layouts and SIMD kernels over slices. Inputs and sums are f32 whatever the weights are.

pub(crate) mod attention;
mod broadcast;
mod candidates;
mod convolution;
mod csr;
mod dense;
mod exact;
pub(crate) mod experts;
mod gather;
mod math;
mod matrix;
mod panels;
mod quantized;
pub(crate) mod rowwise;
mod select;
mod simd;
mod skipping;
mod slabs;
mod steps;
mod strided;
#[cfg(test)]
mod tests;
pub(crate) mod threads;
mod tiled;
pub(crate) mod training;
mod transpose;
mod widened;

pub(crate) use candidates::Rows;
pub(crate) use convolution::{convolve_dense, convolve_depthwise, convolve_packed, fold, patches};
pub(crate) use csr::{Places, sparse_product};
pub(crate) use dense::multiply_dense;
pub(crate) use gather::gather_product;
pub(crate) use matrix::Matrix;
pub(crate) use select::{Rule, kept_entries, mask, top_k};
pub use simd::InstructionSet;
pub(crate) use strided::{Stack, multiply_stacks};
pub(crate) use tiled::Tiled;
pub(crate) use transpose::transposed;

use crate::error::{Error, Result, prefer_huge_pages};

/// Zeros whose pages are first touched by the threads that write them.
fn zeroed<T: bytemuck::Zeroable>(count: usize) -> Result<Vec<T>> {
    let mut zeros = bytemuck::allocation::try_zeroed_vec(count)
        .map_err(|()| Error::new(format!("no memory for a result of {count} values")))?;
    prefer_huge_pages(&mut zeros);
    Ok(zeros)
}

/// Row-major values, each times its column's scale.
fn scaled_columns(values: &[f32], scales: &[f32]) -> Vec<f32> {
    let mut scaled = Vec::with_capacity(values.len());
    for row in values.chunks(scales.len()) {
        scaled.extend(row.iter().zip(scales).map(|(value, scale)| value * scale));
    }
    scaled
}

/// A structure with the values that were packed for it.
pub struct Filled<'a, S, T> {
    structure: &'a S,
    values: &'a [T],
}

impl<S, T> std::ops::Deref for Filled<'_, S, T> {
    type Target = S;

    #[inline(always)]
    fn deref(&self) -> &S {
        self.structure
    }
}
