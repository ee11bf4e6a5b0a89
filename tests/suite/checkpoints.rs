//! Checkpoints: ours, those of other tools, shards of both kinds, and what must not be touched.

use crate::support::*;
use crate::tiny::*;
use candle_core::{DType, Device, Module, Result, Tensor, safetensors};
use candle_nn::VarBuilder;
use candle_nn::var_builder::Shard;
use candle_sparse::Precision;
use candle_sparse::calibrate::Method;
use candle_sparse::io::{Checkpoint, CheckpointWriter};
use candle_sparse::models::{Cache, Llama, Pruner};
use candle_sparse::nn::linear_b;
use candle_sparse::{Pattern, nn::linear};
use std::collections::{BTreeMap, HashMap};
use std::path::Path;

on_every_device!(a_saved_model_loads_packed_and_computes_the_same, two_ranks_join_to_the_whole);

fn prune_into(source: &Path, output: &Path, pattern: Pattern, shard_bytes: usize) -> Result<usize> {
    let source = Checkpoint::open(source)?;
    let mut writer = CheckpointWriter::new(&source, output, false)?.with_shard_bytes(shard_bytes);
    let pruner = Pruner::new(&source, &pattern, Method::Magnitude)?;
    pruner
        .run(None, &Device::Cpu, |name, weight, _| writer.put(name, &weight, &pattern).map(drop))?;
    writer.finish()
}

pub fn contents(folder: &Path) -> BTreeMap<String, Vec<u8>> {
    let files = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap());
    files
        .map(|file| {
            (
                file.file_name().into_string().unwrap(),
                std::fs::read(file.path()).unwrap_or_default(),
            )
        })
        .collect()
}

fn a_saved_model_loads_packed_and_computes_the_same(device: &Device) -> Result<()> {
    let (tiny, folder, pattern) = (Tiny::new("qwen2")?, tempfile::tempdir()?, "2:4".parse()?);
    let [dense, single, sharded, zeros] =
        ["dense", "single", "sharded", "zeros"].map(|name| folder.path().join(name));
    tiny.save(&dense, DType::F32)?;
    assert!(
        prune_into(&dense, &single, pattern, usize::MAX)?
            < Checkpoint::open(&dense)?.size_in_bytes() * 7 / 10
    );
    prune_into(&dense, &sharded, pattern, 20_000)?;
    assert!(
        contents(&sharded).contains_key("model-00003-of-00003.safetensors"),
        "{:?}",
        contents(&sharded).keys()
    );
    CheckpointWriter::new(&Checkpoint::open(&sharded)?, &zeros, false)?.finish_dense()?;
    let (masked, tokens) = (tiny.masked(&pattern)?, tokens(1, 9, device)?);
    for (name, tensor) in safetensors::load(zeros.join("model.safetensors"), &Device::Cpu)? {
        assert_same(&tensor, &masked.tensors[&name], name);
    }
    for path in [single, sharded, zeros] {
        let vb = Checkpoint::open(&path)?.var_builder(DType::F32, device);
        assert!(
            linear(32, 32, vb.pp("model.layers.1.self_attn.q_proj"))?.as_sparse().is_some(),
            "{path:?}"
        );
        let logits =
            Llama::load(vb, &tiny.config()?)?.next_logits(&tokens, &mut Cache::default())?;
        assert_within(&logits, &masked.oracle(&tokens)?, 1e-4, path);
    }
    Ok(())
}

fn two_ranks_join_to_the_whole(device: &Device) -> Result<()> {
    let (folder, name) = (tempfile::tempdir()?, "model.layers.0.self_attn.k_proj");
    let [dense, sparse] = ["dense", "sparse"].map(|name| folder.path().join(name));
    Tiny::new("qwen2")?.save(&dense, DType::F32)?;
    prune_into(&dense, &sparse, "0.6".parse()?, usize::MAX)?;
    let x = random(&mut seeded(1), &[3, 32], 1.0, DType::F32, device)?;
    for checkpoint in [Checkpoint::open(dense)?, Checkpoint::open(sparse)?] {
        let whole =
            linear(32, 16, checkpoint.var_builder(DType::F32, device).pp(name))?.forward(&x)?;
        let part = |dim, rank, world_size| {
            checkpoint.linear_shard(name, Shard { dim, rank, world_size }, DType::F32, device)
        };
        assert_close(
            &Tensor::cat(&[part(0, 0, 2)?.forward(&x)?, part(0, 1, 2)?.forward(&x)?], 1)?,
            &whole,
            "outputs",
        );
        let half = |rank| part(1, rank, 2)?.forward(&x.narrow(1, 16 * rank, 16)?.contiguous()?);
        assert_close(&(half(0)? + half(1)?)?, &whole, "inputs");
        assert_error(part(0, 0, 3), &["3 ranks", "16"]);
    }
    Ok(())
}

