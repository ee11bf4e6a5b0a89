//! A structure's operations on the CubeCL backends: launches of the kernels.

use super::kernels;
use super::ops::{StructureOps, product_shape};
use crate::burn::cube::{CUBE, cubes_for, empty, indices_of};
use crate::burn::entries::{Entries, Indices};
use crate::burn::kernels::{TEAM, UNITS};
use burn::backend::TensorMetadata;
use burn::backend::cubecl::dtype_to_storage_type;
use burn::tensor::Shape;
use burn_cubecl::{CubeBackend, kernel::into_contiguous, tensor::CubeTensor};

/// For each launch, the units of a team and how many rows there are for such teams.
fn launches(indices: &Indices, rows: usize) -> impl Iterator<Item = (usize, usize)> {
    [(TEAM, rows), (UNITS, indices.long_rows.shape()[0] - 1)]
        .into_iter()
        .filter(|launch| launch.1 > 0)
}

/// With `pulls`, the gradient.
fn softmax(values: CubeTensor, pulls: Option<CubeTensor>, entries: &Entries) -> CubeTensor {
    let (result, indices) =
        (empty(&values, values.shape(), values.dtype), indices_of(entries, false, &values));
    let (values, pulls) = (into_contiguous(values), pulls.map(into_contiguous));
    let [heads, nnz] = values.shape().dims();
    for (team, rows) in launches(&indices, entries.dims().0) {
        kernels::softmax::launch(
            &result.client,
            cubes_for(&result, heads * rows * team),
            CUBE,
            indices.starts.clone().into_tensor_arg(),
            indices.long_rows.clone().into_tensor_arg(),
            values.clone().into_tensor_arg(),
            pulls.as_ref().unwrap_or(&values).clone().into_tensor_arg(),
            result.clone().into_tensor_arg(),
            heads,
            rows,
            nnz,
            team,
            pulls.is_some(),
            dtype_to_storage_type(result.dtype),
        );
    }
    result
}

impl StructureOps for CubeBackend {
    fn rows_product(
        values: CubeTensor,
        x: CubeTensor,
        entries: Entries,
        is_transposed: bool,
    ) -> CubeTensor {
        let y = empty(&x, product_shape(&x.shape(), &entries, is_transposed), x.dtype);
        let ([heads, height, n], indices) =
            (y.shape().dims(), indices_of(&entries, is_transposed, &x));
        let (values, x, span) =
            (into_contiguous(values), into_contiguous(x), n.next_power_of_two().min(TEAM));
        for (team, rows) in launches(&indices, height) {
            kernels::product::launch(
                &y.client,
                cubes_for(&y, heads * rows * n.div_ceil(span) * team),
                CUBE,
                indices.starts.clone().into_tensor_arg(),
                indices.long_rows.clone().into_tensor_arg(),
                indices.columns.clone().into_tensor_arg(),
                indices.order.clone().into_tensor_arg(),
                values.clone().into_tensor_arg(),
                x.clone().into_tensor_arg(),
                y.clone().into_tensor_arg(),
                rows,
                team,
                span,
                indices.narrow,
                is_transposed,
                dtype_to_storage_type(y.dtype),
            );
        }
        y
    }

    fn rows_sampled(left: CubeTensor, right: CubeTensor, entries: Entries) -> CubeTensor {
        let sums = empty(&left, Shape::new([left.shape()[0], entries.nnz()]), left.dtype);
        let indices = indices_of(&entries, false, &left);
        kernels::sampled::launch(
            &sums.client,
            cubes_for(&sums, sums.shape().num_elements()),
            CUBE,
            indices.starts.into_tensor_arg(),
            indices.columns.into_tensor_arg(),
            into_contiguous(left).into_tensor_arg(),
            into_contiguous(right).into_tensor_arg(),
            sums.clone().into_tensor_arg(),
            indices.narrow,
            dtype_to_storage_type(sums.dtype),
        );
        sums
    }

    fn rows_softmax(values: CubeTensor, entries: Entries) -> CubeTensor {
        softmax(values, None, &entries)
    }

    fn rows_softmax_gradient(
        shares: CubeTensor,
        pulls: CubeTensor,
        entries: Entries,
    ) -> CubeTensor {
        softmax(shares, Some(pulls), &entries)
    }
}
