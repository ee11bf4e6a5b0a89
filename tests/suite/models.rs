//! Our models against candle-transformers' own, fed the same masked weights.

use crate::support::*;
use crate::tiny::*;
use candle_core::{DType, Device, IndexOp, Result, Tensor};
use candle_sparse::io::Checkpoint;
use candle_sparse::models::{Bert, Cache, Config, Llama, Sampler};
use candle_sparse::{Pattern, Precision, pruned, quantized};

on_every_device!(
    decoders_give_the_oracles_logits_at_every_position,
    a_cache_changes_nothing,
    a_sliding_window_forgets,
    bert_gives_the_oracles_states_and_ignores_padding,
    generating_follows_the_logits,
    long_prompts_cross_tiles_and_pieces,
    quantized_models_hold_a_tied_embedding_once,
);

fn sparse_decoder(tiny: &Tiny, pattern: Pattern, device: &Device) -> Result<Llama> {
    Llama::load(
        pruned(tiny.builder(device), |name| is_in_block(name).then_some(pattern)),
        &tiny.config()?,
    )
}

fn decoders_give_the_oracles_logits_at_every_position(device: &Device) -> Result<()> {
    for (family, pattern) in DECODERS.into_iter().zip(["0.5", "2:4", "block:4x1:0.5", "0.9"]) {
        let (tiny, tokens) = (Tiny::new(family)?, tokens(1, 19, device)?);
        let logits = sparse_decoder(&tiny, pattern.parse()?, device)?
            .forward(&tokens, &mut Cache::default())?;
        let masked = tiny.masked(&pattern.parse()?)?;
        for last in [0, 5, 18] {
            let expected = masked.oracle(&tokens.narrow(1, 0, last + 1)?)?;
            assert_within(&logits.i((.., last))?, &expected, 1e-4, (family, last));
        }
    }
    Ok(())
}

fn a_cache_changes_nothing(device: &Device) -> Result<()> {
    check_steps(device, DType::F32, |model| model)
}

#[cfg(feature = "cuda")]
#[test]
#[ignore = "needs a GPU"]
fn replayed_steps_change_nothing() -> Result<()> {
    let _turn = GPU.write();
    // SAFETY: every test that records has the GPU to itself.
    unsafe { candle_sparse::models::allow_cuda_graphs() };
    let device = Device::new_cuda(0)?;
    DTYPES.into_iter().try_for_each(|dtype| check_steps(&device, dtype, Llama::with_cuda_graphs))
}

fn bound(dtype: DType) -> f64 {
    if dtype == DType::F32 { 1e-4 } else { 5.0 * tolerance(dtype) }
}

/// The steps cross the sizes at which the cache grows, and are held against the oracle where it is alike.
fn check_steps(device: &Device, dtype: DType, prepare: fn(Llama) -> Llama) -> Result<()> {
    for family in DECODERS {
        let (mut tiny, pattern) = (Tiny::new(family)?, "2:4".parse()?);
        (tiny.config["sliding_window"], tiny.config["max_position_embeddings"]) =
            (if family == "mistral" { 20 } else { 600 }.into(), 600.into());
        let tiny = tiny.masked(&pattern)?;
        let vb = pruned(tiny.builder(device).set_dtype(dtype), |name| {
            is_in_block(name).then_some(pattern)
        });
        let (model, tokens) = (prepare(Llama::load(vb, &tiny.config()?)?), tokens(2, 515, device)?);
        let (whole, mut cache) = (model.forward(&tokens, &mut Cache::default())?, Cache::default());
        for count in [3, 1, 1, 58, 1, 1, 6, 1, 439, 1, 1, 1, 1] {
            let start = cache.positions();
            let piece = model.forward(&tokens.narrow(1, start, count)?, &mut cache)?;
            assert_within(&piece, &whole.narrow(1, start, count)?, bound(dtype), (family, start));
            if start == 514 && family != "mistral" {
                assert_within(
                    &piece.i((..1, 0))?,
                    &tiny.oracle(&tokens.narrow(0, 0, 1)?)?,
                    bound(dtype),
                    family,
                );
            }
        }
    }
    Ok(())
}

fn long_prompts_cross_tiles_and_pieces(device: &Device) -> Result<()> {
    let mut tiny = Tiny::new("llama")?;
    tiny.config["max_position_embeddings"] = 5000.into();
    let (dtype, last) = if device.is_cpu() { (DType::F32, 1025) } else { (DType::F16, 4097) };
    let model = Llama::load(tiny.builder(device).set_dtype(dtype), &tiny.config()?)?;
    for count in [4, 16, 17, 48, 49, 64, 65, 129, 512, 513, last] {
        let tokens = tokens(1, count, device)?;
        assert_within(
            &model.next_logits(&tokens, &mut Cache::default())?,
            &tiny.oracle(&tokens)?,
            bound(dtype),
            count,
        );
    }
    Ok(())
}

