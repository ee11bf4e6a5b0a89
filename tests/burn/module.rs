//! The layer among Burn's tools: records, devices, printing and mappers.

use crate::support::*;
use burn::module::{ModuleMapper, Param};
use burn::nn::{Embedding, EmbeddingConfig, Linear};
use burn::prelude::*;
use candle_sparse::burn::{SparseLinear, SparseLinearConfig, prune_module};

on_every_backend!(
    a_record_is_small_and_loads_into_another_mask,
    it_moves_between_devices,
    a_checkpoint_of_version_1_loads,
    the_mapper_prunes_linear_layers_by_name,
);

fn a_record_is_small_and_loads_into_another_mask(device: Device) -> Result {
    let folder = tempfile::tempdir()?;
    let (sparse_path, dense_path) =
        (folder.path().join("sparse.bpk"), folder.path().join("dense.bpk"));
    for pattern in ["0.5", "2:4", "block:16x16:0.75", "within:3x5:0.6"] {
        let (linear, x) = (dense(150, 70, 1, &device), random([2, 150], 2, &device));
        let saved = SparseLinear::prune(&linear, &pattern.parse()?)?;
        saved.clone().save_file(&sparse_path)?;
        linear.save_file(&dense_path)?;
        assert!(10 * sparse_path.metadata()?.len() < 6 * dense_path.metadata()?.len(), "{pattern}");
        let loaded = SparseLinearConfig::new(150, 70, pattern.parse()?)
            .init(&device)?
            .try_load_file(&sparse_path)?;
        assert_eq!(values(loaded.forward(x.clone())), values(saved.forward(x)), "{pattern}");
    }
    Ok(())
}

fn it_moves_between_devices(device: Device) -> Result {
    let (flex, x) = (Device::flex(), |device| random([3, 33], 2, device));
    let layer = SparseLinear::prune(&dense(33, 20, 1, &flex), &"0.7".parse()?)?;
    let moved = layer.clone().to_device(&device);
    assert_eq!(moved.devices(), std::slice::from_ref(&device));
    assert_close(&values(moved.forward(x(&device))), &values(layer.forward(x(&flex))), "there");
    assert_eq!(weights(&moved.fork(&flex)), weights(&layer));
    Ok(())
}

fn a_checkpoint_of_version_1_loads(device: Device) -> Result {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("model.safetensors");
    std::fs::write(&path, include_bytes!("../fixtures/checkpoint-v1/model.safetensors"))?;
    let layer = SparseLinear::from_checkpoint(folder.path(), "fc", &device)?;
    assert_eq!(values(layer.forward(Tensor::<1>::ones([10], &device))), [28.25, 10.0]);
    assert_error(SparseLinear::from_checkpoint(&path, "head", &device), &["head", "no tensor"]);
    Ok(())
}

#[derive(Module, Debug)]
struct Model {
    table: Embedding,
    blocks: Vec<Linear>,
}

fn the_mapper_prunes_linear_layers_by_name(device: Device) -> Result {
    let (device, pattern, mut asked) = (device.autodiff(), "2:4".parse()?, Vec::new());
    let blocks = vec![dense(8, 6, 1, &device), dense(8, 6, 3, &device)];
    let model = Model { table: EmbeddingConfig::new(5, 8).init(&device), blocks };
    let pruned = prune_module(model.clone(), |name| {
        asked.push(name.to_string());
        (name == "blocks.1").then_some(pattern)
    })?;
    assert_eq!(asked, ["blocks.0", "blocks.1"]);
    assert_eq!(values(pruned.blocks[0].weight.val()), values(model.blocks[0].weight.val()));
    let weight = pruned.blocks[1].weight.val();
    assert!(weight.is_require_grad());
    let kept = values(weight.transpose());
    assert!(
        kept.chunks(4).all(|inputs| inputs.iter().filter(|&&weight| weight != 0.0).count() == 2)
    );
    assert_eq!(
        values(pruned.blocks[1].weight.val()),
        weights(&SparseLinear::prune(&model.blocks[1], &pattern)?)
    );
    Ok(())
}

#[test]
fn a_record_of_version_1_loads() -> Result {
    let layer = SparseLinearConfig::new(10, 2, "2:4".parse()?).init(&Device::flex())?;
    let layer = layer.try_load_file(format!("{FIXTURES}/burn-record-v1.bpk"))?;
    assert_eq!(values(layer.forward(Tensor::<1>::ones([10], &Device::flex()))), [28.25, 10.0]);
    Ok(())
}

#[test]
fn it_prints_as_burns_layers_do_and_its_config_is_json() -> Result {
    let config = SparseLinearConfig::new(8, 4, "2:4".parse()?).with_bias(false);
    let printed = SparseLinearConfig::load_binary(config.to_string().as_bytes())?
        .init(&Device::flex())?
        .to_string();
    assert_eq!(printed, "SparseLinear {d_input: 8, d_output: 4, bias: false, nnz: 16, params: 16}");
    Ok(())
}

#[test]
fn a_damaged_mask_is_an_error_and_a_frozen_layer_stays_frozen() -> Result {
    struct Damage;
    impl ModuleMapper for Damage {
        fn map_int<const D: usize>(
            &mut self,
            mask: Param<Tensor<D, Int>>,
        ) -> Param<Tensor<D, Int>> {
            mask.map(|mask| mask.full_like(255))
        }
    }
    let (layer, x) = (
        SparseLinearConfig::new(8, 4, "2:4".parse()?).init(&Device::flex())?,
        random([8], 1, &Device::flex()),
    );
    assert_error(layer.clone().map(&mut Damage).try_forward(x.clone()), &["32 bits", "16"]);
    assert!(layer.clone().train().forward(x.clone()).is_tracked());
    assert!(!layer.no_grad().train().forward(x).is_tracked());
    Ok(())
}
