//! Where a sparse matrix has its entries, apart from their values.

mod products;
mod rows;
mod training;

use super::SparseMatrix;
use super::derived::{Backward, derived};
use super::storage::{check_device, contiguous, with_floats};
use crate::element::Float;
use crate::error::ensure;
use crate::format::{Csr, Edges, Host, entry_rows, transpose_places};
use candle_core::{D, DType, Device, Result, Shape, Tensor};
use std::sync::{Arc, OnceLock};
#[cfg(feature = "cuda")]
use {super::storage::tensor_of, candle_core::Storage};

/// The places of a sparse matrix's entries: a graph's edges, or the ratings that were given.
///
/// Their values are a plain tensor of `[nnz]` or `[heads, nnz]`, row by row and from left to right, in f32, f16 or bf16.
/// Every call passes gradients to each of its tensors, and gives the same bits each time. Clones share their memory.
///
/// ```
/// use candle_core::{Device, Tensor};
/// use candle_sparse::Structure;
///
/// let (graph, _) = Structure::from_edges((2, 3), &[0, 0, 1], &[0, 2, 1], &Device::Cpu)?;
/// let weights = graph.softmax(&Tensor::new(&[5f32, 5., -1.], &Device::Cpu)?)?;
/// let x = Tensor::new(&[[2f32], [7.], [4.]], &Device::Cpu)?;
/// assert_eq!(graph.matmul(&weights, &x)?.to_vec2::<f32>()?, [[3.], [7.]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone)]
pub struct Structure(Arc<Inner>);

struct Inner {
    dims: (usize, usize),
    nnz: usize,
    device: Device,
    places: Places,
    /// With the place here of each of its entries.
    transpose: OnceLock<(Structure, Tensor)>,
    indices: OnceLock<Tensor>,
}

enum Places {
    /// A device without kernels computes on the host too.
    Cpu(Box<crate::cpu::Places>),
    #[cfg(feature = "cuda")]
    Cuda(crate::cuda::Structure),
}

impl Structure {
    /// From edges in any order. It also says which entry each edge became, as `[edges]` of u32. Repeated edges
    /// share one, so `zeros.index_add(&entries, &edge_values, 0)` puts values of your own in their places.
    ///
    /// # Errors
    /// As for [`SparseMatrix::from_coo`].
    pub fn from_edges(
        dims: (usize, usize),
        row_ids: &[u32],
        col_ids: &[u32],
        device: &Device,
    ) -> Result<(Self, Tensor)> {
        let Edges { starts, columns, entries } = Edges::new(dims, row_ids, col_ids)?;
        Ok((Self::new(dims.1, starts, columns, device)?, Tensor::new(entries, device)?))
    }

    /// The arrays are those of a `format::Csr`.
    pub(crate) fn new(
        cols: usize,
        starts: Vec<u32>,
        columns: Vec<u32>,
        device: &Device,
    ) -> Result<Self> {
        let (dims, nnz) = ((starts.len() - 1, cols), columns.len());
        let places = match device {
            #[cfg(feature = "cuda")]
            Device::Cuda(gpu) => {
                Places::Cuda(crate::cuda::Structure::upload(gpu, cols, &starts, &columns)?)
            }
            _ => Places::Cpu(crate::cpu::Places::new(cols, starts, columns).into()),
        };
        Ok(Self::with_places(dims, nnz, places, device))
    }

    fn with_places(dims: (usize, usize), nnz: usize, places: Places, device: &Device) -> Self {
        let (device, transpose, indices) = (device.clone(), OnceLock::new(), OnceLock::new());
        Self(Arc::new(Inner { dims, nnz, device, places, transpose, indices }))
    }

    /// Rows and columns.
    pub fn dims(&self) -> (usize, usize) {
        self.0.dims
    }

    /// How many entries it has.
    pub fn nnz(&self) -> usize {
        self.0.nnz
    }

    /// Where it is held, as its tensors must be.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// The row of each entry, `[nnz]` in u32.
    pub fn row_ids(&self) -> Result<Tensor> {
        self.ids(0)
    }

    /// The column of each entry, `[nnz]` in u32.
    pub fn col_ids(&self) -> Result<Tensor> {
        self.ids(1)
    }

