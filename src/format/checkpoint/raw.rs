//! A tensor as a file holds it, and where such tensors come from.

use crate::element::Float;
use crate::error::{Result, ensure, fail};
use crate::precision::Bits;
use bytemuck::{Pod, pod_read_unaligned};
use safetensors::Dtype;
use std::ops::Range;

/// Little-endian and row-major.
pub struct Raw {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

pub fn float_of(dtype: Dtype) -> Option<Float> {
    match dtype {
        Dtype::F32 => Some(Float::F32),
        Dtype::F16 => Some(Float::F16),
        Dtype::BF16 => Some(Float::BF16),
        _ => None,
    }
}

impl Raw {
    pub fn of_floats(values: &[f32], float: Float, shape: Vec<usize>) -> Self {
        let dtype = match float {
            Float::F32 => Dtype::F32,
            Float::F16 => Dtype::F16,
            Float::BF16 => Dtype::BF16,
        };
        Self { dtype, shape, bytes: float.to_bytes(values) }
    }

    pub fn of_sizes(sizes: impl IntoIterator<Item = usize>) -> Self {
        let bytes: Vec<_> =
            sizes.into_iter().flat_map(|size| (size as i64).to_le_bytes()).collect();
        Self { dtype: Dtype::I64, shape: vec![bytes.len() / 8], bytes }
    }

    fn each<T: Pod, U>(&self, convert: impl Fn(T) -> U) -> Vec<U> {
        self.bytes
            .chunks_exact(size_of::<T>())
            .map(|bytes| convert(pod_read_unaligned(bytes)))
            .collect()
    }

    pub fn floats(&self) -> Result<Vec<f32>> {
        Ok(match (float_of(self.dtype), self.dtype) {
            (Some(float), _) => float.to_floats(&self.bytes),
            (_, Dtype::F64) => self.each(|value: f64| value as f32),
            (_, Dtype::F8_E4M3) => self.each(|code| Bits::Fp8.level(code)),
            (_, Dtype::I8) => self.each(|value: i8| value.into()),
            _ => self.integers()?.into_iter().map(|value| value as f32).collect(),
        })
    }

    pub fn integers(&self) -> Result<Vec<i64>> {
        Ok(match self.dtype {
            Dtype::I64 => self.each(|value: i64| value),
            Dtype::I32 => self.each(|value: i32| value.into()),
            Dtype::U32 => self.each(|value: u32| value.into()),
            Dtype::I8 => self.each(|value: i8| value.into()),
            Dtype::U8 | Dtype::BOOL => self.each(|value: u8| value.into()),
            other => fail!("a tensor of {other:?}: expected another type"),
        })
    }

    /// Judges by a sample whether about a quarter or more is zero, so that the matrix is smaller
    /// and faster packed.
    pub fn is_mostly_pruned(&self) -> bool {
        const SAMPLES: u64 = 4096;
        /// The sample of a layer that is pruned by a quarter must not fall short.
        const LEAST_ZEROS: f64 = 0.22;
        let Some(size) = float_of(self.dtype).map(Float::bytes) else { return false };
        let count = (self.bytes.len() / size) as u64;
        let is_zero = |sample: &u64| {
            // A multiplicative hash falls in step with no pattern.
            let at = (sample.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 16) % count;
            let value = &self.bytes[at as usize * size..][..size];
            value[size - 1] & 0x7f == 0 && value[..size - 1].iter().all(|&byte| byte == 0)
        };
        count > 0 && (0..SAMPLES).filter(is_zero).count() as f64 >= LEAST_ZEROS * SAMPLES as f64
    }
}

/// Tensors by their whole names.
pub trait Tensors {
    fn has(&self, name: &str) -> bool;

    /// A source that hides the type in its file gives the tensor as `wanted`.
    fn read(&self, name: &str, wanted: Dtype) -> Result<Raw>;

    fn hides_types(&self) -> bool {
        false
    }

    /// The sizes of the blocks of weights that share a scale, which only a model's config states.
    fn scale_blocks(&self) -> &[[usize; 2]] {
        &[]
    }

    /// The type and the shape, which a file knows without reading the tensor.
    fn header(&self, name: &str) -> Result<(Dtype, Vec<usize>)> {
        self.read(name, Dtype::F32).map(|raw| (raw.dtype, raw.shape))
    }

    /// Some runs of its row-major elements, which lie inside the tensor, one after another. A file reads no others.
    fn read_spans(&self, name: &str, spans: &[Range<usize>]) -> Result<Raw> {
        let Raw { dtype, bytes, .. } = self.read(name, Dtype::F32)?;
        let size = dtype.bitsize() / 8;
        let parts: Vec<_> =
            spans.iter().map(|span| &bytes[span.start * size..span.end * size]).collect();
        Ok(Raw { dtype, shape: vec![spans.iter().map(Range::len).sum()], bytes: parts.concat() })
    }

    fn bytes(&self, name: &str) -> Result<Vec<u8>> {
        let Raw { dtype, bytes, .. } = self.read(name, Dtype::U8)?;
        ensure!(dtype == Dtype::U8, "{name:?} is {dtype:?}: expected U8");
        Ok(bytes)
    }

    fn integers(&self, name: &str) -> Result<Vec<i64>> {
        self.read(name, Dtype::I64)?.integers()
    }

    /// The shape of a vector, a matrix or a stack of matrices, which is the tensor `name`.
    fn stored_shape(&self, name: &str) -> Result<Vec<usize>> {
        let sizes = self.integers(name)?;
        ensure!(
            (1..=3).contains(&sizes.len()) && sizes.iter().all(|&size| size > 0),
            "a stored shape of {:?}: expected one to three positive sizes",
            &sizes[..sizes.len().min(8)]
        );
        let shape: Vec<_> = sizes.into_iter().map(|size| size as usize).collect();
        crate::format::check_dense_dims(as_matrix(&shape))?;
        Ok(shape)
    }
}

/// All sizes but the last count as rows.
pub fn as_matrix(shape: &[usize]) -> (usize, usize) {
    let (&cols, others) = shape.split_last().unwrap_or((&1, &[]));
    (others.iter().fold(1, |rows, &size| rows.saturating_mul(size)), cols)
}
