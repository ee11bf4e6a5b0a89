//! A whole model with one changed import.

use crate::support::*;
use burn::nn;
use burn::optim::{AdamWConfig, GradientsParams};
use burn::prelude::*;
use candle_sparse::burn::{Calibration, Linear, LinearConfig, Method};
use candle_sparse::burn::{calibrate_module, compress_module, expand_module, prune_module};
use candle_sparse::{Pattern, Precision};

on_every_backend!(
    records_pass_between_stock_and_swapped_models,
    calibration_loses_less_than_magnitude_and_the_model_trains_on
);

#[derive(Module, Debug)]
struct Stock {
    blocks: Vec<nn::Linear>,
    idle: nn::Linear,
}

#[derive(Module, Debug)]
struct Swapped {
    blocks: Vec<Linear>,
    idle: Linear,
}

impl Swapped {
    fn new(device: &Device) -> Self {
        let layer = |seed| Linear::from(scaled(dense(WIDTH, WIDTH, seed, device)));
        Self {
            blocks: vec![layer(1), layer(3), layer(5)],
            idle: LinearConfig::new(4, 4).init(device),
        }
    }

    fn forward(&self, x: Tensor<3>) -> Tensor<3> {
        self.blocks.iter().fold(x, |x, layer| layer.forward(x).tanh())
    }
}

fn recipe(precision: Precision) -> Option<(Pattern, Precision)> {
    Some(("2:4".parse().unwrap(), precision))
}

fn records_pass_between_stock_and_swapped_models(device: Device) -> Result {
    let config = nn::LinearConfig::new(WIDTH, WIDTH);
    let ours = LinearConfig::load_binary(config.to_string().as_bytes())?;
    assert_eq!(LinearConfig::new(WIDTH, WIDTH).to_string(), config.to_string());
    assert_eq!(ours.init(&device).to_string(), config.init(&device).to_string());

    let blocks = Vec::from_iter((0..3).map(|seed| dense(WIDTH, WIDTH, 10 + 2 * seed, &device)));
    let (stock, x) = (Stock { blocks, idle: dense(4, 4, 9, &device) }, samples(1, &device));
    let of_stock = |model: &Stock| {
        values(model.blocks.iter().fold(x.clone(), |x, layer| layer.forward(x).tanh()))
    };
    let model = Swapped::new(&device).try_load_record(stock.clone().into_record())?;
    assert_eq!(
        (values(model.forward(x.clone())), model.num_params()),
        (of_stock(&stock), stock.num_params())
    );

    let recipes = |name: &str| match name {
        "blocks.0" => recipe(Precision::Exact),
        "blocks.2" => recipe(Precision::Int8),
        _ => None,
    };
    let packed = compress_module(&model, recipes)?;
    let precisions = packed.blocks.iter().map(|layer| layer.as_sparse().map(|own| own.precision()));
    assert_eq!(Vec::from_iter(precisions), [Some(Precision::Exact), None, Some(Precision::Int8)]);
    let loaded = compress_module(&Swapped::new(&device), recipes)?
        .try_load_record(packed.clone().into_record())?;
    assert_eq!(values(loaded.forward(x.clone())), values(packed.forward(x.clone())));
    let stock = stock.try_load_record(expand_module(&packed)?.into_record())?;
    assert_within(&of_stock(&stock), &values(packed.forward(x.clone())), 3e-2, "expanded");

    let pruned = prune_module(model, |name| recipes(name).map(|own| own.0))?;
    assert_eq!(
        weights(pruned.blocks[0].as_sparse().unwrap()),
        weights(packed.blocks[0].as_sparse().unwrap())
    );
    Ok(())
}

