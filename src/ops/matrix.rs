//! The sparse matrix: how it is made, inspected and converted.

use super::held::Held;
use super::mask::{check_matrix, mask};
use super::storage::{check_device, place, with_floats};
use crate::element::Float;
use crate::error::ensure;
use crate::format::{Bitmask, Csr, Host, Mask, Order, Rounded, check_dense_dims};
use crate::precision::Bits;
use crate::prune::balance::Balance;
use crate::prune::{BlockCounter, BlockStats, Ranking, random_weights};
use crate::{Pattern, Precision};
use candle_core::{DType, Device, Result, Tensor};
use std::ops::Range;
use std::sync::{Arc, OnceLock};

/// A matrix of f32, f16 or bf16 that holds only its non-zeros, packed for the kernels of its device.
///
/// Its values are exact, or [rounded](Self::quantize) to int8, int4 or FP8.
///
/// It never changes, and clones share their memory. It is a constant: gradients flow through it to
/// the other operand, and not back to the tensor that it was made from.
///
/// ```
/// use candle_core::{Device, Tensor};
/// use candle_sparse::{Pattern, SparseMatrix};
///
/// let weight = Tensor::new(&[[1f32, -4., 3., 2.]], &Device::Cpu)?;
/// let pruned = SparseMatrix::prune(&weight, &Pattern::n_of_m(2, 4)?)?;
/// assert_eq!(pruned.to_dense()?.to_vec2::<f32>()?, [[0., -4., 3., 0.]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone)]
pub struct SparseMatrix(Arc<Inner>);

struct Inner {
    held: Held,
    dims: (usize, usize),
    nnz: usize,
    float: Float,
    precision: Precision,
    device: Device,
    /// Built by the first backward pass.
    transpose: OnceLock<SparseMatrix>,
    /// Built by the first call of a convolution with groups, since each kernel takes a whole matrix.
    row_groups: OnceLock<Vec<SparseMatrix>>,
}

impl SparseMatrix {
    /// Keeps the weights of the largest magnitude that the pattern allows.
    ///
    /// # Shapes
    /// `weight` is `[outputs, inputs]`, as in `candle_nn::Linear`.
    ///
    /// # Errors
    /// Unless `weight` is a matrix of finite f32, f16 or bf16, with fewer than 2³¹ elements.
    pub fn prune(weight: &Tensor, pattern: &Pattern) -> Result<Self> {
        let weight = super::storage::contiguous(&weight.detach())?;
        check_matrix("weights", &weight)?;
        Self::masked(&weight, Some(&mask(&weight, Ranking::Magnitude, pattern)?))
    }

    /// Keeps the weights with the highest scores, which may be negative. A block's score is the
    /// mean of its weights' scores. Scores of another type than f16 or bf16 are compared as f32.
    ///
    /// # Shapes
    /// `weight` and `scores` are both `[outputs, inputs]`.
    ///
    /// # Errors
    /// As for [`prune`](Self::prune), and if the scores differ in shape or device or are not finite.
    pub fn prune_by(weight: &Tensor, scores: &Tensor, pattern: &Pattern) -> Result<Self> {
        check_matrix("weights", weight)?;
        let (got, expected) = (scores.dims(), weight.dims());
        ensure!(got == expected, "scores of shape {got:?}: expected {expected:?}, as the weights");
        check_device("scores", scores, weight.device())?;
        let is_float = Float::try_from(scores.dtype()).is_ok();
        let scores = if is_float { scores.clone() } else { scores.to_dtype(DType::F32)? };
        check_matrix("scores", &scores)?;
        Self::masked(weight, Some(&mask(&scores, Ranking::Signed, pattern)?))
    }

    /// Keeps the non-zeros of a matrix that is already pruned. 2:4 and blocks are detected.
    ///
    /// # Shapes
    /// `weight` is `[outputs, inputs]`.
    ///
    /// # Errors
    /// As for [`prune`](Self::prune).
    pub fn from_dense(weight: &Tensor) -> Result<Self> {
        check_matrix("weights", weight)?;
        Self::masked(weight, None)
    }

