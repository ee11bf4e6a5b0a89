use crate::support::*;
use burn::module::{ModuleVisitor, Param};
use burn::optim::{AdamWConfig, GradientsParams};
use burn::prelude::*;
use burn::tensor::{DType, Gradients};
use candle_sparse::Pattern;
use candle_sparse::burn::{SparseLinear, SparseLinearConfig};

on_every_backend!(
    outputs_equal_the_masked_dense_layers,
    gradients_equal_the_masked_dense_layers,
    fine_tuning_lowers_the_loss_and_keeps_the_mask,
    bad_input_is_named,
);

/// Inputs, outputs and tokens.
const SIZES: [(usize, usize, usize); 4] = [(1, 1, 1), (130, 37, 1), (67, 200, 5), (300, 19, 35)];

fn outputs_equal_the_masked_dense_layers(device: Device) -> Result {
    for (pattern, (inputs, outputs, tokens)) in
        PATTERNS.iter().flat_map(|p| SIZES.map(|size| (p, size)))
    {
        let layer = SparseLinear::prune(&dense(inputs, outputs, 1, &device), &pattern.parse()?)?;
        let masked = on_flex(layer.to_linear()?);
        let x = |device| random([1, inputs, tokens], 2, device).swap_dims(1, 2);
        let y = layer.forward(x(&device));
        assert_eq!(y.dims(), [1, tokens, outputs]);
        assert_close(&values(y), &values(masked.forward(x(&Device::flex()))), (pattern, inputs));
    }
    let layer = SparseLinear::prune(&dense(70_000, 3, 1, &device), &"0.9".parse()?)?;
    let expected = on_flex(layer.to_linear()?).forward(random([70_000], 2, &Device::flex()));
    assert_close(&values(layer.forward(random([70_000], 2, &device))), &values(expected), "wide");
    assert_eq!(layer.forward(Tensor::<2>::zeros([0, 70_000], &device)).dims(), [0, 3]);
    Ok(())
}

/// The gradients of a module's parameters, in order.
struct Collected<'a>(&'a Gradients, Vec<Vec<f32>>);

impl ModuleVisitor for Collected<'_> {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.1.push(values(param.grad(self.0).expect("every parameter gets a gradient")));
    }
}

fn gradients_equal_the_masked_dense_layers(device: Device) -> Result {
    let device = device.autodiff();
    for (pattern, (inputs, outputs, tokens)) in
        PATTERNS.iter().flat_map(|p| SIZES.map(|size| (p, size)))
    {
        let layer = SparseLinear::prune(&dense(inputs, outputs, 1, &device), &pattern.parse()?)?;
        let (masked, case) = (on_flex(layer.to_linear()?), (pattern, inputs));
        let run = |device: &Device, forward: &dyn Fn(Tensor<2>) -> Tensor<2>| {
            let x = random([tokens, inputs], 2, device).require_grad();
            let gradients =
                (forward(x.clone()) * random([tokens, outputs], 3, device)).sum().backward();
            (values(x.grad(&gradients).unwrap()), gradients)
        };
        let (of_x, ours) = run(&device, &|x| layer.forward(x));
        let (expected_of_x, theirs) = run(&Device::flex().autodiff(), &|x| masked.forward(x));
        assert_close(&of_x, &expected_of_x, case);

        let mut got = Collected(&ours, Vec::new());
        layer.visit(&mut got);
        let of_weights = values(masked.weight.grad(&theirs).unwrap().transpose());
        let places = values(masked.weight.val().transpose()).into_iter().zip(of_weights);
        let mut of_values: Vec<_> =
            places.filter(|place| place.0 != 0.0).map(|place| place.1).collect();
        of_values.resize(got.1[0].len(), 0.0);
        assert_close(&got.1[0], &of_values, case);
        assert_close(&got.1[1], &values(masked.bias.unwrap().grad(&theirs).unwrap()), case);
    }
    Ok(())
}

fn fine_tuning_lowers_the_loss_and_keeps_the_mask(device: Device) -> Result {
    let zeros = |layer: &SparseLinear| -> Vec<_> {
        values(layer.to_linear().unwrap().weight.val())
            .iter()
            .map(|&weight| weight == 0.0)
            .collect()
    };
    let first = SparseLinear::prune(&dense(24, 8, 1, &device), &"2:4".parse()?)?;
    let (x, mut optimiser) = (random([16, 24], 2, &device), AdamWConfig::new().init());
    let loss = |layer: &SparseLinear| layer.forward(x.clone()).square().mean();
    let mut layer = first.clone().train();
    for _ in 0..20 {
        let gradients = GradientsParams::from_grads(loss(&layer).backward(), &layer);
        layer = optimiser.step(0.02, layer, gradients);
    }
    let tuned = layer.valid();
    assert!(values(loss(&tuned))[0] < 0.5 * values(loss(&first))[0]);
    assert_eq!(zeros(&tuned), zeros(&first));
    Ok(())
}

fn bad_input_is_named(device: Device) -> Result {
    let pattern = Pattern::unstructured(0.5)?;
    let layer = SparseLinearConfig::new(6, 4, pattern).init(&device)?;
    assert_error(layer.try_forward(random([2, 5], 1, &device)), &["[2, 5]", "6"]);
    assert_error(SparseLinearConfig::new(0, 4, pattern).init(&device), &["0 inputs"]);
    let mut poisoned = dense(2, 1, 1, &device);
    poisoned.weight = Param::from_data([[1.0], [f32::NAN]], &device);
    assert_error(SparseLinear::prune(&poisoned, &pattern), &["NaN", "finite"]);
    Ok(())
}

#[test]
fn a_sixteen_bit_layer_on_flex_takes_its_own_type_and_f32() -> Result {
    let (device, mut linear) = (Device::flex(), dense(40, 8, 1, &Device::flex()));
    linear.weight = linear.weight.map(|weight| weight.cast(DType::BF16));
    let (layer, x) = (SparseLinear::prune(&linear, &"0.5".parse()?)?, random([3, 40], 2, &device));
    assert_eq!(layer.forward(x.clone().cast(DType::BF16)).dtype(), DType::BF16);
    assert_close(
        &values(layer.forward(x.clone())),
        &values(on_flex(layer.to_linear()?).forward(x.clone())),
        "f32",
    );
    assert_error(layer.try_forward(x.cast(DType::F16)), &["f16", "bf16"]);
    Ok(())
}

#[test]
fn gradients_pass_through_a_packed_layer() -> Result {
    let layer = SparseLinear::prune(&dense(9, 7, 1, &Device::flex()), &"0.5".parse()?)?;
    let x = random([1, 9], 2, &Device::flex().autodiff()).require_grad();
    let of_x = x.grad(&layer.forward(x.clone()).sum().backward()).unwrap();
    assert_close(&values(of_x), &values(layer.to_linear()?.weight.val().sum_dim(1)), "of x");
    Ok(())
}
