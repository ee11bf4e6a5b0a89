//! The largest entries of each token.

use super::product::EmptyProduct;
use super::selection::{self, Scatter};
use super::storage::{check_operand, contiguous};
use super::{SparseMatrix, Structure};
use crate::cpu::Rule;
use crate::element::Float;
use crate::error::ensure;
use crate::format::{
    Encoded, check_dense_dims, check_dims, check_entries, check_selection, decode_indices,
};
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
        self.structure()?
            .matmul(&self.values.flatten_all()?, &matrix.to_dtype(self.values.dtype())?)?
            .reshape(shape)
    }

    /// The places of the kept entries, with a row for each token. Flattened, the [`values`](Self::values) are theirs.
    pub fn structure(&self) -> Result<Structure> {
        let ((tokens, width), k) = (check_selection(&self.dims, 0)?, self.values.dim(D::Minus1)?);
        check_dims((tokens, width))?;
        check_entries(tokens * k)?;
        let starts = (0..=tokens).map(|token| (token * k) as u32).collect();
        Structure::new(width, starts, self.host_indices()?, self.values.device())
    }

    /// The same as a matrix of `[tokens, width]`, without the kept entries that are zero.
    pub fn to_matrix(&self) -> Result<SparseMatrix> {
        self.structure()?.with_values(&self.values.reshape(self.values.elem_count())?)
    }

    /// The highest values of a whole batch, `k` for each token on average, as a batch top-k autoencoder takes them.
    /// Ties go to the earlier token, and then to the lower index. Gradients reach the kept entries.
    ///
    /// # Shapes
    /// `x` is `[.., width]`. Tokens keep different numbers of entries, so the result is a structure of `[tokens, width]`
    /// and its values, `[tokens × k]`. [`Structure::matmul`] decodes them.
    ///
    /// # Errors
    /// As for [`top_k`](Self::top_k), and if `x` has 2³¹ elements or more.
    pub fn batch_top_k(x: &Tensor, k: usize) -> Result<(Structure, Tensor)> {
        let (tokens, width) = check_selection(x.dims(), k)?;
        check_dense_dims((tokens, width))?;
        if tokens * k == 0 {
            let none = Self::top_k_signed(x, k)?;
            return Ok((none.structure()?, none.values.reshape(0)?));
        }
        // The winners are among each token's own highest, unless some token has nothing but winners there.
        let mut each = k;
        let (starts, columns) = loop {
            each = width.min(4 * each);
            let candidates = Self::top_k_signed(&x.detach(), each)?;
            let winners = Self::top_k_signed(&candidates.values.flatten_all()?, tokens * k)?
                .host_indices()?;
            let start =
                |token: usize| winners.partition_point(|&at| (at as usize) < token * each) as u32;
            let starts = Vec::from_iter((0..=tokens).map(start));
            if each == width || starts.windows(2).all(|row| ((row[1] - row[0]) as usize) < each) {
                let columns = candidates.host_indices()?;
                break (starts, winners.iter().map(|&at| columns[at as usize]).collect());
            }
        };
        let structure = Structure::new(width, starts, columns, x.device())?;
        let values = structure.entries_of(&x.reshape((tokens, width))?)?;
        Ok((structure, values))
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
