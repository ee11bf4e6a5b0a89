//! The trainable layer against dense autograd, and under an optimiser.

use crate::gradients::{exact_variable, gradients_of};
use crate::support::*;
use candle_core::{DType, Device, Module, Result, Var};
use candle_nn::{AdamW, Linear, Optimizer};
use candle_sparse::{CubicSchedule, Pattern, SparseLinear, TrainableSparseLinear};

on_every_device!(
    gradients_equal_dense_autograd,
    training_keeps_the_zeros_and_freezes,
    gradual_pruning_reaches_its_pattern,
    clones_share_their_mask,
    products_see_weights_that_changed_just_before,
    a_var_maps_weights_train_through_the_swap
);

fn layer(
    dims: (usize, usize),
    pattern: &str,
    dtype: DType,
    device: &Device,
) -> Result<SparseLinear> {
    random_layer(dims, pattern, [1, 2], dtype, device)
}

fn gradients_equal_dense_autograd(device: &Device) -> Result<()> {
    for (case, (pattern, dtype)) in
        PATTERNS.into_iter().flat_map(|pattern| DTYPES.map(|dtype| (pattern, dtype))).enumerate()
    {
        let frozen = layer((130, 200), pattern, dtype, device)?;
        let trainable = TrainableSparseLinear::new(&frozen)?;
        let x = Var::from_tensor(&random(
            &mut seeded(3),
            &[[1, 2][case % 2], [1, 5, 8, 35, 300][case % 5], 200],
            1.0,
            dtype,
            device,
        )?)?;
        let (weight, bias, exact_x) = (
            exact_variable(&frozen.weight().to_dense()?)?,
            exact_variable(frozen.bias().unwrap())?,
            exact_variable(&x)?,
        );
        let dense = Linear::new(weight.as_tensor().clone(), Some(bias.as_tensor().clone()))
            .forward(&exact_x)?;
        let mut expected = gradients_of(&dense, &[&exact_x, &bias, &weight])?;
        let (rows, cols, _) = frozen.weight().to_coo()?;
        let places = candle_core::Tensor::from_iter(
            rows.iter().zip(cols).map(|(row, column)| row * 200 + column),
            &Device::Cpu,
        )?;
        expected[2] = expected[2].flatten_all()?.index_select(&places, 0)?;

        let y = trainable.forward(&x)?;
        assert_close(&y, &dense, (pattern, dtype));
        for (got, expected) in
            gradients_of(&y, &[&x, trainable.bias().unwrap(), trainable.values()])?
                .iter()
                .zip(&expected)
        {
            assert_close(got, expected, (pattern, dtype));
        }
    }
    Ok(())
}

fn training_keeps_the_zeros_and_freezes(device: &Device) -> Result<()> {
    let start = layer((20, 48), "2:4", DType::F32, device)?;
    let trainable = TrainableSparseLinear::new(&start)?;
    let x = random(&mut seeded(4), &[64, 48], 1.0, DType::F32, device)?;
    let wanted = start.forward(&x)?.affine(0.5, 0.2)?;
    let loss = || candle_nn::loss::mse(&trainable.forward(&x)?, &wanted);
    let (first, mut optimiser) =
        (loss()?.to_scalar::<f32>()?, AdamW::new_lr(trainable.vars(), 0.02)?);
    (0..80).try_for_each(|_| optimiser.backward_step(&loss()?))?;
    assert!(loss()?.to_scalar::<f32>()? < first / 50.0);
    let frozen = trainable.freeze()?;
    assert_eq!(frozen.weight().to_csr()?.1, start.weight().to_csr()?.1);
    assert_close(&frozen.forward(&x)?, &trainable.forward(&x)?, "frozen");
    Ok(())
}

