//! candle-transformers' own models, each with only its imports changed. `tests/stock/run` copies the files out of
//! Cargo's registry, and runs this.
#![allow(dead_code, reason = "the test uses a part of each module")]

extern crate candle_core as candle;

#[path = "../suite/support.rs"]
#[allow(unused_macros, unused_imports, reason = "the test uses a part")]
mod support;
#[path = "../suite/tiny.rs"]
mod tiny;

mod in_place;
mod real_weights;

macro_rules! copies {
    ($($name:ident),+) => {$(
        #[allow(clippy::all, unexpected_cfgs, unused_imports, reason = "it is not our code")]
        mod $name {
            include!(concat!(env!("CARGO_TARGET_TMPDIR"), "/stock/", stringify!($name), ".rs"));
        }
    )+};
}
copies!(bert, distilbert, llama, mixtral, qwen3, t5, vit, whisper, xlm_roberta);

use candle::{DType, Device, Result, Tensor};
use candle_nn::VarBuilder;
use candle_sparse::calibrate::Method;
use candle_sparse::io::{Checkpoint, CheckpointWriter};
use candle_sparse::models::Pruner;
// What the copies expect to find in their crate.
use candle_transformers::{models, models::whisper::Config, models::with_tracing, utils};
use serde_json::Value;

const CPU: &Device = &Device::Cpu;

fn check(family: &str, run: impl Fn(Value, VarBuilder, &Tensor) -> Result<Tensor>) -> Result<()> {
    let (tiny, folder, pattern) = (tiny::Tiny::new(family)?, tempfile::tempdir()?, "2:4".parse()?);
    let (dense, pruned) = (folder.path().join("dense"), folder.path().join("pruned"));
    tiny.save(&dense, DType::F32)?;
    let source = Checkpoint::open(dense)?;
    let mut writer = CheckpointWriter::new(&source, &pruned, false)?;
    Pruner::new(&source, &pattern, Method::Magnitude)?
        .run(None, CPU, |name, weight, _| writer.put(name, &weight, &pattern).map(drop))?;
    writer.finish()?;
    // Candle's own builder, which knows nothing of compressed layers.
    let bytes = std::fs::read(pruned.join("model.safetensors"))?;
    let vb = VarBuilder::from_buffered_safetensors(bytes, DType::F32, CPU)?;
    let tokens = tiny::tokens(2, 9, CPU)?;
    let expected = tiny.masked(&pattern)?.oracle(&tokens)?;
    support::assert_within(&run(tiny.config, vb, &tokens)?, &expected, 1e-4, family);
    Ok(())
}

#[test]
fn llama_runs_a_pruned_checkpoint() -> Result<()> {
    check("llama", |config, vb, tokens| {
        let config =
            serde_json::from_value::<llama::LlamaConfig>(config).unwrap().into_config(false);
        let mut cache = llama::Cache::new(false, DType::F32, &config, CPU)?;
        llama::Llama::load(vb, &config)?.forward(tokens, 0, &mut cache)
    })
}

#[test]
fn bert_runs_a_pruned_checkpoint() -> Result<()> {
    check("bert", |config, vb, tokens| {
        let model = bert::BertModel::load(vb, &serde_json::from_value(config).unwrap())?;
        model.forward(tokens, &tokens.zeros_like()?, None)
    })
}