    fn ids(&self, dim: usize) -> Result<Tensor> {
        match &self.0.places {
            Places::Cpu(places) if dim == 0 => {
                Tensor::from_iter(entry_rows(places.arrays().0), self.device())
            }
            Places::Cpu(places) => Tensor::new(places.arrays().1, self.device()),
            #[cfg(feature = "cuda")]
            Places::Cuda(places) => Ok(tensor_of(Storage::Cuda(places.ids(dim)?), self.nnz())),
        }
    }

    /// The transpose, and these values in its order. The structure keeps its transpose, as it does after a backward pass.
    ///
    /// # Errors
    /// As for [`softmax`](Self::softmax).
    pub fn t(&self, values: &Tensor) -> Result<(Self, Tensor)> {
        self.check_values(values)?;
        let (transpose, order) = self.transpose()?.clone();
        if values.elem_count() == 0 {
            return Ok((transpose, values.clone()));
        }
        let back = transpose.clone();
        // The gradient of Candle's selection adds up one index after another, which is slow on a GPU.
        let reordered = self.compute(
            [values],
            values.shape().clone(),
            |[values]| values.index_select(&order, D::Minus1),
            move |backward| {
                Ok([Some(backward.gradient.index_select(&back.transpose()?.1, D::Minus1)?)])
            },
        )?;
        Ok((transpose, reordered))
    }

    /// A matrix with these values, packed for inference. It drops those that are zero, and passes them no gradient.
    ///
    /// # Errors
    /// Unless `values` is `[nnz]`, on the structure's device.
    pub fn with_values(&self, values: &Tensor) -> Result<SparseMatrix> {
        self.check_values(values)?;
        ensure!(
            values.rank() == 1,
            "values of shape {:?}: expected [{}], as a matrix has no heads",
            values.dims(),
            self.nnz()
        );
        #[cfg(feature = "cuda")]
        if let Places::Cuda(places) = &self.0.places {
            let rows = super::storage::with_input(values, |values| places.with_values(values))?;
            return SparseMatrix::from_gpu_rows(rows, values.dtype(), self.device());
        }
        let (starts, columns) = self.arrays()?;
        let rows = with_floats(values, |values| {
            Ok(Csr::from_places(self.dims().1, starts, columns, values.to_vec()))
        })?;
        SparseMatrix::from_host(Host::Csr(rows), values.dtype(), self.device())
    }

    /// The row starts and the columns.
    pub(crate) fn arrays(&self) -> Result<(Vec<u32>, Vec<u32>)> {
        match &self.0.places {
            Places::Cpu(places) => {
                let (starts, columns) = places.arrays();
                Ok((starts.into(), columns.into()))
            }
            #[cfg(feature = "cuda")]
            Places::Cuda(places) => places.arrays(),
        }
    }

    /// Each place's index in the dense matrix, which has fewer than 2³¹ elements.
    fn indices(&self) -> Result<&Tensor> {
        if self.0.indices.get().is_none() {
            let ((starts, columns), cols) = (self.arrays()?, self.dims().1 as u32);
            let indices = entry_rows(&starts).zip(columns).map(|(row, column)| row * cols + column);
            self.0.indices.set(Tensor::from_iter(indices, self.device())?).unwrap_or(());
        }
        Ok(self.0.indices.get().expect("it was just set"))
    }

    /// With the order of its entries, where the kernels run.
    fn transpose(&self) -> Result<&(Self, Tensor)> {
        if let Some(transpose) = self.0.transpose.get() {
            return Ok(transpose);
        }
        let (rows, cols) = self.dims();
        let built = match &self.0.places {
            Places::Cpu(places) => {
                let (starts, columns) = places.arrays();
                let (starts, columns, order) = transpose_places(cols, starts, columns, 0u32..)?;
                (
                    Self::new(rows, starts, columns, self.device())?,
                    Tensor::new(order, &Device::Cpu)?,
                )
            }
            #[cfg(feature = "cuda")]
            Places::Cuda(places) => {
                let (places, order) = places.transposed()?;
                (
                    Self::with_places(
                        (cols, rows),
                        self.nnz(),
                        Places::Cuda(places),
                        self.device(),
                    ),
                    tensor_of(Storage::Cuda(order), self.nnz()),
                )
            }
        };
        Ok(self.0.transpose.get_or_init(|| built))
    }

