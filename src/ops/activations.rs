//! The largest entries of each token.

use super::product::EmptyProduct;
use super::selection::{self, Scatter};
use super::storage::{check_operand, contiguous};
use super::structure::Structure;
use crate::cpu::Rule;
use crate::element::Float;
use crate::error::ensure;
use crate::format::{Encoded, check_selection, decode_indices};
use crate::pattern::kept_by_ratio;
use candle_core::{D, DType, Device, Result, Shape, Tensor};

/// The same number of entries from each token of a tensor, with their indices.
///
/// Tokens lie along the last dimension. NaN ranks highest, ties go to the lower index, and indices
/// rise within a token. Gradients reach the kept entries.
///
/// ```
/// use candle_core::{Device, Tensor};
/// use candle_sparse::SparseActivations;
///
/// let x = Tensor::new(&[[1f32, -4., 3., 2.]], &Device::Cpu)?;
/// let kept = SparseActivations::top_k(&x, 2)?;
/// assert_eq!(kept.indices()?.to_vec2::<u32>()?, [[1, 2]]);
/// assert_eq!(kept.to_dense()?.to_vec2::<f32>()?, [[0., -4., 3., 0.]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone)]
pub struct SparseActivations {
    /// Contiguous.
    pub(super) values: Tensor,
    /// The bytes of little-endian indices, which Candle has no 16-bit type for.
    pub(super) indices: Tensor,
    pub(super) dims: Vec<usize>,
}

impl SparseActivations {
    /// The `k` entries of the largest magnitude in each token.
    ///
    /// # Shapes
    /// `x` is `[.., width]`, and the kept values are `[.., k]`.
    ///
    /// # Errors
    /// If `k` is above the width, or `x` is a scalar or not f32, f16 or bf16.
    pub fn top_k(x: &Tensor, k: usize) -> Result<Self> {
        Self::select(x, Rule::Largest(k), k)
    }

    /// As [`top_k`](Self::top_k), but the `k` highest values, as a sparse autoencoder takes them.
    pub fn top_k_signed(x: &Tensor, k: usize) -> Result<Self> {
        Self::select(x, Rule::Highest(k), k)
    }

    /// [`top_k`](Self::top_k) of a share of the width, rounded half up, and at least one entry for
    /// a ratio above 0.
    ///
    /// # Errors
    /// Also if the ratio is not between 0 and 1.
    pub fn keep_ratio(x: &Tensor, ratio: f64) -> Result<Self> {
        Self::top_k(x, kept_by_ratio(check_selection(x.dims(), 0)?.1, ratio)?)
    }

    fn select(x: &Tensor, rule: Rule, k: usize) -> Result<Self> {
        Float::try_from(x.dtype())?;
        check_selection(x.dims(), k)?;
        let (x, dims) = (contiguous(x)?, x.dims().to_vec());
        let shape = with_last(&dims, k);
        if shape.elem_count() == 0 {
            let indices = Tensor::zeros(0, DType::U8, x.device())?;
            return Ok(Self { values: EmptyProduct::of(&x, shape)?, indices, dims });
        }
        let (indices, values) = selection::top_k(&x, rule, shape)?;
        let mut selected = Self { values, indices, dims };
        if x.track_op() {
            selected.values = x.gather(&selected.indices()?, D::Minus1)?;
        }
        Ok(selected)
    }

    /// The shape of the dense tensor.
    pub fn dims(&self) -> &[usize] {
        &self.dims
    }

    /// The kept values, `[.., k]`.
    pub fn values(&self) -> &Tensor {
        &self.values
    }

    /// Their indices, `[.., k]` in u32. They are held more narrowly, so this makes a new tensor.
    pub fn indices(&self) -> Result<Tensor> {
        let (count, device) = (self.values.elem_count(), self.values.device());
        if count == 0 || !device.is_cuda() {
            return Tensor::from_vec(self.host_indices()?, self.values.shape(), device);
        }
        let bytes = self.indices.reshape((count, ()))?.to_dtype(DType::U32)?;
        let byte =
            |place: usize| bytes.narrow(1, place, 1)?.affine(f64::from(1 << (8 * place)), 0.0);
        (1..bytes.dim(1)?)
            .try_fold(byte(0)?, |sum, place| sum + byte(place)?)?
            .reshape(self.values.shape())
    }