fn quantized_models_hold_a_tied_embedding_once(device: &Device) -> Result<()> {
    for family in DECODERS {
        let (tiny, tokens) = (Tiny::new(family)?, tokens(1, 40, device)?);
        let load = |rounds_head: bool| {
            let vb = quantized(tiny.builder(device), |name| {
                (rounds_head || name != "lm_head").then_some(Precision::Int8)
            });
            Llama::load(vb, &tiny.config()?)
        };
        let (model, mut cache) = (load(true)?, Cache::default());
        assert!(model.size_in_bytes() < load(false)?.size_in_bytes(), "{family}");
        model.forward(&tokens.narrow(1, 0, 39)?, &mut cache)?;
        assert_within(
            &model.next_logits(&tokens.narrow(1, 39, 1)?, &mut cache)?,
            &tiny.oracle(&tokens)?,
            5e-2,
            family,
        );
    }
    Ok(())
}

#[test]
fn sampling_keeps_to_its_limits() -> Result<()> {
    let logits = Tensor::new(&[0.1f32, 0.5, 0.15, 0.25], &Device::Cpu)?.log()?;
    let drawn = |mut sampler: Sampler| {
        (0..200).map(|_| sampler.sample(&logits)).collect::<Result<std::collections::BTreeSet<_>>>()
    };
    let warm = || Sampler::new(1.0, 0.0, 0);
    assert_eq!(drawn(warm()?.with_top_p(0.7)?)?, [1, 3].into());
    assert_eq!(drawn(warm()?.with_top_p(0.8)?)?, [1, 2, 3].into());
    assert_eq!(drawn(warm()?.with_top_k(2).with_top_p(0.6)?)?, [1].into());
    let mut greedy = Sampler::new(0.0, 0.0, 0)?.with_repetition_penalty(2.5)?;
    assert_eq!(
        [greedy.sample(&logits)?, greedy.sample(&logits)?, greedy.sample(&logits)?],
        [1, 3, 1]
    );
    assert_error(warm()?.with_top_p(0.0), &["top-p"]);
    Ok(())
}

#[test]
fn a_refused_step_leaves_the_cache_whole() -> Result<()> {
    let (tiny, cpu) = (Tiny::new("llama")?, &Device::Cpu);
    let (model, text) = (Llama::load(tiny.builder(cpu), &tiny.config()?)?, tokens(1, 65, cpu)?);
    let mut cache = Cache::default();
    model.forward(&text.narrow(1, 0, 64)?, &mut cache)?;
    assert!(model.forward(&tokens(2, 1, cpu)?, &mut cache).is_err());
    let expected = model.next_logits(&text, &mut Cache::default())?;
    assert_within(
        &model.next_logits(&text.narrow(1, 64, 1)?, &mut cache)?,
        &expected,
        1e-4,
        "retried",
    );
    Ok(())
}

fn a_sliding_window_forgets(device: &Device) -> Result<()> {
    let (mut tiny, tokens) = (Tiny::new("mistral")?, tokens(1, 12, device)?);
    // The oracle's window leaves out the token itself, where that of transformers counts it.
    tiny.config["sliding_window"] = 3.into();
    let expected = tiny.oracle(&tokens)?;
    tiny.config["sliding_window"] = 4.into();
    let (model, mut cache) =
        (Llama::load(tiny.builder(device), &tiny.config()?)?, Cache::default());
    assert_within(&model.next_logits(&tokens, &mut Cache::default())?, &expected, 1e-4, "at once");
    model.forward(&tokens.narrow(1, 0, 11)?, &mut cache)?;
    assert_within(
        &model.next_logits(&tokens.narrow(1, 11, 1)?, &mut cache)?,
        &expected,
        1e-4,
        "cached",
    );
    Ok(())
}

fn bert_gives_the_oracles_states_and_ignores_padding(device: &Device) -> Result<()> {
    let (tiny, pattern, tokens) = (Tiny::new("bert")?, "0.5".parse()?, tokens(2, 11, device)?);
    let model = Bert::load(pruned(tiny.builder(device), |_| Some(pattern)), &tiny.config()?)?;
    let (masked, types) = (tiny.masked(&pattern)?, tokens.zeros_like()?);
    assert_within(&model.forward(&tokens, &types, None)?, &masked.oracle(&tokens)?, 1e-4, "whole");
    let attended = Tensor::arange(0u32, 11, device)?.lt(7u32)?.unsqueeze(0)?.repeat((2, 1))?;
    let padded = model.forward(&tokens, &types, Some(&attended))?.narrow(1, 0, 7)?;
    assert_within(&padded, &masked.oracle(&tokens.narrow(1, 0, 7)?.contiguous()?)?, 1e-4, "padded");
    Ok(())
}