    /// A matrix with exactly the pattern's zeros, at random places, and the other values drawn
    /// evenly from a range. A seed gives the same matrix on every device.
    ///
    /// # Errors
    /// If the range holds no non-zero number of `dtype`, or there are 2³¹ elements or more.
    pub fn random(
        dims: (usize, usize),
        pattern: &Pattern,
        values: Range<f64>,
        seed: u64,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        check_dense_dims(dims)?;
        let dense = random_weights(dims, pattern, values, dtype.try_into()?, seed)?;
        Self::from_host(Host::Bitmask(Bitmask::from_dense(&dense, dims, None)?), dtype, device)
    }

    fn masked(weight: &Tensor, keep: Option<&Tensor>) -> Result<Self> {
        let (held, nnz) = Held::from_dense(weight, keep)?;
        Ok(Self::new(
            held,
            weight.dims2()?,
            nnz,
            (weight.dtype().try_into()?, Precision::Exact),
            weight.device(),
        ))
    }

    /// Rounds the values to `dtype`.
    pub(crate) fn from_host(host: Host, dtype: DType, device: &Device) -> Result<Self> {
        let float = dtype.try_into()?;
        let host = host.rounded(float)?;
        let (dims, nnz) = (host.dims(), host.values().len());
        Ok(Self::new(
            Held::from_host(host, float, device)?,
            dims,
            nnz,
            (float, Precision::Exact),
            device,
        ))
    }

    /// The rows have this type and device, and no zeros.
    #[cfg(feature = "cuda")]
    pub(super) fn from_gpu_rows(
        rows: crate::cuda::Rows,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        let matrix = crate::cuda::Matrix::from_rows(rows)?;
        let (dims, nnz) = (matrix.dims, matrix.nnz);
        Ok(Self::new(
            Held::Cuda(matrix.into()),
            dims,
            nnz,
            (dtype.try_into()?, Precision::Exact),
            device,
        ))
    }

    pub(crate) fn from_rounded(matrix: &Rounded, dtype: DType, device: &Device) -> Result<Self> {
        Self::quantized_on(matrix, dtype.try_into()?, device, Order::Usual)
    }

    /// For a layer that skips inputs or outputs. Every weight becomes an entry.
    pub(crate) fn in_order(
        matrix: Rounded,
        order: Order,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        Self::quantized_on(&matrix.for_skipping()?, dtype.try_into()?, device, order)
    }

    /// On the host, for a file.
    pub(crate) fn to_stored(&self) -> Result<crate::format::Stored> {
        use crate::format::Stored;
        if let Some(levels) = self.to_rounded()? {
            return Ok(Stored::Levels(levels));
        }
        let host = self.held().to_host()?;
        host.check_finite()?;
        Ok(Stored::Exact(Host::Bitmask(host.into_bitmask()?)))
    }

    fn quantized_on(matrix: &Rounded, float: Float, device: &Device, order: Order) -> Result<Self> {
        matrix.check_range(float)?;
        let held = Held::from_rounded(matrix, float, device, order)?;
        Ok(Self::new(
            held,
            matrix.dims(),
            matrix.mask().count(),
            (float, matrix.bits().into()),
            device,
        ))
    }

    /// Its levels, if it is quantised.
    pub(crate) fn to_rounded(&self) -> Result<Option<Rounded>> {
        self.0.held.to_rounded()
    }

    fn new(
        held: Held,
        dims: (usize, usize),
        nnz: usize,
        (float, precision): (Float, Precision),
        device: &Device,
    ) -> Self {
        let (device, transpose, row_groups) = (device.clone(), OnceLock::new(), OnceLock::new());
        Self(Arc::new(Inner { held, dims, nnz, float, precision, device, transpose, row_groups }))
    }