    /// The bytes that the values and the indices hold: 16-bit indices up to a width of 65,536.
    pub fn size_in_bytes(&self) -> usize {
        super::storage::bytes_of(&self.values) + self.indices.elem_count()
    }

    /// The tensor with zeros in place of what was dropped.
    pub fn to_dense(&self) -> Result<Tensor> {
        if self.values.elem_count() == 0 {
            return EmptyProduct::of(&self.values, self.dims().into());
        }
        selection::where_kernels_run(self, |this| this.values.apply_op1(Scatter(this.clone())))
    }

    /// The product with a dense matrix, of which it reads only the rows that it needs. Gradients
    /// reach the values and the matrix.
    ///
    /// # Shapes
    /// `[.., features] × [features, outputs]` gives `[.., outputs]`. A matrix that is not
    /// contiguous is copied first.
    ///
    /// # Errors
    /// If the matrix has another height, device or dtype. On the CPU, f32 values take any matrix.
    pub fn matmul(&self, matrix: &Tensor) -> Result<Tensor> {
        let (width, k) = (self.width(), self.values.dim(D::Minus1)?);
        ensure!(
            matches!(*matrix.dims(), [height, _] if height == width),
            "a matrix of shape {:?}: expected [{width}, outputs]",
            matrix.dims()
        );
        Float::try_from(matrix.dtype())?;
        check_operand("activations", &self.values, matrix.dtype(), matrix.device())?;
        let shape = super::storage::output_shape(&self.values, (matrix.dim(1)?, k))?;
        if self.values.elem_count() == 0 || shape.elem_count() == 0 {
            return EmptyProduct::of(&self.values, shape);
        }
        if !self.values.track_op() && !matrix.track_op() {
            let product = |this: &Self| {
                selection::gather_product(this, &matrix.to_device(this.values.device())?, shape)
            };
            return selection::where_kernels_run(self, product);
        }
        let starts = (0..=self.values.elem_count() as u32).step_by(k).collect();
        let structure = Structure::new(width, starts, self.host_indices()?, matrix.device())?;
        structure
            .matmul(&self.values.flatten_all()?, &matrix.to_dtype(self.values.dtype())?)?
            .reshape(shape)
    }

    /// The versioned, little-endian form that `docs/formats.md` describes.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let (float, k) = (self.values.dtype().try_into()?, self.values.dim(D::Minus1)?);
        let (indices, values) =
            (super::storage::bytes_in(&self.indices)?, super::storage::bytes_in(&self.values)?);
        Ok(Encoded { dims: self.dims.clone(), k, float, indices: &indices, values: &values }
            .to_bytes())
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote.
    ///
    /// # Errors
    /// If the buffer is cut, padded or inconsistent, or of a newer version.
    pub fn from_bytes(bytes: &[u8], device: &Device) -> Result<Self> {
        let Encoded { dims, k, float, indices, values } = Encoded::parse(bytes)?;
        let shape = with_last(&dims, k);
        let values = match values {
            [] => Tensor::zeros(shape, float.into(), device)?,
            _ => Tensor::from_raw_buffer(values, float.into(), shape.dims(), device)?,
        };
        Ok(Self { values, indices: Tensor::from_slice(indices, indices.len(), device)?, dims })
    }

    pub(super) fn width(&self) -> usize {
        self.dims[self.dims.len() - 1]
    }

    pub(super) fn host_indices(&self) -> Result<Vec<u32>> {
        Ok(decode_indices(&super::storage::bytes_in(&self.indices)?, self.width()))
    }
}

fn with_last(dims: &[usize], last: usize) -> Shape {
    [&dims[..dims.len() - 1], &[last]].concat().into()
}

impl std::fmt::Debug for SparseActivations {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "SparseActivations[{:?} of {:?}, {}]",
            self.values.dims(),
            self.dims,
            self.values.dtype().as_str()
        )
    }
}
