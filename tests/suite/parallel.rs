//! Tensor parallelism, with threads for ranks and an all-reduce of the tests' own.

use crate::support::*;
use crate::tiny::{DECODERS, Tiny, is_in_block, tokens};
use candle_core::{DType, Device, Result, Tensor, bail, safetensors};
use candle_nn::var_builder::Shard;
use candle_sparse::calibrate::Method;
use candle_sparse::io::{Checkpoint, CheckpointWriter};
use candle_sparse::models::{Cache, Config, Llama, Pruner, Ranks};
use std::path::Path;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};

on_every_device!(ranks_agree_with_the_whole_model);

/// A channel to every rank, and one from each.
struct Threads(usize, Vec<Sender<Option<Tensor>>>, Mutex<Vec<Receiver<Option<Tensor>>>>);

impl Threads {
    fn all(count: usize) -> Vec<Arc<Self>> {
        let (mut senders, mut receivers): (Vec<_>, Vec<_>) =
            (0..count).map(|_| (Vec::new(), Vec::new())).unzip();
        for at in 0..count * count {
            let (sender, receiver) = channel();
            senders[at / count].push(sender);
            receivers[at % count].push(receiver);
        }
        let ends = senders.into_iter().zip(receivers).enumerate();
        ends.map(|(rank, (to, from))| Arc::new(Self(rank, to, from.into()))).collect()
    }
}

impl Ranks for Threads {
    fn rank(&self) -> usize {
        self.0
    }

    fn world_size(&self) -> usize {
        self.1.len()
    }

    fn all_reduce(&self, part: &Tensor) -> Result<Tensor> {
        let own = part.to_device(&Device::Cpu)?.to_dtype(DType::F32)?;
        self.1.iter().for_each(|to| drop(to.send(Some(own.clone()))));
        let mut sum = own.zeros_like()?;
        for (rank, from) in self.2.lock().unwrap().iter().enumerate() {
            let Ok(Some(other)) = from.recv() else { bail!("rank {rank} has gone") };
            sum = (sum + other)?;
        }
        sum.to_dtype(part.dtype())?.to_device(part.device())
    }

    fn abandon(&self) {
        self.1.iter().for_each(|to| drop(to.send(None)));
    }
}