    /// The matrix with each value rounded to the nearest of a few levels, or with [`Precision::Exact`],
    /// widened again. A removed weight stays zero, and a kept one keeps its place even if it becomes zero.
    /// A column that is far larger or smaller than the others gets a scale of its own.
    ///
    /// [`to_dense`](Self::to_dense) gives the weights that the kernels use. Those may round their inputs
    /// too, each token by itself. [`Calibration::compress`](crate::calibrate::Calibration::compress)
    /// loses less.
    ///
    /// ```
    /// use candle_core::{DType, Device};
    /// use candle_sparse::{Precision, SparseMatrix};
    ///
    /// let exact = SparseMatrix::random((64, 512), &"2:4".parse()?, -1.0..1.0, 0, DType::BF16, &Device::Cpu)?;
    /// let quantized = exact.quantize(Precision::Int4)?;
    /// assert_eq!(quantized.nnz(), exact.nnz());
    /// assert!(quantized.size_in_bytes() < exact.size_in_bytes() / 2);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    ///
    /// # Errors
    /// For a matrix of 2³¹ elements or more, of none, or that is not finite.
    pub fn quantize(&self, precision: Precision) -> Result<Self> {
        match precision.bits() {
            _ if precision == self.precision() => Ok(self.clone()),
            None => self.with_rows(self.rows()?),
            Some(bits) => {
                let earlier = self.to_rounded()?;
                let entries = earlier.as_ref().map(|own| own.mask().clone());
                let levels =
                    round_at(&self.to_dense()?, entries, Balance::as_in(earlier.as_ref()), bits)?;
                Self::from_rounded(&levels, self.dtype(), self.device())
            }
        }
    }

    /// How its values are stored.
    pub fn precision(&self) -> Precision {
        self.0.precision
    }

    /// Rows and columns: outputs and inputs, for a layer's weight.
    pub fn dims(&self) -> (usize, usize) {
        self.0.dims
    }

    /// How many values are not zero or, if it is rounded, were not before.
    pub fn nnz(&self) -> usize {
        self.0.nnz
    }

    /// The type of its values.
    pub fn dtype(&self) -> DType {
        self.0.float.into()
    }

    /// Where it is held.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// The bytes that it holds on its device, with any copy that a backward pass or a convolution with groups built.
    pub fn size_in_bytes(&self) -> usize {
        let copies =
            self.0.transpose.get().into_iter().chain(self.0.row_groups.get().into_iter().flatten());
        self.0.held.size_in_bytes() + copies.map(Self::size_in_bytes).sum::<usize>()
    }

    /// Counts what blocks of `outputs × inputs` would store.
    ///
    /// # Errors
    /// If a side is 0.
    pub fn block_stats(&self, outputs: usize, inputs: usize) -> Result<BlockStats> {
        let (counter, rows) = (BlockCounter::new(self.dims(), (outputs, inputs))?, self.places()?);
        Ok(counter.count(|row| rows.row(row).0))
    }

    /// The pattern that its zeros follow: N:M in groups of 4, 8 or 16, blocks of a common size, or
    /// else unstructured.
    pub fn detect_pattern(&self) -> Result<Pattern> {
        Ok(crate::prune::detect_pattern(&self.places()?)?)
    }

    /// The matrix with its zeros, on its device.
    ///
    /// # Errors
    /// If it has 2³¹ elements or more.
    pub fn to_dense(&self) -> Result<Tensor> {
        check_dense_dims(self.dims())?;
        self.0.held.to_dense(self.dtype(), self.device())
    }

    /// The matrix packed for another device.
    pub fn to_device(&self, device: &Device) -> Result<Self> {
        if self.device().same_device(device) {
            return Ok(self.clone());
        }
        self.repacked(self.dtype(), device)
    }

    /// The same matrix in memory of its own.
    pub(crate) fn copied(&self) -> Result<Self> {
        match self.0.held.copied()? {
            Some(held) => Ok(Self::new(
                held,
                self.dims(),
                self.nnz(),
                (self.0.float, self.precision()),
                self.device(),
            )),
            None if self.device().is_cuda() => Self::from_dense(&self.to_dense()?),
            None => self.repacked(self.dtype(), self.device()),
        }
    }

    pub(super) fn repacked(&self, dtype: DType, device: &Device) -> Result<Self> {
        match self.to_rounded()? {
            Some(matrix) => Self::from_rounded(&matrix, dtype, device),
            None => Self::from_host(self.0.held.to_host()?, dtype, device),
        }
    }

    /// The rows of several exact matrices, unless some would lose their kernel or grow by it.
    pub(crate) fn stacked(parts: &[Self]) -> Result<Option<Self>> {
        let share =
            |part: &Self| part.size_in_bytes() as f64 / (part.dims().0 * part.dims().1) as f64;
        let is_alike = |part: &Self| {
            (part.held().format(), part.precision()) == (parts[0].held().format(), Precision::Exact)
                && (0.9..1.1).contains(&(share(part) / share(&parts[0])))
        };
        if !parts.iter().all(is_alike) {
            return Ok(None);
        }
        let whole = Tensor::cat(&parts.iter().map(Self::to_dense).collect::<Result<Vec<_>>>()?, 0)?;
        Self::from_dense(&whole).map(Some)
    }