fn gradual_pruning_reaches_its_pattern(device: &Device) -> Result<()> {
    let mut trainable = TrainableSparseLinear::new(&layer((20, 50), "0", DType::F32, device)?)?;
    let (schedule, mut optimiser) =
        (CubicSchedule::new(0.0..0.8, 0..10)?, AdamW::new_lr(trainable.vars(), 0.05)?);
    let x = random(&mut seeded(5), &[16, 50], 1.0, DType::F32, device)?;
    for step in 0..15 {
        let pattern = Pattern::unstructured(schedule.sparsity_at(step))?;
        trainable.prune(&pattern)?;
        optimiser.backward_step(&trainable.forward(&x)?.sin()?.sum_all()?)?;
        assert_follows(trainable.freeze()?.weight(), &pattern, step);
    }
    assert_eq!(trainable.freeze()?.weight().nnz(), 200);
    Ok(())
}

fn clones_share_their_mask(device: &Device) -> Result<()> {
    let mut first = TrainableSparseLinear::new(&layer((8, 16), "0", DType::F32, device)?)?;
    let (second, x) = (first.clone(), random(&mut seeded(1), &[4, 16], 1.0, DType::F32, device)?);
    first.prune(&"2:4".parse()?)?;
    AdamW::new_lr(second.vars(), 0.1)?.backward_step(&second.forward(&x)?.sqr()?.sum_all()?)?;
    assert_same(&second.forward(&x)?, &first.forward(&x)?, "after a step");
    assert_eq!(second.freeze()?.weight().nnz(), 64);
    Ok(())
}

fn a_var_maps_weights_train_through_the_swap(device: &Device) -> Result<()> {
    use candle_sparse::nn::{linear, with_sparse_inputs};
    let (variables, pattern) = (candle_nn::VarMap::new(), "2:4".parse()?);
    let vb = candle_nn::VarBuilder::from_varmap(&variables, DType::F32, device);
    let vb = candle_sparse::pruned(vb, |name| (name == "weights").then_some(pattern));
    let vb = with_sparse_inputs(vb, |name| (name == "inputs").then_some(0.5));
    let x = random(&mut seeded(1), &[1, 16], 1.0, DType::F32, device)?;
    for name in ["weights", "inputs"] {
        let layer = linear(16, 8, vb.pp(name))?;
        let (y, weight) = (layer.forward(&x)?, vb.pp(name).get((8, 16), "weight")?);
        let gradients = y.sum_all()?.backward()?;
        let gradient = values(gradients.get(&weight).expect("a gradient for the weight"))?;
        assert_eq!(gradient.iter().filter(|value| **value != 0.0).count(), 64, "{name}");
        variables.data().lock().unwrap()[&format!("{name}.weight")].set(&weight.zeros_like()?)?;
        assert_same(&layer.forward(&x)?.get(0)?, layer.bias().unwrap(), name);
    }
    Ok(())
}

/// On Hopper a product fetches its weights while the kernel before it still runs.
fn products_see_weights_that_changed_just_before(device: &Device) -> Result<()> {
    let (side, dtype) = if device.is_cpu() { (64, DType::F32) } else { (2048, DType::BF16) };
    for pattern in ["2:4", "0.5"] {
        let trainable = TrainableSparseLinear::new(&layer((side, side), pattern, dtype, device)?)?;
        let (first, x) = (
            trainable.values().detach().copy()?,
            random(&mut seeded(3), &[8, side], 1.0, dtype, device)?,
        );
        let (dense, bias) =
            (trainable.freeze()?.weight().to_dense()?, trainable.bias().unwrap().detach());
        let mut results = Vec::new();
        for factor in [-1.0, 2.0, -4.0, 0.5, -2.0, 4.0] {
            trainable.values().set(&(&first * factor)?)?;
            let trained = [trainable.forward(&x)?, trainable.forward(&x.get(0)?)?.unsqueeze(0)?];
            let packed =
                SparseLinear::from_linear(&Linear::new((&dense * factor)?, Some(bias.clone())))?
                    .forward(&x)?;
            results.extend(trained.into_iter().chain([packed]).map(|y| (factor, y)));
        }
        let product = reference(&x, &dense, None)?;
        for (factor, y) in results {
            let expected =
                (product.narrow(0, 0, y.dim(0)?)? * factor)?.broadcast_add(&exact(&bias)?)?;
            assert_close(&y, &expected, (pattern, factor));
        }
    }
    Ok(())
}
