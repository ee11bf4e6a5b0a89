//! `SparseLinear` and the swap, as a model uses them.

use crate::support::*;
use candle_core::{DType, Device, Module, Result, Tensor};
use candle_nn::{Linear, VarBuilder};
use candle_sparse::{Pattern, SparseLinear, SparseMatrix, nn};
use std::collections::HashMap;

on_every_device!(
    two_layers_on_a_transposed_input,
    inputs_of_any_rank,
    nothing_to_multiply,
    one_layer_from_several_threads,
    the_swap_prunes_only_the_named_layers,
);

fn layer(
    seed: u64,
    dims: [usize; 2],
    pattern: &str,
    dtype: DType,
    device: &Device,
) -> Result<SparseLinear> {
    let rng = &mut seeded(seed);
    let (weight, bias) =
        (random(rng, &dims, 1.0, dtype, device)?, random(rng, &dims[..1], 1.0, dtype, device)?);
    SparseLinear::prune(&Linear::new(weight, Some(bias)), &pattern.parse()?)
}

fn expected(layer: &SparseLinear, x: &Tensor) -> Result<Tensor> {
    reference(x, &layer.weight().to_dense()?, layer.bias())
}

fn two_layers_on_a_transposed_input(device: &Device) -> Result<()> {
    for (pattern, dtype) in PATTERNS.into_iter().zip(DTYPES.into_iter().cycle()) {
        let first = layer(1, [192, 130], pattern, dtype, device)?;
        let second = layer(2, [70, 192], "2:4", dtype, device)?;
        let x = random(&mut seeded(3), &[3, 130, 7], 1.0, dtype, device)?.transpose(1, 2)?;
        let hidden = first.forward(&x)?;
        let y = second.forward(&hidden)?;
        assert_eq!((y.dims(), y.dtype()), (&[3, 7, 70][..], dtype));
        assert!(hidden.is_contiguous() && y.is_contiguous());
        assert_close(&y, &expected(&second, &expected(&first, &x)?)?, pattern);
    }
    Ok(())
}

fn inputs_of_any_rank(device: &Device) -> Result<()> {
    for pattern in ["0.5", "0.997"] {
        let layer = layer(4, [48, 128], pattern, DType::F16, device)?;
        let x = random(&mut seeded(5), &[2, 1, 3, 2, 128], 1.0, DType::F16, device)?;
        let vector = x.flatten_all()?.narrow(0, 3, 128)?;
        for x in [x.permute((3, 0, 2, 1, 4))?, vector.broadcast_as((4, 128))?, vector, x] {
            assert_close(&layer.forward(&x)?, &expected(&layer, &x)?, (pattern, x.dims()));
        }
    }
    Ok(())
}

fn nothing_to_multiply(device: &Device) -> Result<()> {
    for dtype in DTYPES {
        let some = layer(6, [40, 128], "0.5", dtype, device)?;
        for dims in [&[0, 128][..], &[2, 0, 128]] {
            let y = some.forward(&Tensor::zeros(dims, dtype, device)?)?;
            assert_eq!(y.dims(), [&dims[..dims.len() - 1], &[40]].concat());
        }
        let x = random(&mut seeded(7), &[3, 128], 1.0, dtype, device)?;
        let zero = layer(6, [40, 128], "1", dtype, device)?;
        assert_eq!(zero.weight().nnz(), 0);
        assert_same(&zero.forward(&x)?, &zero.bias().unwrap().broadcast_as((3, 40))?, dtype);

        let no_rows = SparseLinear::new(some.weight().narrow(0, 5, 0)?, None)?;
        assert_eq!(no_rows.forward(&x)?.dims(), [3, 0]);
        let no_columns = SparseLinear::new(some.weight().narrow(1, 5, 0)?, some.bias().cloned())?;
        assert_same(&no_columns.forward(&x.narrow(1, 0, 0)?)?, &zero.forward(&x)?, dtype);
    }
    Ok(())
}

fn one_layer_from_several_threads(device: &Device) -> Result<()> {
    let layer = layer(8, [600, 512], "0.6", DType::BF16, device)?;
    let work = |thread: usize| -> Result<()> {
        let x =
            random(&mut seeded(thread as u64), &[1 + 13 * thread, 512], 1.0, DType::BF16, device)?;
        let first = layer.forward(&x)?;
        assert_close(&first, &expected(&layer, &x)?, thread);
        (0..10).try_for_each(|_| layer.forward(&x).map(|y| assert_same(&y, &first, thread)))
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..6).map(|thread| scope.spawn(move || work(thread))).collect();
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })
}

fn the_swap_prunes_only_the_named_layers(device: &Device) -> Result<()> {
    let rng = &mut seeded(9);
    let weight = random(rng, &[64, 128], 1.0, DType::F32, &Device::Cpu)?;
    let bias = random(rng, &[64], 1.0, DType::F32, &Device::Cpu)?;
    let mut tensors = HashMap::new();
    for layer in ["model.mlp.up", "model.attention"] {
        tensors.insert(format!("{layer}.weight"), weight.clone());
        tensors.insert(format!("{layer}.bias"), bias.clone());
    }
    let pattern = Pattern::n_of_m(2, 4)?;
    let vb = VarBuilder::from_tensors(tensors, DType::F32, device).pp("model");
    let vb = candle_sparse::pruned(vb, |name| (name == "model.mlp.up").then_some(pattern));
    let x = random(rng, &[5, 128], 1.0, DType::F32, device)?;

    let sparse = nn::linear(128, 64, vb.pp("mlp").pp("up"))?;
    let masked = SparseMatrix::prune(&weight, &pattern)?.to_dense()?;
    assert_close(&sparse.forward(&x)?, &reference(&x, &masked, Some(&bias))?, "sparse");
    let dense = nn::linear_no_bias(128, 64, vb.pp("attention"))?;
    assert_close(&dense.forward(&x)?, &reference(&x, &weight, None)?, "dense");
    assert!(dense.as_dense().is_some() && sparse.size_in_bytes() < dense.size_in_bytes());

    let narrower = nn::linear_b(128, 64, false, vb.to_dtype(DType::F16).pp("mlp.up"))?;
    assert_eq!(narrower.as_sparse().unwrap().weight().dtype(), DType::F16);
    assert!(nn::linear(8, 8, VarBuilder::zeros(DType::F32, device))?.as_dense().is_some());
    Ok(())
}

#[test]
fn sixteen_bit_weights_take_f32_inputs_on_the_cpu() {
    on_every_set(|device| {
        for (pattern, dtype) in PATTERNS.into_iter().zip(DTYPES[1..].iter().cycle()) {
            let layer = layer(10, [100, 200], pattern, *dtype, device)?;
            let x = random(&mut seeded(11), &[3, 200], 1.0, DType::F32, device)?;
            let y = layer.forward(&x)?;
            assert_eq!(y.dtype(), DType::F32);
            assert_close(&y, &expected(&layer, &x)?, pattern);
        }
        Ok(())
    });
}

#[test]
fn layers_can_be_shared_and_printed() {
    fn text(layer: impl Module + Clone + std::fmt::Debug + Send + Sync) -> String {
        format!("{layer:?}")
    }
    let layer = layer(12, [8, 16], "0.5", DType::F16, &Device::Cpu).unwrap();
    assert!(text(layer.clone()).contains("[8, 16; 64 non-zeros, f16, cpu]"));
    assert!(text(nn::Linear::from(layer)).contains("64 non-zeros"));
}
