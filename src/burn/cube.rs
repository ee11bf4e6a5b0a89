//! The operations on the CubeCL backends: launches of the kernels.

use super::entries::{Arrays, Entries, Indices, LONG_ROW};
use super::kernels::{self, TEAM, UNITS};
use super::masked_kernel::{self, Form};
use super::ops::{SparseOps, product_shape};
use burn::backend::TensorMetadata;
use burn::backend::cubecl::dtype_to_storage_type;
use burn::backend::ops::{FloatTensorOps, IntTensorOps};
use burn::tensor::{DType, Shape, TensorData};
use burn_cubecl::ops::numeric::{empty_device_contiguous_dtype, zeros_client};
use burn_cubecl::{CubeBackend, kernel::into_contiguous, tensor::CubeTensor};
use cubecl::{CubeCount, CubeDim, calculate_cube_count_elemwise};

pub const CUBE: CubeDim = CubeDim::new_1d(UNITS as u32);

pub fn indices_of(entries: &Entries, is_transposed: bool, beside: &CubeTensor) -> Indices {
    let upload = |mut words: Vec<u32>| {
        // A buffer cannot be empty.
        words.push(0);
        let shape = [words.len()];
        CubeBackend::int_from_data(TensorData::new(words, shape), &beside.device)
    };
    let build = |Arrays { cols, starts, mut columns, order }| {
        let narrow = Indices::are_narrow(cols);
        if narrow {
            columns = columns.chunks(2).map(|pair| pair[0] | pair[pair.len() - 1] << 16).collect();
        }
        let long_rows =
            starts.windows(2).zip(0..).filter(|(span, _)| (span[1] - span[0]) as usize > LONG_ROW);
        let long_rows = upload(long_rows.map(|(_, row)| row).collect());
        Indices {
            long_rows,
            starts: upload(starts),
            columns: upload(columns),
            order: upload(order),
            narrow,
        }
    };
    entries.on_gpu(is_transposed, build).clone()
}

pub fn empty(beside: &CubeTensor, shape: Shape, dtype: DType) -> CubeTensor {
    empty_device_contiguous_dtype(beside.client.clone(), beside.device.clone(), shape, dtype)
}

pub fn cubes_for(beside: &CubeTensor, units: usize) -> CubeCount {
    calculate_cube_count_elemwise(&beside.client, units, CUBE)
}

impl SparseOps for CubeBackend {
    fn sparse_product(
        x: CubeTensor,
        values: CubeTensor,
        entries: Entries,
        is_transposed: bool,
    ) -> CubeTensor {
        let y = empty(&x, product_shape(&x.shape(), &entries, is_transposed), x.dtype);
        let ([tokens, rows], indices) = (y.shape().dims(), indices_of(&entries, is_transposed, &x));
        let span = tokens.next_power_of_two().min(TEAM);
        kernels::product::launch(
            &y.client,
            cubes_for(&y, rows * tokens.div_ceil(span) * TEAM),
            CUBE,
            indices.starts.into_tensor_arg(),
            indices.columns.into_tensor_arg(),
            indices.order.into_tensor_arg(),
            into_contiguous(values).into_tensor_arg(),
            into_contiguous(if tokens == 1 { x } else { Self::float_transpose(x) })
                .into_tensor_arg(),
            y.clone().into_tensor_arg(),
            rows,
            tokens,
            span,
            indices.narrow,
            is_transposed,
            dtype_to_storage_type(y.dtype),
        );
        y
    }

    fn masked_product(
        x: CubeTensor,
        places: CubeTensor,
        values: CubeTensor,
        scales: CubeTensor,
        form: Form,
    ) -> CubeTensor {
        use masked_kernel::{TEAM, UNITS};
        let tokens = x.shape()[0];
        let y = empty(&x, Shape::new([tokens, form.rows]), x.dtype);
        let span = tokens.next_power_of_two().min(16);
        // Two rows share each load of x. More leave too few teams to hide the memory's latency.
        let height = 2;
        // Where the tokens leave registers for it, a longer run spreads the reading of a mask over more weights,
        // and that need not wait for its turn.
        let (run, reads_ahead) = if span <= 2 { (8, true) } else { (4, false) };
        let vector = if form.cols.is_multiple_of(4) { 4 } else { 1 };
        let cubes = form.rows.div_ceil(UNITS / TEAM * height) * tokens.div_ceil(span);
        let cube = CubeDim::new_1d(UNITS as u32);
        // SAFETY: `Masked` laid out the buffers for this form, with room for the reads past the last value, and
        // the kernel keeps its rows, columns and tokens inside them.
        unsafe {
            masked_kernel::product::launch_unchecked(
                &y.client,
                calculate_cube_count_elemwise(&y.client, cubes * UNITS, cube),
                cube,
                vector,
                places.into_tensor_arg(),
                values.into_tensor_arg(),
                scales.into_tensor_arg(),
                into_contiguous(x).into_tensor_arg(),
                y.clone().into_tensor_arg(),
                form.rows,
                form.cols,
                tokens,
                form.row_entries,
                form.word_entries,
                form.group,
                form.places,
                form.coding,
                height,
                run,
                span,
                vector,
                reads_ahead,
                dtype_to_storage_type(y.dtype),
            )
        };
        y
    }

    fn sampled_product(
        left: CubeTensor,
        right: CubeTensor,
        entries: Entries,
        count: usize,
    ) -> CubeTensor {
        let sums =
            zeros_client(left.client.clone(), left.device.clone(), Shape::new([count]), left.dtype);
        let ((rows, cols), tokens) = (entries.dims(), left.shape()[0]);
        let indices = indices_of(&entries, false, &left);
        kernels::sampled::launch(
            &sums.client,
            cubes_for(&sums, rows * TEAM),
            CUBE,
            indices.starts.into_tensor_arg(),
            indices.columns.into_tensor_arg(),
            into_contiguous(left).into_tensor_arg(),
            into_contiguous(right).into_tensor_arg(),
            sums.clone().into_tensor_arg(),
            rows,
            cols,
            tokens,
            indices.narrow,
            dtype_to_storage_type(sums.dtype),
        );
        sums
    }

    fn top_k_indices(x: CubeTensor, k: usize, is_signed: bool) -> CubeTensor {
        let ([tokens, width], dtype) = (x.shape().dims(), x.dtype);
        let indices = empty(&x, Shape::new([tokens, k]), DType::I32);
        kernels::top_k::launch(
            &indices.client,
            cubes_for(&indices, tokens * UNITS),
            CUBE,
            into_contiguous(x).into_tensor_arg(),
            indices.clone().into_tensor_arg(),
            tokens,
            width,
            k as u32,
            is_signed,
            dtype_to_storage_type(dtype),
        );
        indices
    }
}
