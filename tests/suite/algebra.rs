//! Sums, products and selections of sparse matrices, against SciPy and dense Candle.

use crate::peers::{cases, numbers};
use crate::support::*;
use candle_core::{DType, Device, Result, Tensor};
use candle_sparse::{SparseMatrix, Structure};
use rand::Rng;
use serde_json::Value;

on_every_device!(
    results_are_those_of_scipy,
    every_layout_equals_dense,
    empty_matrices,
    a_row_of_a_million_entries,
    a_product_too_large_is_refused_with_its_size,
    wrong_operands_are_named,
);

fn results_are_those_of_scipy(device: &Device) -> Result<()> {
    for (case, dtype) in
        cases("algebra.jsonl").iter().flat_map(|case| DTYPES.map(|dtype| (case, dtype)))
    {
        let read = |arrays: &Value| {
            let (dims, values) =
                (numbers::<usize>(&arrays[0]), Tensor::new(numbers::<f32>(&arrays[3]), device)?);
            SparseMatrix::from_csr(
                (dims[0], dims[1]),
                &numbers(&arrays[1]),
                &numbers(&arrays[2]),
                &values.to_dtype(dtype)?,
            )
        };
        let (a, b, ids) = (
            read(&case["a"])?,
            read(&case["b"])?,
            Tensor::new(numbers::<u32>(&case["ids"]), device)?,
        );
        for (name, got) in [
            ("a @ b.T", a.matmul_sparse(&b.t()?)?),
            ("a + b", a.add(&b)?),
            ("a[ids]", a.index_select(&ids, 0)?),
            ("a[:, ids]", a.index_select(&ids, 1)?),
            ("a.T", a.t()?),
            ("a[2:5]", a.narrow(0, 2, 3)?),
            ("a[:, 2:5]", a.narrow(1, 2, 3)?),
        ] {
            let ((starts, columns, own), expected) = (got.to_csr()?, &case[name]);
            assert_eq!(vec![got.dims().0, got.dims().1], numbers::<usize>(&expected[0]), "{name}");
            assert_eq!(
                (starts, columns, values(&own)?),
                (numbers(&expected[1]), numbers(&expected[2]), numbers(&expected[3])),
                "{name}"
            );
        }
        for dim in 0..2 {
            assert_eq!(
                values(&a.structure()?.sum(&a.values()?, dim)?)?,
                numbers::<f64>(&case["sum"][dim])
            );
            assert_eq!(
                values(&a.structure()?.max(&a.values()?, dim)?)?,
                numbers::<f64>(&case["max"][dim])
            );
        }
    }
    Ok(())
}

fn every_layout_equals_dense(device: &Device) -> Result<()> {
    let rng = &mut seeded(1);
    for (index, pattern) in PATTERNS.into_iter().enumerate() {
        let (dtype, precision) =
            (DTYPES[index % 3], ["exact", "exact", "exact", "int8"][index % 4].parse()?);
        let draw = |dims, seed| {
            SparseMatrix::random(dims, &pattern.parse()?, -1.0..1.0, seed, dtype, device)
        };
        let (a, b, c) = (
            draw((130, 200), 1)?.quantize(precision)?,
            draw((130, 200), 2)?,
            draw((200, 4200), 3)?,
        );
        let dense = |matrix: &SparseMatrix| exact(&matrix.to_dense()?);
        let product = a.matmul_sparse(&c)?.to_dense()?;
        assert_close(&product, &dense(&a)?.matmul(&dense(&c)?)?, pattern);
        assert_same(&product, &a.matmul_sparse(&c)?.to_dense()?, pattern);
        assert_close(&a.add(&b)?.to_dense()?, &(dense(&a)? + dense(&b)?)?, pattern);
        assert_same(&a.structure()?.with_values(&a.values()?)?.to_dense()?, &dense(&a)?, pattern);
        for dim in 0..2 {
            let ids =
                Tensor::from_iter((0..150).map(|_| rng.random_range(0..130i64)), &Device::Cpu)?;
            assert_close(
                &a.index_select(&ids.to_device(device)?, dim)?.to_dense()?,
                &dense(&a)?.index_select(&ids, dim)?,
                pattern,
            );
        }
        assert_eq!(b.add(&b.structure()?.with_values(&b.values()?.neg()?)?)?.nnz(), 0);
    }
    Ok(())
}

fn ones(dims: (usize, usize), rows: &[u32], cols: &[u32], device: &Device) -> Result<SparseMatrix> {
    SparseMatrix::from_coo(dims, rows, cols, &Tensor::new(vec![1f32; rows.len()], &Device::Cpu)?)?
        .to_device(device)
}