fn calibration_loses_less_than_magnitude_and_the_model_trains_on(device: Device) -> Result {
    let (model, fitted, unseen) =
        (Swapped::new(&device).train(), samples(1, &device), samples(2, &device));
    let wanted = model.valid().forward(unseen.clone());
    let loss = |model: &Swapped| (model.forward(unseen.clone()) - wanted.clone()).square().mean();
    let [by_magnitude, (mut refitted, report)] = [Method::Magnitude, Method::Refit].map(|method| {
        calibrate_module(
            &model,
            |_| recipe(Precision::Exact),
            method,
            |model| model.forward(fitted.clone()),
        )
        .unwrap()
    });
    assert_eq!(
        Vec::from_iter(report.errors().map(|own| own.0)),
        ["blocks.0", "blocks.1", "blocks.2"]
    );
    assert_eq!(Vec::from_iter(report.uncalled()), ["idle"]);
    assert!(refitted.idle.as_dense().is_some() && by_magnitude.0.idle.as_sparse().is_some());
    assert!(
        report.output_change().unwrap() < 0.7 * by_magnitude.1.output_change().unwrap(),
        "{report}"
    );
    let first = values(loss(&refitted))[0];
    assert!(first < 0.5 * values(loss(&by_magnitude.0))[0]);
    let mut optimiser = AdamWConfig::new().init();
    for _ in 0..10 {
        let gradients = GradientsParams::from_grads(loss(&refitted).backward(), &refitted);
        refitted = optimiser.step(1e-3, refitted, gradients);
    }
    assert!(values(loss(&refitted.valid()))[0] < first);
    Ok(())
}

#[test]
fn mistakes_name_their_cure() -> Result {
    let (device, all) = (Device::flex(), |_: &str| recipe(Precision::Exact));
    let (model, x, linear) =
        (Swapped::new(&device), samples(1, &device), dense(WIDTH, 4, 1, &device));
    assert_error(compress_module(&vec![linear.clone()], all), &["candle_sparse::burn", "import"]);
    assert_error(compress_module(&model, |_| None), &["none of the 4", "blocks.2"]);
    assert_error(calibrate_module(&model, all, Method::Wanda, |_| x.clone()), &["called none"]);
    let spoiled = |model: &Swapped| model.forward(x.clone() * f32::NAN);
    assert_error(calibrate_module(&model, all, Method::Refit, spoiled), &["blocks.0", "NaN"]);

    let mut calibration = Calibration::new(&linear)?;
    assert_error(calibration.add(random([2, 5], 1, &device)), &["[2, 5]", "32"]);
    assert_error(calibration.add(x.clone() * f32::NAN), &["NaN"]);
    assert_error(calibration.add_with_targets(x.clone(), x), &["targets", "4]"]);
    assert_error(calibration.prune(&"2:4".parse()?, Method::Refit), &["0 sample tokens"]);
    Ok(())
}

#[test]
fn a_layer_keeps_its_layout_its_checkpointing_and_whether_it_trains() -> Result {
    let (device, exact) = (Device::flex(), |_: &str| recipe(Precision::Exact));
    let by_columns = LinearConfig::new(8, 8).with_layout(nn::LinearLayout::Col);
    let packed = compress_module(&vec![by_columns.init(&device)], exact)?;
    let loaded =
        vec![by_columns.init(&device)].try_load_record(expand_module(&packed)?.into_record())?;
    assert_eq!(
        values(loaded[0].to_linear()?.weight.val()),
        weights(packed[0].as_sparse().unwrap())
    );

    let frozen = compress_module(&Swapped::new(&device).no_grad(), exact)?;
    let pruned = prune_module(frozen.clone().train(), |_| "0.9".parse().ok())?;
    for model in [expand_module(&frozen)?.train(), frozen.train(), pruned] {
        assert!(!model.forward(samples(1, &device)).is_tracked());
    }

    let device = device.autodiff().gradient_checkpointing();
    let recipes =
        |name: &str| recipe(if name == "blocks.0" { Precision::Exact } else { Precision::Int8 });
    let model = compress_module(&Swapped::new(&device), recipes)?;
    for (model, count) in [(expand_module(&model)?, 6), (model, 4)] {
        let gradients = model.forward(samples(1, &device)).sum().backward();
        assert_eq!(GradientsParams::from_grads(gradients, &model).len(), count);
    }
    Ok(())
}
