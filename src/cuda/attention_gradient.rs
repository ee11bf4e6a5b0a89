//! Launches of `kernels/attention_gradient.cu`.

use super::attention::{Attention, takes};
use super::gpu::{Grid, Source, shared_layout, source};
use super::input::{Input, optional};
use crate::element::Float;
use crate::error::ensure;
use crate::format::{Geometry, check_entries};
use candle_core::backend::BackendStorage;
use candle_core::{CudaStorage, DType, Result};

static KERNELS: Source = source!("attention_gradient");
const SIZES: [usize; 3] = [32, 64, 128];
const OWN_ROWS: usize = 64;

/// Whether there is a kernel for the gradients of such heads.
pub fn takes_gradient(dtype: DType, size: usize) -> bool {
    takes(dtype, size) && size <= SIZES[SIZES.len() - 1]
}

#[repr(C)]
struct Parameters {
    /// Queries, keys, values, the result, and its gradient.
    inputs: [u64; 5],
    gradients: [u64; 3],
    softmaxes: u64,
    starts: u64,
    bias: u64,
    bias_strides: [i64; 4],
    /// Texts, heads, key heads, a head's size, queries, keys, and the window's two sides.
    sizes: [u32; 8],
    scale: f32,
}
shared_layout!(Parameters, 160, inputs: 0, gradients: 40, softmaxes: 64, starts: 72, bias: 80, bias_strides: 88, sizes: 120, scale: 152);

impl Attention<'_> {
    /// Those of the queries, the keys and the values, from the result and its gradient. All five are contiguous.
    ///
    /// # Safety
    /// As for `run`.
    pub unsafe fn gradients(&self, y: Input, of_y: Input) -> Result<[CudaStorage; 3]> {
        let (Geometry { texts, heads, key_heads, size, queries, keys, window, scale }, [q, k, v]) =
            (self.geometry, self.operands);
        let (gpu, float): (_, Float) = (q.gpu()?, q.0.dtype().try_into()?);
        let at = |input: Input, like: Input| input.items(&gpu, float.into(), like.count());
        let inputs = [at(q, q)?, at(k, k)?, at(v, k)?, at(y, q)?, at(of_y, q)?];
        ensure!(
            takes_gradient(float.into(), size) && inputs.iter().all(|at| at.is_multiple_of(16)),
            "attention got heads whose gradient no kernel takes"
        );
        let outputs = [
            gpu.output(float, q.count())?,
            gpu.output(float, k.count())?,
            gpu.output(float, k.count())?,
        ];
        let (softmaxes, (bias, bias_strides)) =
            (gpu.buffer(16 * q.count() / size)?, self.bias_place(&gpu)?);
        let parameters = Parameters {
            inputs,
            gradients: outputs.each_ref().map(|output| output.at),
            softmaxes: softmaxes.at,
            starts: optional(self.starts, &gpu, DType::U32, 2 * (texts + 1))?,
            bias,
            bias_strides,
            sizes: [texts, heads, key_heads, size, queries, keys, window.before, window.after]
                .map(|size| size as u32),
            scale,
        };
        let padded = super::plan::width_for(&SIZES, size);
        let shared_bytes = 2 * (OWN_ROWS + if padded > 64 { 32 } else { 64 }) * (2 * padded + 16);
        for (name, heads, tokens) in [("by_query", heads, queries), ("by_key", key_heads, keys)] {
            let blocks = texts * heads * tokens.div_ceil(OWN_ROWS);
            check_entries(blocks)?;
            let grid = Grid { shared_bytes, ..Grid::new([blocks, 1], [128, 1, 1]) };
            // SAFETY: the caller's, and the results were just sized.
            unsafe {
                gpu.launch(
                    &KERNELS,
                    format!("{name}_{}_{padded}", float.name()),
                    grid,
                    &[&parameters],
                )
            }?;
        }
        let [of_queries, of_keys, of_values] = outputs;
        Ok([gpu.finish(of_queries)?, gpu.finish(of_keys)?, gpu.finish(of_values)?])
    }
}
