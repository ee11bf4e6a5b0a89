//! A small network of convolutions: fitted, trained, saved and loaded.

use crate::support::*;
use candle_core::{DType, Device, Module, Result, Tensor, Var};
use candle_nn::{Optimizer, VarBuilder, VarMap};
use candle_sparse::calibrate::Method;
use candle_sparse::io::{Checkpoint, CheckpointWriter};
use candle_sparse::models::Pruner;
use candle_sparse::nn::{self, Conv1d, Conv2d, Conv2dConfig};
use candle_sparse::recover::{Batch, Recovery};
use candle_sparse::{Pattern, Precision, pruned, tracked};

use std::collections::HashMap;

on_every_device!(a_network_is_fitted_trained_recovered_and_saved);

const CPU: &Device = &Device::Cpu;

/// Two convolutions of one input that slide differently, a depthwise one, one with groups, and a 1-D one made by `new`.
struct Network {
    convolutions: [Conv2d; 4],
    norm: nn::BatchNorm,
    last: Conv1d,
}

impl Network {
    fn load(vb: VarBuilder) -> Result<Self> {
        let config = |stride, padding, groups| Conv2dConfig {
            stride,
            padding,
            groups,
            ..Default::default()
        };
        Ok(Self {
            convolutions: [
                nn::conv2d_no_bias(8, 16, 3, config(2, 1, 1), vb.pp("main"))?,
                nn::conv2d(8, 16, 1, config(2, 0, 1), vb.pp("side"))?,
                nn::conv2d(16, 16, 3, config(1, 1, 16), vb.pp("depthwise"))?,
                nn::conv2d(16, 16, 3, config(1, 1, 2), vb.pp("grouped"))?,
            ],
            norm: nn::batch_norm(16, 1e-5, vb.pp("norm"))?,
            last: Conv1d::new(
                vb.get((12, 16, 2), "last.weight")?,
                Some(vb.get(12, "last.bias")?),
                Default::default(),
            ),
        })
    }

    fn weights() -> Result<HashMap<String, Tensor>> {
        let wanted = VarMap::new();
        Self::load(VarBuilder::from_varmap(&wanted, DType::F32, CPU))?;
        let draw = |(name, variable): (&String, &Var)| {
            let values = random(
                &mut seeded(name.bytes().map(u64::from).sum()),
                variable.dims(),
                1.0,
                DType::F32,
                CPU,
            )?;
            Ok((
                name.clone(),
                values.affine(
                    0.3,
                    f64::from(u8::from(name.ends_with("var") || name == "norm.weight")),
                )?,
            ))
        };
        wanted.data().lock().unwrap().iter().map(draw).collect()
    }

    /// On smooth images, whose neighbouring pixels a fit can stand in for each other.
    fn run(&self, seed: u64, device: &Device) -> Result<Tensor> {
        let x = random(&mut seeded(seed), &[24, 8, 3, 3], 1.0, DType::F32, CPU)?
            .upsample_nearest2d(12, 12)?
            .to_device(device)?;
        let [main, side, depthwise, grouped] = &self.convolutions;
        let y = (x.apply(main)?.apply_t(&self.norm, false)? + x.apply(side)?)?.relu()?;
        y.apply(depthwise)?.apply(grouped)?.flatten_from(2)?.apply(&self.last)?.t()
    }
}

fn a_network_is_fitted_trained_recovered_and_saved(device: &Device) -> Result<()> {
    let builder =
        || Network::weights().map(|weights| VarBuilder::from_tensors(weights, DType::F32, device));
    let (teacher, pattern) = (Network::load(builder()?)?, Pattern::n_of_m(2, 4)?);
    let error = |model: &Network| {
        (model.run(99, device)? - teacher.run(99, device)?)?.sqr()?.mean_all()?.to_scalar::<f32>()
    };
    let fitted = |method, precision| {
        let (vb, layers) = tracked(builder()?);
        let model = Network::load(vb)?;
        layers
            .compress(|_| Some((pattern, precision)), method, || model.run(0, device))
            .map(|_| (model, layers))
    };
    let (model, layers) = fitted(Method::Magnitude, Precision::Exact)?;
    assert_eq!(layers.names(), ["main", "side", "grouped", "last"]);
    assert_eq!(layers.untracked(), [("depthwise.weight".into(), 16 * 9 * 4)]);
    let by_magnitude = error(&model)?;
    let mut optimizer = candle_nn::AdamW::new_lr(layers.train()?, 5e-3)?;
    for step in 0..12 {
        optimizer.backward_step(
            &(model.run(step, device)? - teacher.run(step, device)?)?.sqr()?.mean_all()?,
        )?;
    }
    let trained = model.convolutions[0].weight().copy()?;
    layers.freeze()?;
    assert_same(model.convolutions[0].weight(), &trained, "frozen");
    assert!(error(&model)? < 0.8 * by_magnitude);

    let (model, layers) = fitted(Method::Magnitude, Precision::Int8)?;
    let outputs = |batch| {
        let seed = if let Batch::Training(step) = batch { step as u64 } else { 98 };
        Ok((model.run(seed, device)?, teacher.run(seed, device)?))
    };
    let (outcome, left) =
        (layers.recover(&Recovery::for_steps(40), outputs)?, error(&model)? / by_magnitude);
    assert!(left < 0.9, "{left} of the error is left {outcome}");

    for precision in [Precision::Exact, Precision::Int8] {
        let ((model, layers), folder) = (fitted(Method::Refit, precision)?, tempfile::tempdir()?);
        let left = error(&model)? / by_magnitude;
        assert!(left < 0.5, "{left} of the error is left in {precision}");
        layers.save(folder.path())?;
        let again =
            Network::load(Checkpoint::open(folder.path())?.var_builder(DType::F32, device))?;
        assert_same(&again.run(1, device)?, &model.run(1, device)?, precision);
        let bytes = std::fs::read(folder.path().join("model.safetensors"))?;
        let vb = VarBuilder::from_buffered_safetensors(bytes, DType::F32, device)?;
        assert_same(
            nn::conv2d_no_bias(8, 16, 3, Default::default(), vb.pp("main"))?.weight(),
            model.convolutions[0].weight(),
            precision,
        );
    }
    Ok(())
}