fn generating_follows_the_logits(device: &Device) -> Result<()> {
    let model = sparse_decoder(&Tiny::new("mistral")?, "0.5".parse()?, device)?;
    let written: Vec<u32> =
        model.generate(&[4, 9], Sampler::new(0.0, 0.0, 0)?).collect::<Result<_>>()?;
    assert_eq!(written.len(), 127, "it stops when the context is full");
    let text = Tensor::new([&[4, 9], &written[..126]].concat(), device)?.unsqueeze(0)?;
    let best = model.forward(&text, &mut Cache::default())?.i((0, 1..))?.argmax(1)?;
    assert_eq!(best.to_vec1::<u32>()?, written);
    Ok(())
}

#[test]
fn the_loss_is_the_cross_entropy_of_the_next_token() -> Result<()> {
    let (tiny, tokens) = (Tiny::new("llama")?, tokens(1, 20, &Device::Cpu)?);
    let model = Llama::load(tiny.builder(&Device::Cpu), &tiny.config()?)?;
    let logits = model.forward(&tokens, &mut Cache::default())?.i((0, ..19))?;
    let expected =
        candle_nn::loss::cross_entropy(&logits, &tokens.i((0, 1..))?)?.to_scalar::<f32>()?;
    assert!((model.loss(&tokens.get(0)?.to_vec1()?)? - f64::from(expected)).abs() < 1e-4);
    Ok(())
}

#[test]
fn bad_configs_and_tokens_are_refused() -> Result<()> {
    let tiny = Tiny::new("llama")?;
    let changed = |key: &str, value: serde_json::Value| {
        let mut config = tiny.config.clone();
        config[key] = value;
        Config::from_json(&config.to_string())
    };
    assert_error(changed("model_type", "gpt2".into()), &["gpt2", "llama, mistral"]);
    assert_error(
        changed("quantization_config", serde_json::json!({"quant_method": "gptq"})),
        &["gptq", "bf16"],
    );
    assert_error(changed("num_attention_heads", 0.into()), &["num_attention_heads is 0"]);
    assert_error(Bert::load(tiny.builder(&Device::Cpu), &tiny.config()?), &["llama", "BERT"]);
    let model = Llama::load(tiny.builder(&Device::Cpu), &tiny.config()?)?;
    assert_error(model.loss(&[1, 50]), &["token 50", "below 50"]);
    assert_error(model.loss(&[1; 129]), &["129", "128"]);
    Ok(())
}

/// `CANDLE_SPARSE_MINILM` is a folder with sentence-transformers/all-MiniLM-L6-v2.
#[cfg(feature = "cuda")]
#[test]
#[ignore = "needs a GPU and a model"]
fn data_minilm_pruned_on_the_gpu_gives_the_embeddings_of_the_cpu() -> Result<()> {
    let _turn = GPU.read();
    let checkpoint = Checkpoint::open(std::env::var("CANDLE_SPARSE_MINILM").unwrap())?;
    for pattern in ["2:4", "0.5"] {
        let pattern: Pattern = pattern.parse()?;
        let embed = |dtype, device: &Device| {
            let vb = pruned(checkpoint.var_builder(dtype, device), |_| Some(pattern));
            let tokens =
                (Tensor::arange(0u32, 96, device)?.affine(211.0, 2000.0))?.reshape((3, 32))?;
            let model = Bert::load(vb, &Config::from_json(&checkpoint.config()?)?)?;
            model.forward(&tokens, &tokens.zeros_like()?, None)?.to_dtype(DType::F32)?.mean(1)
        };
        let (expected, gpu) = (embed(DType::F32, &Device::Cpu)?, Device::new_cuda(0)?);
        assert_within(&embed(DType::F32, &gpu)?, &expected, 1e-4, pattern);
        assert_within(&embed(DType::F16, &gpu)?, &expected, 1e-2, pattern);
    }
    Ok(())
}

#[test]
fn sixteen_bit_files_run_in_f32_without_a_wider_copy() -> Result<()> {
    let (mut tiny, folder) = (Tiny::new("llama")?, tempfile::tempdir()?);
    tiny.save(folder.path(), DType::BF16)?;
    tiny.tensors
        .values_mut()
        .try_for_each(|t| t.to_dtype(DType::BF16)?.to_dtype(DType::F32).map(|r| *t = r))?;
    let model = Llama::load(
        Checkpoint::open(folder.path())?.var_builder(DType::F32, &Device::Cpu),
        &tiny.config()?,
    )?;
    for batch in [1, 9] {
        let tokens = tokens(batch, 5, &Device::Cpu)?;
        assert_within(
            &model.next_logits(&tokens, &mut Cache::default())?,
            &tiny.oracle(&tokens)?,
            1e-4,
            batch,
        );
    }
    assert!(
        model.size_in_bytes()
            < Llama::load(tiny.builder(&Device::Cpu), &tiny.config()?)?.size_in_bytes()
    );
    Ok(())
}