fn version_1() -> std::path::PathBuf {
    Path::new("tests/fixtures/checkpoint-v1").into()
}

#[test]
fn version_1_is_read_and_written() -> Result<()> {
    let (checkpoint, folder) = (Checkpoint::open(version_1())?, tempfile::tempdir()?);
    let expected =
        [[0f32, 2., 0., -4., 5., 6., 0., 0., 9., 10.], [-1.5, 0., 3., 0., 0., 0.5, 0., 8., 0., 1.]];
    let layer = linear(10, 2, checkpoint.var_builder(DType::F32, &Device::Cpu).pp("fc"))?;
    assert_eq!(layer.as_sparse().unwrap().weight().to_dense()?.to_vec2::<f32>()?, expected);
    assert_eq!(layer.bias().unwrap().to_vec1::<f32>()?, [0.25, -1.0]);
    assert_eq!(checkpoint.layers()?[0].pattern(), Some("2:4".parse()?));
    CheckpointWriter::new(&checkpoint, folder.path(), false)?.finish()?;
    let [written, fixture] = [folder.path(), &version_1()].map(|path| {
        let bytes = contents(path)["model.safetensors"].clone();
        let end = 8 + usize::from_le_bytes(bytes[..8].try_into().unwrap());
        let mut header: serde_json::Value = serde_json::from_slice(&bytes[8..end]).unwrap();
        // The fixture has no checksum of its config.
        header["__metadata__"]["candle_sparse.files"] = ().into();
        (header, bytes[end..].to_vec())
    });
    assert_eq!(written, fixture);
    Ok(())
}

#[test]
fn version_2_is_read_and_written() -> Result<()> {
    let (fixture, folder, cpu) =
        (Path::new("tests/fixtures/checkpoint-v2"), tempfile::tempdir()?, &Device::Cpu);
    let (checkpoint, file) = (Checkpoint::open(fixture)?, fixture.join("model.safetensors"));
    let scale = |at: usize| [[1.0, -2.0], [0.5, 4.0]][at / 70][at % 70 / 64];
    let second = Tensor::from_iter((0..140).map(|at| ((at % 16) as f32 - 8.0) * scale(at)), cpu)?
        .reshape((2, 70))?;
    let plain = VarBuilder::from_buffered_safetensors(std::fs::read(&file)?, DType::F32, cpu)?;
    for vb in [checkpoint.var_builder(DType::F32, cpu), plain] {
        let layers = [linear_b(6, 2, false, vb.pp("a"))?, linear_b(70, 2, false, vb.pp("b"))?];
        let (a, b) =
            (layers[0].as_sparse().unwrap().weight(), layers[1].as_sparse_input().unwrap());
        assert_eq!(
            a.to_dense()?.to_vec2::<f32>()?,
            [[-64., 0., 63.5, 0., 0., 1.5], [0., 1.25, 0., -1.25, 0.25, 0.5]]
        );
        assert_eq!((a.precision(), a.nnz()), (Precision::Int8, 8));
        assert_same(&b.to_dense()?, &second, "b");
        assert_eq!((b.precision(), b.threshold()), (Precision::Int4, Some(0.75)));
    }
    CheckpointWriter::new(&checkpoint, folder.path(), false)?.finish()?;
    let written = safetensors::load(folder.path().join("model.safetensors"), cpu)?;
    let original = safetensors::load(file, cpu)?;
    assert_eq!(written.len(), original.len());
    original.iter().for_each(|(name, tensor)| assert_same(&written[name], tensor, name));
    Ok(())
}

#[test]
fn damaged_and_newer_checkpoints_are_refused() -> Result<()> {
    let (folder, cpu) = (tempfile::tempdir()?, &Device::Cpu);
    let (path, original) =
        (folder.path().join("model.safetensors"), version_1().join("model.safetensors"));
    let load =
        || linear(10, 2, Checkpoint::open(folder.path())?.var_builder(DType::F32, cpu).pp("fc"));
    let cases = [
        ("fc.shape", Tensor::new(&[1i64 << 40, 10], cpu)?, "at most"),
        ("fc.shape", Tensor::new(&[2i64, -10], cpu)?, "-10"),
        ("fc.shape", Tensor::new(&[2i64, 9], cpu)?, "past its 9 columns"),
        ("fc.row_offsets", Tensor::new(&[0i64, 5], cpu)?, "offset 5 of row 1"),
        ("fc.compressed", Tensor::ones(4, DType::BF16, cpu)?, "4 values: expected 11"),
        ("fc.compressed", Tensor::new(&[f32::NAN; 11], cpu)?, "NaN"),
    ];
    for (name, tensor, words) in cases {
        let mut tensors = safetensors::load(&original, cpu)?;
        tensors.insert(name.into(), tensor);
        safetensors::save(&tensors, &path)?;
        assert_error(load(), &["\"fc\"", words]);
    }
    let mut bytes = std::fs::read(&original)?;
    std::fs::write(&path, &bytes[..bytes.len() - 1])?;
    assert_error(load(), &["model.safetensors"]);
    let at = bytes.windows(11).position(|text| text == b"version\":\"1").unwrap();
    bytes[at + 10] = b'4';
    std::fs::write(&path, bytes)?;
    assert_error(load(), &["version \"4\"", "Update"]);
    std::fs::write(
        folder.path().join("model.safetensors.index.json"),
        r#"{"weight_map": {"a": "../other.safetensors"}}"#,
    )?;
    std::fs::remove_file(&path)?;
    assert_error(load(), &["../other.safetensors", "inside"]);
    Ok(())
}