    fn check_operand(&self, what: &str, tensor: &Tensor) -> Result<()> {
        check_device(what, tensor, self.device())?;
        Ok(Float::try_from(tensor.dtype()).map(drop)?)
    }

    fn check_values(&self, values: &Tensor) -> Result<()> {
        let nnz = self.nnz();
        ensure!(
            matches!(*values.dims(), [count] | [_, count] if count == nnz),
            "values of shape {:?}: expected [{nnz}] or [heads, {nnz}]",
            values.dims()
        );
        self.check_operand("values", values)
    }

    /// One node of Candle's graph, with the last input's type. `forward` and `backward` get contiguous constants
    /// where the kernels run. If any tensor is empty, the result and the gradients are zeros, and neither is called.
    fn compute<const N: usize>(
        &self,
        inputs: [&Tensor; N],
        shape: Shape,
        forward: impl FnOnce([Tensor; N]) -> Result<Tensor>,
        backward: impl Fn(Backward<N>) -> Result<[Option<Tensor>; N]> + Send + Sync + 'static,
    ) -> Result<Tensor> {
        let count = shape.dims().iter().try_fold(1usize, |count, &size| count.checked_mul(size));
        ensure!(
            count.is_some_and(|count| count < 1 << 48),
            "a result of shape {:?} is too large",
            shape.dims()
        );
        let (device, dtype) = (
            if self.device().is_metal() { &Device::Cpu } else { self.device() },
            inputs[N - 1].dtype(),
        );
        let is_empty = count == Some(0) || inputs.iter().any(|input| input.elem_count() == 0);
        let mut here = inputs.map(Tensor::clone);
        for input in &mut here {
            // Candle cannot add up empty gradients on CUDA.
            let is_constant = device.is_cuda() && (input.elem_count() == 0 || count == Some(0));
            *input =
                if is_constant { input.detach() } else { contiguous(&input.to_device(device)?)? };
        }
        let result = match is_empty {
            true => derived(zeros(shape, dtype, device)?, here.each_ref(), |backward| {
                let zeros = backward
                    .inputs
                    .map(|input| zeros(input.shape().clone(), input.dtype(), input.device()));
                let mut gradients = Result::<Vec<_>>::from_iter(zeros)?.into_iter();
                Ok(std::array::from_fn(|_| gradients.next()))
            }),
            false => {
                derived(forward(here.each_ref().map(Tensor::detach))?, here.each_ref(), backward)
            }
        };
        result?.to_device(self.device())
    }
}

/// With memory even if they are none.
fn zeros(shape: Shape, dtype: DType, device: &Device) -> Result<Tensor> {
    super::product::EmptyProduct::of(&Tensor::zeros(1, dtype, device)?, shape)
}

impl SparseMatrix {
    /// Where it has its entries. Keep the structure, which caches what gradients need.
    pub fn structure(&self) -> Result<Structure> {
        #[cfg(feature = "cuda")]
        if self.precision() == crate::Precision::Exact
            && let Some(rows) = self.gpu_rows()?
        {
            let places = Places::Cuda(crate::cuda::Structure::of(&rows));
            return Ok(Structure::with_places(self.dims(), self.nnz(), places, self.device()));
        }
        let (starts, columns, _) = self.places()?.into_parts();
        Structure::new(self.dims().1, starts, columns, self.device())
    }

    /// A copy of its values, `[nnz]`, in the order of its [`structure`](Self::structure).
    pub fn values(&self) -> Result<Tensor> {
        // A kept weight has its place even if it was rounded to zero.
        if let Some(levels) = self.to_rounded()? {
            return super::storage::upload(
                levels.mask().gather(&levels.to_dense()),
                self.nnz(),
                self.dtype(),
                self.device(),
            );
        }
        #[cfg(feature = "cuda")]
        if let Some(rows) = self.gpu_rows()? {
            return Ok(tensor_of(Storage::Cuda(rows.to_storage()?), self.nnz()));
        }
        super::storage::upload(self.rows()?.into_parts().2, self.nnz(), self.dtype(), self.device())
    }
}

impl std::fmt::Debug for Structure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let ((rows, cols), place) = (self.dims(), super::storage::place(self.device()));
        write!(f, "Structure[{rows}, {cols}; {} entries, {place}]", self.nnz())
    }
}