    /// Its non-zeros, in its dtype.
    pub(crate) fn rows(&self) -> Result<Csr> {
        Ok(self.0.held.to_host()?.rounded(self.0.float)?.into_csr())
    }

    /// Its entries, whatever their values.
    pub(crate) fn places(&self) -> Result<Csr> {
        match self.to_rounded()? {
            Some(matrix) => {
                Ok(Host::at_mask(matrix.mask().clone(), vec![1.0; self.nnz()]).into_csr())
            }
            None => self.rows(),
        }
    }

    pub(super) fn with_rows(&self, rows: Csr) -> Result<Self> {
        Self::from_host(Host::Csr(rows), self.dtype(), self.device())
    }

    pub(crate) fn held(&self) -> &Held {
        &self.0.held
    }

    /// Its rows in so many equal parts, which it keeps from now on.
    pub(super) fn row_groups(&self, count: usize) -> Result<&[Self]> {
        if count == 1 {
            return Ok(std::slice::from_ref(self));
        }
        if self.0.row_groups.get().is_none() {
            let ((rows, cols), levels) = (self.dims(), self.to_rounded()?);
            let (exact, height) =
                (levels.is_none().then(|| self.rows()).transpose()?, rows / count);
            let part = |index: usize| match (
                levels
                    .as_ref()
                    .map(|all| all.window(index * height..(index + 1) * height, 0..cols))
                    .transpose()?
                    .flatten(),
                &exact,
            ) {
                (Some(window), _) => Self::from_rounded(&window, self.dtype(), self.device()),
                (None, Some(exact)) => self.with_rows(exact.narrow(0, index * height, height)),
                (None, None) => self.narrow(0, index * height, height),
            };
            let parts = (0..count).map(part).collect::<Result<_>>()?;
            self.0.row_groups.get_or_init(|| parts);
        }
        let parts = self.0.row_groups.get().map_or(&[][..], Vec::as_slice);
        ensure!(
            parts.len() == count,
            "one weight in {} groups and in {count}: expected one number",
            parts.len()
        );
        Ok(parts)
    }

    pub(super) fn transpose_at_hand(&self) -> Option<&Self> {
        self.0.transpose.get()
    }

    /// The transpose, which the matrix keeps from now on.
    pub(super) fn kept_transpose(&self) -> Result<&Self> {
        let transpose = self.t()?;
        Ok(self.0.transpose.get_or_init(|| transpose))
    }
}

/// The levels of a dense weight's non-zeros, balanced by its own columns.
pub(crate) fn round(weight: &Tensor, bits: Bits) -> Result<Rounded> {
    round_at(weight, None, Balance::ByWeights, bits)
}

/// As `round`, at some entries where those are settled.
pub(crate) fn round_at(
    weight: &Tensor,
    entries: Option<Arc<Mask>>,
    balance: Balance,
    bits: Bits,
) -> Result<Rounded> {
    check_matrix("weights", weight)?;
    let (dims, float) = (weight.dims2()?, weight.dtype().try_into()?);
    ensure!(
        weight.elem_count() > 0,
        "weights of shape {:?}: expected at least one to round",
        weight.dims()
    );
    with_floats(weight, |dense| {
        let entries = entries
            .map_or_else(|| Mask::of(dense, dims, |&value| value != 0.0).map(Arc::new), Ok)?;
        Ok(crate::prune::round::round(dense, entries, (bits, float), balance)?)
    })
}

impl std::fmt::Debug for SparseMatrix {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let ((rows, cols), nnz, dtype) = (self.dims(), self.nnz(), self.0.float.name());
        let values = if self.precision() == Precision::Exact {
            String::new()
        } else {
            format!("{} as ", self.precision())
        };
        write!(
            f,
            "SparseMatrix[{rows}, {cols}; {nnz} non-zeros, {values}{dtype}, {}]",
            place(self.device())
        )
    }
}