#[test]
fn a_writer_touches_nothing_but_its_own_output() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let [input, output, notes] = ["input", "output", "notes"].map(|name| folder.path().join(name));
    Tiny::new("llama")?.save(&input, DType::BF16)?;
    let (source, before) = (Checkpoint::open(&input)?, contents(&input));
    drop(CheckpointWriter::new(&source, &output, false)?);
    assert_eq!(contents(folder.path()).len(), 1);
    prune_into(&input, &output, "0.5".parse()?, usize::MAX)?;
    assert_error(CheckpointWriter::new(&source, &output, false), &["holds a model"]);
    for path in [&input, &input.join("."), folder.path()] {
        assert_error(CheckpointWriter::new(&source, path, true), &["holds the input"]);
    }
    std::fs::create_dir_all(notes.join("mine"))?;
    assert_error(CheckpointWriter::new(&source, &notes, true), &["no model"]);
    CheckpointWriter::new(&source, &output, true)?.finish()?;
    assert!(Checkpoint::open(&output)?.layers()?.iter().all(|layer| !layer.is_compressed()));
    assert_eq!((contents(&input), contents(folder.path()).len()), (before, 3));
    Ok(())
}

#[test]
fn magnitude_takes_any_architecture() -> Result<()> {
    let (folder, pattern) = (tempfile::tempdir()?, "2:4".parse()?);
    let open = |names: &[&str]| {
        let matrix = random(&mut seeded(1), &[8, 24], 1.0, DType::F16, &Device::Cpu)?;
        let tensors: HashMap<_, _> =
            names.iter().map(|name| (format!("{name}.weight"), matrix.clone())).collect();
        safetensors::save(&tensors, folder.path().join("model.safetensors"))?;
        Checkpoint::open(folder.path())
    };
    let checkpoint = open(&["blocks.10.fc", "blocks.9.fc", "token_embedding", "head"])?;
    assert_eq!(
        Pruner::new(&checkpoint, &pattern, Method::Magnitude)?.chosen(),
        ["blocks.9.fc", "blocks.10.fc"]
    );
    assert_error(
        Pruner::new(&checkpoint, &pattern, Method::Refit),
        &["config.json", "tracked", "magnitude"],
    );
    Ok(())
}

#[test]
#[ignore = "needs CANDLE_SPARSE_DATA"]
fn data_checkpoints_of_other_tools_load() -> Result<()> {
    let folders: Vec<_> =
        std::fs::read_dir(data("checkpoints"))?.map(|entry| entry.unwrap().path()).collect();
    assert!(folders.len() >= 4);
    for folder in folders {
        let expected = safetensors::load(folder.join("expected_dense.safetensors"), &Device::Cpu)?;
        let (theirs, rewritten) = (Checkpoint::open(&folder)?, tempfile::tempdir()?);
        CheckpointWriter::new(&theirs, rewritten.path(), false)?.finish()?;
        for checkpoint in [theirs, Checkpoint::open(rewritten.path())?] {
            let stored = &checkpoint.layers()?[0];
            let ((outputs, inputs), name) = (stored.dims(), stored.name());
            let layer = linear(
                inputs,
                outputs,
                checkpoint.var_builder(stored.dtype(), &Device::Cpu).pp(name),
            )?;
            assert_same(
                &layer.as_sparse().unwrap().weight().to_dense()?,
                &expected[&format!("{name}.weight")],
                &folder,
            );
            assert_same(layer.bias().unwrap(), &expected[&format!("{name}.bias")], &folder);
        }
    }
    Ok(())
}

#[test]
fn a_file_that_is_cut_while_it_is_open_gives_an_error() -> Result<()> {
    let folder = tempfile::tempdir()?;
    Tiny::new("llama")?.save(folder.path(), DType::F32)?;
    let checkpoint = Checkpoint::open(folder.path())?;
    std::fs::write(folder.path().join("model.safetensors"), "")?;
    assert_error(checkpoint.sparse_weight("model.embed_tokens", &Device::Cpu), &["ends early"]);
    Ok(())
}