#[test]
fn a_checkpoint_is_pruned_and_written_dense_again() -> Result<()> {
    let (folder, weights, pattern) =
        (tempfile::tempdir()?, Network::weights()?, Pattern::n_of_m(2, 4)?);
    let [source, packed, dense] =
        ["source.safetensors", "packed", "dense"].map(|name| folder.path().join(name));
    candle_core::safetensors::save(&weights, &source)?;
    let source = Checkpoint::open(source)?;
    let mut writer = CheckpointWriter::new(&source, &packed, false)?;
    Pruner::new(&source, &pattern, Method::Magnitude)?
        .run(None, CPU, |name, weight, _| writer.put(name, &weight, &pattern).map(drop))?;
    writer.finish()?;
    let packed = Checkpoint::open(packed)?;
    let layers = Vec::from_iter(packed.layers()?.iter().map(|layer| {
        (layer.dims(), layer.kernel_shape().unwrap().to_vec(), layer.is_compressed())
    }));
    assert_eq!(
        layers[..2],
        [((16, 72), vec![16, 8, 3, 3], true), ((12, 32), vec![12, 16, 2], true)]
    );
    CheckpointWriter::new(&packed, &dense, false)?.finish_dense()?;
    let expected =
        Network::load(pruned(VarBuilder::from_tensors(weights, DType::F32, CPU), |_| {
            Some(pattern)
        }))?;
    let plain = candle_core::safetensors::load(dense.join("model.safetensors"), CPU)?;
    assert_same(&plain["main.weight"], expected.convolutions[0].weight(), "dense");
    for checkpoint in [packed, Checkpoint::open(dense)?] {
        assert_eq!(checkpoint.sparse_weight("main", CPU)?.detect_pattern()?, pattern);
        assert_same(
            &Network::load(checkpoint.var_builder(DType::F32, CPU))?.run(1, CPU)?,
            &expected.run(1, CPU)?,
            &checkpoint,
        );
    }
    Ok(())
}

#[test]
fn a_stored_convolution_still_opens() -> Result<()> {
    let vb = Checkpoint::open("tests/fixtures/checkpoint-v3/convolution.safetensors")?
        .var_builder(DType::F32, CPU);
    let expected =
        Tensor::from_iter((0..48).map(|at| if at / 4 % 4 < 2 { 0.0 } else { at as f32 }), CPU)?
            .reshape((3, 4, 2, 2))?;
    assert_same(
        nn::conv2d_no_bias(4, 3, 2, Default::default(), vb.pp("exact"))?.weight(),
        &expected,
        "exact",
    );
    assert_within(
        nn::conv2d_no_bias(4, 3, 2, Default::default(), vb.pp("rounded"))?.weight(),
        &expected,
        1e-2,
        "rounded",
    );
    Ok(())
}

#[test]
fn variables_of_a_map_train_under_a_mask_or_without() -> Result<()> {
    for pattern in [None, Some(Pattern::n_of_m(2, 4)?)] {
        let mut map = VarMap::new();
        let (vb, _layers) =
            tracked(pruned(VarBuilder::from_varmap(&map, DType::F32, CPU), move |_| pattern));
        drop(Network::load(VarBuilder::from_varmap(&map, DType::F32, CPU))?);
        map.set(Network::weights()?.into_iter())?;
        let (model, mut optimizer) =
            (Network::load(vb)?, candle_nn::AdamW::new_lr(map.all_vars(), 1e-2)?);
        let (loss, first) =
            (|| model.run(0, CPU)?.sqr()?.mean_all(), model.convolutions[0].weight().copy()?);
        let before = loss()?.to_scalar::<f32>()?;
        (0..8).try_for_each(|_| optimizer.backward_step(&loss()?))?;
        assert!(loss()?.to_scalar::<f32>()? < 0.5 * before);
        let moved = model.convolutions[0]
            .weight()
            .ne(&first)?
            .to_dtype(DType::F32)?
            .mean_all()?
            .to_scalar::<f32>()?;
        assert!((moved - if pattern.is_some() { 0.5 } else { 1.0 }).abs() < 0.02, "{moved}");
    }
    Ok(())
}

#[test]
fn an_absorbed_norm_leaves_the_layer_compressed() -> Result<()> {
    let builder = VarBuilder::from_tensors(Network::weights()?, DType::F32, CPU);
    let x = random(&mut seeded(0), &[2, 8, 5, 5], 1.0, DType::F32, CPU)?;
    for vb in [builder.clone(), pruned(builder, |_| "2:4".parse().ok())] {
        let Network { convolutions: [main, ..], norm, .. } = Network::load(vb)?;
        let (both, expected) = (main.absorb_bn(&norm)?, x.apply(&main)?.apply_t(&norm, false)?);
        assert_close(&both.forward(&x)?, &expected, "absorbed");
        assert_close(
            &candle_nn::Conv2d::new(both.weight().clone(), both.bias().cloned(), *both.config())
                .forward(&x)?,
            &expected,
            "its weights",
        );
        assert!(both.size_in_bytes() <= main.size_in_bytes() + 64);
    }
    Ok(())
}