fn empty_matrices(device: &Device) -> Result<()> {
    let no_ids = Tensor::new(Vec::<u32>::new(), &Device::Cpu)?;
    for dims @ (rows, cols) in [(0, 0), (0, 4), (4, 0), (4, 5)] {
        let empty = ones(dims, &[], &[], device)?;
        for (got, dims) in [
            (empty.add(&empty)?, dims),
            (empty.matmul_sparse(&empty.t()?)?, (rows, rows)),
            (empty.index_select(&no_ids, 0)?, (0, cols)),
            (empty.index_select(&no_ids, 1)?, (rows, 0)),
            (empty.narrow(1, cols, 0)?, (rows, 0)),
            (empty.to_dtype(DType::BF16)?, dims),
            (empty.structure()?.with_values(&empty.values()?)?, dims),
        ] {
            assert_eq!((got.dims(), got.nnz()), (dims, 0));
        }
    }
    let corner = ones((4, 4), &[0], &[3], device)?;
    assert_eq!(corner.matmul_sparse(&corner)?.nnz(), 0);
    assert_eq!(corner.add(&ones((4, 4), &[], &[], device)?)?.nnz(), 1);
    Ok(())
}

fn a_row_of_a_million_entries(device: &Device) -> Result<()> {
    const LONG: usize = 1_000_000;
    let row = ones((LONG, LONG), &vec![7; LONG], &Vec::from_iter(0..LONG as u32), device)?;
    let (rows, cols, own) = row.matmul_sparse(&row.t()?)?.to_coo()?;
    assert_eq!((rows, cols, values(&own)?), (vec![7], vec![7], vec![1e6]));
    assert_eq!(row.matmul_sparse(&row)?.to_csr()?.1, row.to_csr()?.1);
    assert_eq!(row.add(&row.t()?)?.nnz(), 2 * LONG - 1);
    let ids = Tensor::new(&[7u32, 8, 7], device)?;
    assert_eq!([row.index_select(&ids, 0)?.nnz(), row.index_select(&ids, 1)?.nnz()], [2 * LONG, 3]);
    Ok(())
}

fn a_product_too_large_is_refused_with_its_size(device: &Device) -> Result<()> {
    let column = ones((100_000, 1), &Vec::from_iter(0..100_000), &[0; 100_000], device)?;
    assert_error(column.matmul_sparse(&column.t()?), &["100000 x 100000", "10000000000 entries"]);
    Ok(())
}

fn wrong_operands_are_named(device: &Device) -> Result<()> {
    let a = ones((2, 3), &[0, 1], &[2, 0], device)?;
    assert_error(a.matmul_sparse(&a), &["(2, 3)", "inner"]);
    assert_error(a.add(&a.t()?), &["(2, 3)", "(3, 2)"]);
    assert_error(a.add(&a.to_dtype(DType::F16)?), &["f16", "f32"]);
    assert_error(a.index_select(&Tensor::new(&[0i64, -1], device)?, 0), &["id -1", "position 1"]);
    assert_error(a.index_select(&Tensor::new(&[3u32], device)?, 1), &["id 3", "below 3"]);
    assert_error(a.index_select(&Tensor::new(&[0f32], device)?, 1), &["whole numbers"]);
    assert_error(a.index_select(&Tensor::new(&[0u32], device)?, 2), &["dimension 2"]);
    assert_error(Structure::from_edges((2, 3), &[0, 1], &[0], device), &["1", "2"]);
    assert_error(Structure::from_edges((2, 3), &[0], &[3], device), &["3", "column"]);
    let (graph, own, zeros) =
        (a.structure()?, a.values()?, |dims: &[usize]| Tensor::zeros(dims, DType::F32, device));
    assert_error(graph.softmax(&zeros(&[3])?), &["[3]", "[heads, 2]"]);
    assert_error(graph.softmax(&own.to_dtype(DType::F64)?), &["f64"]);
    assert_error(graph.matmul(&own, &zeros(&[2, 4])?), &["[2, 4]", "[3, n]"]);
    assert_error(graph.matmul(&zeros(&[2, 2])?, &zeros(&[4, 3, 1])?), &["heads"]);
    assert_error(graph.sampled(&zeros(&[2, 4])?, &zeros(&[3, 5])?), &["one width"]);
    assert_error(graph.max(&own, 2), &["dimension 2"]);
    assert_error(graph.with_values(&zeros(&[1, 2])?), &["no heads"]);
    Ok(())
}
