//! FP8 values, against Candle's own conversion and against `to_dense`.

use crate::support::*;
use candle_core::{DType, Device, Module, Result, Tensor, safetensors};
use candle_sparse::io::Checkpoint;
use candle_sparse::{Precision, SparseLinear, SparseMatrix};

on_every_device!(
    levels_are_those_of_e4m3,
    every_layout_at_every_batch_size,
    tokens_are_rounded_each_by_itself
);

fn levels_are_those_of_e4m3(device: &Device) -> Result<()> {
    // Every bf16 up to the largest level, which has the ties too. Each row has that, so its scale is one.
    let sizes = (1..=0x43e0u32).map(|bits| f32::from_bits(bits << 16)).filter(|&size| size > 1e-4);
    let mut all: Vec<_> = sizes.flat_map(|size| [size, -size]).collect();
    all.resize(all.len().next_multiple_of(63), 1.0);
    // All columns get values of every size, so that the inputs need no scales.
    let count = all.len() / 63;
    let rows = Vec::from_iter((0..count).map(|index| {
        let mut row = Vec::from_iter(all[index..].iter().step_by(count).copied().chain([448.0]));
        row.rotate_left(index % 64);
        row
    }));
    let weight = Tensor::new(rows, &Device::Cpu)?;
    let expected = weight.to_dtype(DType::F8E4M3)?.to_dtype(DType::F32)?;
    for dtype in DTYPES {
        let matrix = SparseMatrix::from_dense(&weight.to_dtype(dtype)?.to_device(device)?)?;
        let quantized = matrix.quantize(Precision::Fp8)?;
        assert_eq!((quantized.precision(), quantized.nnz()), (Precision::Fp8, matrix.nnz()));
        assert_same(&quantized.to_dense()?, &expected, dtype);
        let (layer, identity) =
            (SparseLinear::new(quantized, None)?, Tensor::eye(64, dtype, device)?);
        for first in (0..64).step_by(8) {
            assert_same(
                &layer.forward(&identity.narrow(0, first, 8)?)?,
                &expected.t()?.narrow(0, first, 8)?,
                (dtype, first),
            );
        }
    }
    Ok(())
}

fn layer(
    dims: (usize, usize),
    pattern: &str,
    dtype: DType,
    device: &Device,
) -> Result<SparseLinear> {
    random_layer(dims, pattern, [3, 1], dtype, device)?.quantize(Precision::Fp8)
}

/// Element by element. Each input may be off by a sixteenth, and those errors add up as random ones do, to
/// six of their deviations.
#[track_caller]
fn assert_each_close(layer: &SparseLinear, x: &Tensor, case: impl std::fmt::Debug) -> Result<()> {
    let (got, weight) = (layer.forward(x)?, layer.weight().to_dense()?);
    let expected = reference(x, &weight, layer.bias())?;
    let spread = reference(&exact(x)?.sqr()?, &exact(&weight)?.sqr()?, None)?.sqrt()?;
    let bounds = ((spread * (6.0 / 16.0 / 3f64.sqrt()))? + ((expected.abs()? + 0.5)? * 0.01)?)?;
    assert!(
        values(&(exact(&got)? - &expected)?.abs()?.le(&bounds)?)?.iter().all(|&holds| holds == 1.0),
        "{case:?}"
    );
    assert_within(&got, &expected, 5e-2, case);
    Ok(())
}

fn every_layout_at_every_batch_size(device: &Device) -> Result<()> {
    let patterns = ["2:4", "0", "0.5", "4:16", "0.997", "block:16x16:0.75", "2:4", "0"];
    for ((index, pattern), dtype) in
        patterns.into_iter().enumerate().zip(DTYPES.into_iter().cycle())
    {
        let dims = [(136, 1093), (80, 576), (83, 459)][index % 3];
        let (layer, all) = (
            layer(dims, pattern, dtype, device)?,
            random(&mut seeded(2), &[530, dims.1], 1.0, dtype, device)?,
        );
        let weight = layer.weight();
        assert_same(
            &weight.to_device(&Device::Cpu)?.to_device(device)?.to_dense()?,
            &weight.to_dense()?,
            pattern,
        );
        for tokens in [1, 3, 9, 17, 33, 129, 529] {
            assert_each_close(&layer, &all.narrow(0, 1, tokens)?, (pattern, dtype, tokens))?;
        }
    }
    Ok(())
}

fn tokens_are_rounded_each_by_itself(device: &Device) -> Result<()> {
    for (pattern, dtype, inputs) in
        [("2:4", DType::BF16, 512), ("0", DType::F16, 512), ("2:4", DType::BF16, 33_000)]
    {
        let (outputs, tokens) = if inputs > 512 && device.is_cpu() { (8, 8) } else { (64, 520) };
        let layer = layer((outputs, inputs), pattern, dtype, device)?;
        let x = random(&mut seeded(4), &[tokens, inputs], 1.0, dtype, device)?;
        let spike = Tensor::from_iter(
            (0..inputs).map(|at| if at == inputs - 77 { 1000f32 } else { 1.0 }),
            device,
        )?;
        assert_each_close(
            &layer,
            &x.broadcast_mul(&spike.to_dtype(dtype)?)?,
            (pattern, "an outlier"),
        )?;
        assert_each_close(&layer, &x.zeros_like()?, (pattern, "zeros"))?;
        let filled = |value: f64| x.narrow(0, 0, 1)?.ones_like()? * value;
        let beside = |first, last| {
            layer.forward(&Tensor::cat(&[filled(first)?, x.clone(), filled(last)?], 0)?)
        };
        let y = beside(f64::NAN, f64::INFINITY)?;
        assert_same(&y.narrow(0, 1, tokens)?, &beside(0.0, 0.001)?.narrow(0, 1, tokens)?, pattern);
        assert!(
            values(&y.get(0)?)?[0].is_nan() && !values(&y.get(tokens + 1)?)?[0].is_finite(),
            "{pattern}"
        );
    }
    Ok(())
}

#[test]
fn a_checkpoint_holds_the_codes_as_its_page_says() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let read = |codes: [u8; 4]| {
        let tensors = [
            ("fc.rounding", Tensor::new(&[43i64, 64, 0, 1, 4], &Device::Cpu)?),
            ("fc.levels", Tensor::new(&codes, &Device::Cpu)?),
            ("fc.level_scales", Tensor::new(&[[2f32]], &Device::Cpu)?),
        ];
        safetensors::save(&tensors.into(), folder.path().join("model.safetensors"))?;
        let vb = Checkpoint::open(folder.path())?.var_builder(DType::F32, &Device::Cpu);
        vb.get((1, 4), "fc.weight")?.to_vec2::<f32>()
    };
    assert_eq!(read([0x38, 0xfe, 0x01, 0x80])?, [[2.0, -896.0, 1.0 / 256.0, 0.0]]);
    assert_error(read([0x38, 0x7f, 0, 0]), &["NaN"]);
    Ok(())
}
