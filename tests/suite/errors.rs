//! Bad input gets an error that says what came and what was expected.

use crate::support::*;
use candle_core::{DType, Device, Module, Result, Tensor};
use candle_nn::VarBuilder;
use candle_sparse::{Pattern, SparseLinear, SparseMatrix};

on_every_device!(wrong_shapes, wrong_dtypes, weights_that_are_not_finite, bad_arrays);

fn half() -> Pattern {
    "0.5".parse().unwrap()
}

fn wrong_shapes(device: &Device) -> Result<()> {
    let ones = |dims: &[usize]| Tensor::ones(dims, DType::F32, device).unwrap();
    let matrix = SparseMatrix::prune(&ones(&[6, 10]), &half())?;
    let layer = SparseLinear::new(matrix.clone(), None)?;
    assert_error(layer.forward(&ones(&[2, 7])), &["[2, 7]", "[.., 10]"]);
    assert_error(layer.forward(&ones(&[])), &["[]", "[.., 10]"]);
    assert_error(matrix.matmul(&ones(&[7, 10])), &["[7, 10]", "[.., 10, n]"]);
    assert_error(matrix.matmul(&ones(&[])), &["[]", "[.., 10, n]"]);
    assert_error(SparseLinear::new(matrix.clone(), Some(ones(&[10]))), &["bias", "[10]", "[6]"]);
    assert_error(
        SparseMatrix::prune(&ones(&[2, 3, 4]), &half()),
        &["[2, 3, 4]", "[outputs, inputs]"],
    );
    assert_error(
        SparseMatrix::prune_by(&ones(&[2, 3]), &ones(&[3, 2]), &half()),
        &["[3, 2]", "[2, 3]"],
    );
    assert_error(matrix.narrow(1, 8, 3), &["3 from 8", "within 10"]);
    assert_error(matrix.narrow(0, usize::MAX, 2), &["within 6"]);
    assert_error(matrix.narrow(2, 0, 1), &["dimension 2", "0 or 1"]);
    assert_error(matrix.block_stats(0, 1), &["0x1", "at least 1"]);
    let random = |dims, range| SparseMatrix::random(dims, &half(), range, 0, DType::F16, device);
    assert_error(random((1 << 20, 1 << 20), 0.0..1.0), &["1048576 x 1048576", "at most"]);
    assert_error(random((2, 2), 1.0..1.0), &["1..1", "rising"]);
    assert_error(random((2, 2), 0.0..1e-12), &["non-zero f16"]);
    Ok(())
}

fn wrong_dtypes(device: &Device) -> Result<()> {
    let ones = |dtype| Tensor::ones((4, 4), dtype, device).unwrap();
    assert_error(SparseMatrix::prune(&ones(DType::F64), &half()), &["f64", "f32, f16 or bf16"]);
    assert_error(SparseMatrix::from_dense(&ones(DType::U8)), &["u8", "f32, f16 or bf16"]);
    let matrix = SparseMatrix::from_dense(&(ones(DType::F32) * 1e6)?)?;
    assert_error(matrix.matmul(&ones(DType::BF16)), &["dtype bf16", "expected f32"]);
    assert_error(matrix.to_dtype(DType::I64), &["i64", "f32, f16 or bf16"]);
    assert_error(matrix.to_dtype(DType::F16), &["1000000", "too large for f16"]);
    let layer = SparseLinear::new(matrix.to_dtype(DType::BF16)?, None)?;
    assert_error(layer.forward(&ones(DType::F16)), &["dtype f16", "expected bf16"]);
    Ok(())
}

fn weights_that_are_not_finite(device: &Device) -> Result<()> {
    for (bad, name) in [(f32::NAN, "NaN"), (f32::NEG_INFINITY, "-inf")] {
        let weight =
            Tensor::new(&[[1f32, 2., 3.], [4., 5., bad]], device)?.to_dtype(DType::BF16)?;
        let words = [name, "row 1, column 2", "finite"];
        assert_error(SparseMatrix::prune(&weight, &half()), &words);
        assert_error(SparseMatrix::from_dense(&weight), &words);
        assert_error(
            SparseMatrix::prune_by(&weight.ones_like()?, &weight, &half()),
            &["scores", name],
        );
        let vb =
            VarBuilder::from_tensors([("mlp.up.weight".into(), weight)].into(), DType::F32, device);
        let vb = candle_sparse::pruned(vb, |_| Some(half()));
        assert_error(candle_sparse::nn::linear_no_bias(3, 2, vb.pp("mlp.up")), &["mlp.up", name]);
    }
    Ok(())
}

fn bad_arrays(device: &Device) -> Result<()> {
    let two = Tensor::new(&[1f32, 2.], device)?;
    let coo =
        |dims, rows: &[u32], columns: &[u32]| SparseMatrix::from_coo(dims, rows, columns, &two);
    assert_error(coo((3, 4), &[0, 3], &[0, 0]), &["row index 3 at position 1", "below 3"]);
    assert_error(coo((3, 4), &[0, 1], &[4, 0]), &["column index 4 at position 0", "below 4"]);
    assert_error(coo((3, 4), &[0], &[0, 1]), &["1 row indices", "2 values"]);
    assert_error(coo((usize::MAX, 4), &[0, 1], &[0, 1]), &["at most 268435456"]);
    let csr = |pointers: &[u32]| SparseMatrix::from_csr((3, 4), pointers, &[0, 1], &two);
    assert_error(csr(&[0, 2, 1, 2]), &["fall from 2 to 1 at position 2"]);
    assert_error(csr(&[0, 1, 2]), &["3 pointers", "expected 4"]);
    assert_error(csr(&[1, 1, 2, 2]), &["position 0", "expected 0"]);
    assert_error(csr(&[0, 1, 2, 9]), &["pointer 9", "expected 2"]);
    Ok(())
}

#[cfg(feature = "cuda")]
#[test]
#[ignore = "needs a GPU"]
fn wrong_devices_on_cuda() -> Result<()> {
    let on_host = Tensor::ones((4, 4), DType::F32, &Device::Cpu)?;
    let _turn = GPU.read();
    let on_gpu = on_host.to_device(&Device::new_cuda(0)?)?;
    assert_error(SparseMatrix::from_dense(&on_gpu)?.matmul(&on_host), &["on cpu", "expected cuda"]);
    assert_error(SparseMatrix::from_dense(&on_host)?.matmul(&on_gpu), &["on cuda", "expected cpu"]);
    assert_error(SparseMatrix::prune_by(&on_gpu, &on_host, &half()), &["scores on cpu", "cuda"]);
    let bias = Some(on_host.get(0)?);
    assert_error(
        SparseLinear::new(SparseMatrix::from_dense(&on_gpu)?, bias),
        &["bias on cpu", "cuda"],
    );
    let narrow = SparseMatrix::from_dense(&on_gpu.to_dtype(DType::F16)?)?;
    assert_error(narrow.matmul(&on_gpu), &["dtype f32", "expected f16"]);
    Ok(())
}
