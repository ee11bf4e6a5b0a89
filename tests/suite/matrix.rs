//! Conversions of a `SparseMatrix`, and its size.

use crate::support::*;
use candle_core::{DType, Device, Result, Tensor};
use candle_sparse::SparseMatrix;
use rand::Rng;

on_every_device!(
    conversions_keep_the_values,
    bytes_follow_the_sparsity,
    batched_and_strided_operands,
    entries_are_sorted_and_summed,
    arrays_round_trip,
    a_huge_matrix_costs_only_its_entries,
    one_huge_row_among_small_ones,
);

fn conversions_keep_the_values(device: &Device) -> Result<()> {
    for (pattern, dtype) in PATTERNS.into_iter().zip(DTYPES.into_iter().cycle()) {
        let matrix =
            SparseMatrix::random((150, 270), &pattern.parse()?, -1.0..1.0, 1, dtype, device)?;
        let dense = matrix.to_dense()?;
        assert_eq!((matrix.dims(), dense.dtype()), ((150, 270), dtype));
        assert_same(&matrix.t()?.to_dense()?, &dense.t()?, pattern);
        assert_same(
            &matrix.to_device(&Device::Cpu)?.to_device(device)?.to_dense()?,
            &dense,
            pattern,
        );
        for (dim, start, len) in [(0, 17, 100), (1, 3, 201), (1, 269, 1), (0, 0, 150)] {
            assert_same(
                &matrix.narrow(dim, start, len)?.to_dense()?,
                &dense.narrow(dim, start, len)?,
                pattern,
            );
        }
        for other in DTYPES {
            assert_same(
                &matrix.to_dtype(other)?.to_dense()?,
                &dense.to_dtype(other)?,
                (pattern, other),
            );
        }
    }
    let tiny = SparseMatrix::from_dense(&Tensor::new(&[[1e-20f32, 1.0]], device)?)?;
    assert_eq!(tiny.to_dtype(DType::F16)?.nnz(), 1);
    Ok(())
}

fn bytes_follow_the_sparsity(device: &Device) -> Result<()> {
    let dense = random(&mut seeded(2), &[256, 4096], 1.0, DType::BF16, device)?;
    let cases = [
        ("0", 1.01),
        ("0.03", 1.01),
        ("0.5", 0.58),
        ("2:4", 0.58),
        ("0.7", 0.38),
        ("0.9", 0.18),
        ("block:16x16:0.75", 0.27),
    ];
    for (pattern, most) in cases {
        let matrix = SparseMatrix::prune(&dense, &pattern.parse()?)?;
        let share = matrix.size_in_bytes() as f64 / (2 * dense.elem_count()) as f64;
        assert!(share <= most && matrix.size_in_bytes() >= 2 * matrix.nnz(), "{pattern}: {share}");
    }
    Ok(())
}

fn batched_and_strided_operands(device: &Device) -> Result<()> {
    for (pattern, dtype) in
        ["0.5", "0.995"].into_iter().flat_map(|p| DTYPES.map(|dtype| (p, dtype)))
    {
        let matrix =
            SparseMatrix::random((90, 130), &pattern.parse()?, -1.0..1.0, 3, dtype, device)?;
        let all = random(&mut seeded(4), &[2, 130, 3, 5], 1.0, dtype, device)?.transpose(1, 2)?;
        for dense in [all.get(1)?, all.get(1)?.get(2)?, all] {
            let (y, expected) =
                (matrix.matmul(&dense)?, reference(&dense.t()?, &matrix.to_dense()?, None)?);
            assert!(y.is_contiguous());
            assert_close(&y, &expected.t()?, (pattern, dense.dims()));
        }
        let vector = random(&mut seeded(5), &[130], 1.0, dtype, device)?;
        assert_close(
            &matrix.matmul(&vector)?,
            &reference(&vector, &matrix.to_dense()?, None)?,
            pattern,
        );
        assert_eq!(matrix.matmul(&Tensor::zeros((130, 0), dtype, device)?)?.dims(), [90, 0]);
    }
    Ok(())
}