fn in_ranks<R: Send>(count: usize, body: impl Fn(Arc<Threads>) -> R + Sync) -> Vec<R> {
    std::thread::scope(|scope| {
        let threads: Vec<_> =
            Threads::all(count).into_iter().map(|own| scope.spawn(|| body(own))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Wide enough for four ranks to have whole groups of int4, unless the MLP is to be otherwise.
fn save(
    family: &str,
    mlp: usize,
    (pattern, values): (&str, &str),
    folder: &Path,
) -> Result<Checkpoint> {
    let sizes = serde_json::json!({
        "hidden_size": 256, "intermediate_size": mlp, "num_attention_heads": 8, "num_key_value_heads": 4,
        "num_hidden_layers": 1, "head_dim": if family.ends_with(['l', '3']) { 64 } else { 32 },
    });
    let (mut tiny, [dense, packed]) =
        (Tiny::with(family, &sizes)?, ["dense", "packed"].map(|name| folder.join(name)));
    for tensor in tiny.tensors.values_mut().filter(|tensor| tensor.rank() == 2) {
        *tensor = (&*tensor * 0.4)?;
    }
    tiny.save(&dense, DType::F32)?;
    let (source, pattern) = (Checkpoint::open(dense)?, pattern.parse()?);
    let mut writer = CheckpointWriter::new(&source, &packed, true)?;
    let pruner = Pruner::new(&source, &pattern, Method::Magnitude)?.with_precision(values.parse()?);
    let pattern_of = |name: &str| if is_in_block(name) { Ok(pattern) } else { "0".parse() };
    pruner.run(None, &Device::Cpu, |name, weight, _| {
        writer.put(name, &weight, &pattern_of(name)?).map(drop)
    })?;
    writer.finish()?;
    if pattern.sparsity() == 0.0 && values == "exact" {
        Ok(source)
    } else {
        Checkpoint::open(packed)
    }
}

/// The logits of a prompt and of one more token, and the model's bytes.
fn run(model: &Llama, device: &Device) -> Result<(Tensor, usize)> {
    let mut cache = Cache::default();
    let prompt = model.forward(&tokens(2, 19, device)?, &mut cache)?;
    let next = model.next_logits(&tokens(2, 1, device)?, &mut cache)?.unsqueeze(1)?;
    Ok((exact(&Tensor::cat(&[prompt, next], 1)?)?, model.size_in_bytes()))
}

fn ranks_agree_with_the_whole_model(device: &Device) -> Result<()> {
    let recipes = [
        ("0", "exact"),
        ("2:4", "int4"),
        ("0.5", "exact"),
        ("2:4", "fp8"),
        ("0", "int4"),
        ("0.5", "int8"),
        ("2:4", "exact"),
    ];
    for (family, recipe) in DECODERS.into_iter().cycle().zip(recipes) {
        let folder = tempfile::tempdir()?;
        let checkpoint = save(family, 512, recipe, folder.path())?;
        let (config, vb) =
            (Config::from_checkpoint(&checkpoint)?, checkpoint.var_builder(DType::F32, device));
        let (whole, bytes) = run(&Llama::load(vb.clone(), &config)?, device)?;
        for count in [2, 4] {
            let parts = in_ranks(count, |ranks| {
                run(&Llama::load_parallel(vb.clone(), &config, ranks)?, device)
            });
            let parts = parts.into_iter().collect::<Result<Vec<_>>>()?;
            let case = (family, recipe, count);
            // Quantised layers round their inputs in other groups when they are cut.
            assert_within(&parts[0].0, &whole, if recipe.1 == "exact" { 1e-4 } else { 5e-2 }, case);
            for (logits, own) in &parts {
                assert_same(logits, &parts[0].0, case);
                assert!(own * count < bytes * 5 / 4, "{case:?}: {own} bytes of {bytes}");
            }
        }
    }
    Ok(())
}

#[test]
fn a_split_that_cuts_a_group_or_a_head_is_refused() -> Result<()> {
    for (mlp, recipe, count, words) in [
        (72, ("2:4", "exact"), 4, ["down_proj", "N:M group of 4"]),
        (96, ("4:16", "int8"), 4, ["down_proj", "N:M group of 16"]),
        (192, ("0", "int4"), 2, ["down_proj", "scale's group of 64"]),
        (96, ("0", "exact"), 8, ["8 ranks", "4 key and value heads"]),
        (70, ("0", "exact"), 4, ["4 ranks", "70 features"]),
    ] {
        let folder = tempfile::tempdir()?;
        let checkpoint = save("llama", mlp, recipe, folder.path())?;
        let (config, vb) = (
            Config::from_checkpoint(&checkpoint)?,
            checkpoint.var_builder(DType::F32, &Device::Cpu),
        );
        for ranks in Threads::all(count) {
            assert_error(Llama::load_parallel(vb.clone(), &config, ranks), &words);
        }
    }
    let tiny = Tiny::new("llama")?;
    assert_error(
        Llama::load_parallel(
            tiny.builder(&Device::Cpu),
            &tiny.config()?,
            Threads::all(2).remove(0),
        ),
        &["var_builder"],
    );
    Ok(())
}

#[test]
fn a_rank_that_goes_ends_the_others_text() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let checkpoint = save("llama", 96, ("2:4", "exact"), folder.path())?;
    let ends = in_ranks(2, |ranks| {
        let (rank, vb) = (ranks.rank(), checkpoint.var_builder(DType::F32, &Device::Cpu));
        let model = Llama::load_parallel(vb, &Config::from_checkpoint(&checkpoint)?, ranks)?;
        let text = model.generate(&[4, 9], candle_sparse::models::Sampler::new(0.0, 0.0, 0)?);
        text.take(if rank == 0 { 9 } else { 2 }).collect::<Result<Vec<_>>>()
    });
    assert_eq!(ends[1].as_ref().unwrap().len(), 2);
    assert_error(ends[0].as_ref(), &["rank 1"]);
    Ok(())
}

#[test]
fn a_pass_that_fails_in_one_rank_fails_in_the_other() -> Result<()> {
    let (folder, both_ended) = (tempfile::tempdir()?, std::sync::Barrier::new(2));
    let checkpoint = save("llama", 96, ("0", "exact"), folder.path())?;
    let ends = in_ranks(2, |ranks| {
        let (rank, vb) = (ranks.rank(), checkpoint.var_builder(DType::F32, &Device::Cpu));
        let config = Config::from_checkpoint(&checkpoint)?;
        let (model, mut cache, x) = (
            Llama::load_parallel(vb.clone(), &config, ranks)?,
            Cache::default(),
            tokens(1, 2, &Device::Cpu)?,
        );
        if rank == 1 {
            Llama::load(vb, &config)?.forward(&x, &mut cache)?;
        }
        let end = model.forward(&x, &mut cache);
        both_ended.wait();
        end
    });
    assert_error(ends[1].as_ref(), &["cache of another model"]);
    assert_error(ends[0].as_ref(), &["rank 1"]);
    Ok(())
}

#[test]
fn parts_of_other_tools_layers_are_parts_of_what_they_read() -> Result<()> {
    let fixtures = Path::new("tests/fixtures/peers");
    let checkpoint = Checkpoint::open(fixtures.join("quantised.safetensors"))?;
    for (name, expected) in
        safetensors::load(fixtures.join("dequantised.safetensors"), &Device::Cpu)?
    {
        let name = name.strip_suffix(".weight").unwrap();
        for (dim, rank) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
            let part = checkpoint.linear_shard(
                name,
                Shard { dim, rank, world_size: 2 },
                DType::BF16,
                &Device::Cpu,
            )?;
            assert_same(part.weight(), &expected.chunk(2, dim)?[rank], (name, dim, rank));
        }
    }
    let cut = checkpoint.linear_shard(
        "int4_dense",
        Shard { dim: 1, rank: 1, world_size: 4 },
        DType::BF16,
        &Device::Cpu,
    );
    assert_error(cut, &["int4_dense", "scale's group of 64"]);
    Ok(())
}

#[cfg(feature = "nccl")]
#[test]
#[ignore = "needs a GPU"]
fn one_rank_over_nccl_is_the_whole_model() -> Result<()> {
    let (_turn, device, folder) = (GPU.write(), Device::new_cuda(0)?, tempfile::tempdir()?);
    let checkpoint = save("qwen2", 512, ("2:4", "int8"), folder.path())?;
    let ranks = Arc::new(candle_sparse::models::NcclRanks::join(
        ([127, 0, 0, 1], 0).into(),
        0,
        1,
        &device,
    )?);
    for dtype in DTYPES {
        let (config, vb) =
            (Config::from_checkpoint(&checkpoint)?, checkpoint.var_builder(dtype, &device));
        let whole = run(&Llama::load(vb.clone(), &config)?, &device)?.0;
        assert_same(
            &run(&Llama::load_parallel(vb, &config, ranks.clone())?, &device)?.0,
            &whole,
            dtype,
        );
    }
    Ok(())
}