fn entries_are_sorted_and_summed(device: &Device) -> Result<()> {
    let numbers = Tensor::new(&[5f32, 1., 2., 0., -5., 4., 3.], device)?;
    let expected = Tensor::new(&[[4f32, 0., 3.], [0., 3., 0.]], device)?;
    let from_coo =
        SparseMatrix::from_coo((2, 3), &[1, 0, 0, 1, 1, 0, 1], &[2, 2, 2, 0, 2, 0, 1], &numbers)?;
    let numbers = Tensor::new(&[1f32, 4., 2., 3.], device)?;
    let from_csr = SparseMatrix::from_csr((2, 3), &[0, 3, 4], &[2, 0, 2, 1], &numbers)?;
    let numbers = Tensor::new(&[4f32, 3., 1., 0., 2.], device)?;
    let from_csc = SparseMatrix::from_csc((2, 3), &[0, 1, 2, 5], &[0, 1, 0, 1, 0], &numbers)?;
    for matrix in [from_coo, from_csr, from_csc] {
        assert_same(&matrix.to_dense()?, &expected, &matrix);
        let (pointers, columns, kept) = matrix.to_csr()?;
        assert_eq!(
            (pointers, columns, values(&kept)?),
            (vec![0, 2, 3], vec![0, 2, 1], vec![4., 3., 3.])
        );
    }
    Ok(())
}

fn arrays_round_trip(device: &Device) -> Result<()> {
    for (pattern, dtype) in PATTERNS.into_iter().chain(["1"]).zip(DTYPES.into_iter().cycle()) {
        let dims = (70, 130);
        let matrix = SparseMatrix::random(dims, &pattern.parse()?, -1.0..1.0, 6, dtype, device)?;
        let (coo, csr, csc) = (matrix.to_coo()?, matrix.to_csr()?, matrix.to_csc()?);
        assert!(coo.2.device().same_device(device) && coo.2.dtype() == dtype);
        for copy in [
            SparseMatrix::from_coo(dims, &coo.0, &coo.1, &coo.2)?,
            SparseMatrix::from_csr(dims, &csr.0, &csr.1, &csr.2)?,
            SparseMatrix::from_csc(dims, &csc.0, &csc.1, &csc.2)?,
        ] {
            assert_same(&copy.to_dense()?, &matrix.to_dense()?, pattern);
        }
    }
    Ok(())
}

fn a_huge_matrix_costs_only_its_entries(device: &Device) -> Result<()> {
    const SIDE: usize = 3_000_000;
    let numbers = Tensor::new(&[2f32, 3., 4.], device)?;
    let matrix =
        SparseMatrix::from_coo((SIDE, SIDE), &[2_999_999, 7, 7], &[5, 2_999_999, 0], &numbers)?;
    assert!(matrix.size_in_bytes() < 5 * SIDE);
    let part = matrix.to_dtype(DType::BF16)?.t()?.narrow(0, 1, SIDE - 1)?.narrow(1, 7, SIDE - 7)?;
    let (rows, columns, kept) = part.to_device(&Device::Cpu)?.to_coo()?;
    assert_eq!(
        (rows, columns, values(&kept)?),
        (vec![4, 2_999_998], vec![2_999_992, 0], vec![2., 3.])
    );
    let y = matrix
        .matmul(&Tensor::ones((SIDE, 1), DType::F32, device)?)?
        .flatten_all()?
        .to_vec1::<f32>()?;
    assert_eq!((y[7], y[SIDE - 1], y.iter().sum::<f32>()), (7., 2., 9.));
    assert_error(matrix.to_dense(), &["3000000 x 3000000", "at most"]);
    Ok(())
}

fn one_huge_row_among_small_ones(device: &Device) -> Result<()> {
    let (rng, dims, entries) = (&mut seeded(7), (40_000, 5_000), 80_000);
    let row = |at: usize| match at % 8 {
        0..3 => 11,
        3 => rng.random_range(39_970..40_000),
        _ => rng.random_range(0..40_000),
    };
    let rows: Vec<u32> = (0..entries).map(row).collect();
    let columns: Vec<u32> = (0..entries).map(|_| rng.random_range(0..5_000)).collect();
    for (n, dtype) in [1, 3, 5, 34, 64, 71, 132].into_iter().zip(DTYPES.into_iter().cycle()) {
        let numbers = random(rng, &[entries], 1.0, dtype, device)?;
        let x = random(rng, &[dims.1, n], 1.0, dtype, device)?;
        let (inputs, mut expected) = (values(&x)?, vec![0.0; dims.0 * n]);
        for ((&row, &column), value) in rows.iter().zip(&columns).zip(values(&numbers)?) {
            (0..n).for_each(|i| {
                expected[row as usize * n + i] += value * inputs[column as usize * n + i]
            });
        }
        let matrix = SparseMatrix::from_coo(dims, &rows, &columns, &numbers)?;
        let y = matrix.matmul(&x)?;
        assert_close(&y, &Tensor::from_vec(expected, (dims.0, n), &Device::Cpu)?, (n, dtype));
        assert_same(&matrix.matmul(&x)?, &y, (n, dtype));
    }
    Ok(())
}
