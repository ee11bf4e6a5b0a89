//! What a written folder holds, and what writing it must leave alone.

use crate::support::*;
use crate::tiny::Tiny;
use candle_core::{DType, Device, Result, safetensors};
use candle_sparse::calibrate::Method;
use candle_sparse::io::{Checkpoint, CheckpointWriter};
use candle_sparse::models::Pruner;
use candle_sparse::{Pattern, SparseMatrix};
use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

const CPU: &Device = &Device::Cpu;

fn prune(input: &Path, output: &Path, pattern: &str) -> Result<()> {
    let (source, pattern) = (Checkpoint::open(input)?, pattern.parse()?);
    let mut writer = CheckpointWriter::new(&source, output, true)?;
    Pruner::new(&source, &pattern, Method::Magnitude)?
        .run(None, CPU, |name, weight, _| writer.put(name, &weight, &pattern).map(drop))?;
    writer.finish().map(drop)
}

fn model_and_output() -> Result<(tempfile::TempDir, PathBuf, PathBuf)> {
    let folder = tempfile::tempdir()?;
    let (input, output) = (folder.path().join("in"), folder.path().join("out"));
    Tiny::new("llama")?.save(&input, DType::BF16)?;
    Ok((folder, input, output))
}

fn write(folder: &Path, name: &str) -> Result<()> {
    fs::create_dir_all(folder.join(name).parent().unwrap())?;
    Ok(fs::write(folder.join(name), name)?)
}

#[test]
fn everything_but_weights_is_carried() -> Result<()> {
    let (_guard, input, _) = model_and_output()?;
    let carried = [
        "1_Pooling/config.json",
        "2_Dense/model.safetensors",
        "modeling_mine.py",
        "LICENCE.md",
        "spiece.model",
    ];
    let left =
        ["pytorch_model.bin", "onnx/model.onnx", ".git/HEAD", "checkpoint-5/model.safetensors"];
    carried.iter().chain(&left).try_for_each(|name| write(&input, name))?;
    fs::write(input.join("modules.json"), r#"[{"path": "2_Dense"}]"#)?;
    let output = input.join("pruned");
    prune(&input, &output, "0.5")?;
    prune(&input, &output, "0.6")?;
    carried
        .iter()
        .for_each(|name| assert_eq!(fs::read_to_string(output.join(name)).unwrap(), *name));
    assert!(left.iter().chain(&["pruned"]).all(|name| !output.join(name).exists()));
    Ok(())
}

#[test]
fn transformers_is_told_to_convert_and_a_dense_copy_is_not() -> Result<()> {
    let (guard, input, output) = model_and_output()?;
    prune(&input, &output, "0.5")?;
    let (pruned, dense) = (Checkpoint::open(&output)?, guard.path().join("dense"));
    let config: serde_json::Value = serde_json::from_str(&pruned.config()?).unwrap();
    assert!(
        config["transformers_weights"]
            .as_str()
            .unwrap()
            .contains("convert THIS_FOLDER NEW_FOLDER --dense")
    );
    CheckpointWriter::new(&pruned, &dense, false)?.finish_dense()?;
    assert!(!Checkpoint::open(&dense)?.config()?.contains("transformers_weights"));
    Ok(())
}

#[test]
fn only_what_we_wrote_is_replaced() -> Result<()> {
    let (guard, input, output) = model_and_output()?;
    write(&input, "README.md")?;
    for name in ["model_backup.safetensors", "tokenizer.json", "notes/a.txt", "README.md"] {
        prune(&input, &output, "0.5")?;
        write(&output, name)?;
        fs::write(output.join(name), "mine")?;
        assert_error(prune(&input, &output, "0.6"), &[name, "delete"]);
        fs::remove_file(output.join(name))?;
    }
    let theirs = guard.path().join("theirs");
    Tiny::new("llama")?.save(&theirs, DType::F32)?;
    assert_error(prune(&input, &theirs, "0.5"), &["did not write"]);
    Ok(())
}

#[cfg(unix)]
#[test]
fn links_and_modes_survive() -> Result<()> {
    use std::os::unix::fs::{PermissionsExt, symlink};
    let (guard, input, output) = model_and_output()?;
    prune(&input, &output, "0.5")?;
    fs::set_permissions(&output, fs::Permissions::from_mode(0o710))?;
    prune(&input, &output, "0.6")?;
    assert_eq!(output.metadata()?.permissions().mode() & 0o777, 0o710);
    let snapshot = guard.path().join("snapshot");
    fs::create_dir(&snapshot)?;
    for name in ["config.json", "model.safetensors"] {
        symlink(output.join(name), snapshot.join(name))?;
    }
    assert_error(prune(&snapshot.join("model.safetensors"), &snapshot, "0.7"), &["delete"]);
    assert_error(prune(&snapshot, &output, "0.7"), &["holds the input"]);
    Ok(())
}

#[test]
fn put_refuses_what_does_not_fit() -> Result<()> {
    let (_guard, input, output) = model_and_output()?;
    let mut writer = CheckpointWriter::new(&Checkpoint::open(input)?, output, false)?;
    let matrix = |dims, pattern: &str| {
        SparseMatrix::random(dims, &pattern.parse()?, -1.0..1.0, 0, DType::BF16, CPU)
    };
    let (name, half) = ("model.layers.0.mlp.up_proj", matrix((72, 32), "0.5")?);
    assert_error(writer.put("model.layers.0.mlp.up", &half, &"0.5".parse()?), &["no such layer"]);
    assert_error(
        writer.put(name, &matrix((32, 72), "0.5")?, &"0.5".parse()?),
        &["(32, 72)", "(72, 32)"],
    );
    for wrong in ["2:4", "0.7", "row:0.5", "block:4x4:0.5"] {
        assert_error(writer.put(name, &half, &wrong.parse()?), &[wrong]);
    }
    for pattern in PATTERNS {
        let weight = matrix((72, 32), pattern)?;
        writer.put(name, &weight, &pattern.parse()?)?;
        writer.put(name, &weight, &weight.detect_pattern()?)?;
    }
    Ok(())
}

#[test]
fn experts_are_pruned_and_routers_and_heads_are_not() -> Result<()> {
    let (guard, input, output) = model_and_output()?;
    let shapes: [(&str, &[usize]); 8] = [
        ("h.0.mlp.gate.weight", &[4, 32]),
        ("h.0.mlp.experts.gate_up_proj", &[3, 16, 32]),
        ("h.0.mlp.experts.down_proj", &[3, 8, 32]),
        ("h.0.attn.gate.weight", &[8, 32]),
        ("h.0.fc.weight", &[8, 32]),
        ("h.0.conv.weight", &[8, 4, 3]),
        ("output.weight", &[8, 32]),
        ("fc.weight", &[8, 32]),
    ];
    let draw = |(name, shape)| Ok((name, random(&mut seeded(1), shape, 1.0, DType::F32, CPU)?));
    safetensors::save(
        &shapes.into_iter().map(draw).collect::<Result<HashMap<_, _>>>()?,
        input.join("model.safetensors"),
    )?;
    let pattern: Pattern = "2:4".parse()?;
    let left_out = Pruner::new(&Checkpoint::open(&input)?, &pattern, Method::Magnitude)?
        .choosing(|_, usual| usual)
        .left_out()?;
    let left_out: Vec<_> =
        left_out.iter().map(|(name, _)| name.as_str()).filter(|name| *name != "lm_head").collect();
    assert_eq!(left_out, ["fc", "h.0.conv", "h.0.mlp.gate", "output"]);
    prune(&input, &output, "2:4")?;
    let dense = guard.path().join("dense");
    CheckpointWriter::new(&Checkpoint::open(&output)?, &dense, false)?.finish_dense()?;
    let tensors = safetensors::load(dense.join("model.safetensors"), CPU)?;
    assert_eq!(tensors.len(), shapes.len());
    // The model's width is the last side of both, so the second is stored as [inputs, outputs].
    let down = tensors["h.0.mlp.experts.down_proj"].transpose(1, 2)?;
    for stack in [&tensors["h.0.mlp.experts.gate_up_proj"], &down] {
        assert_follows(&SparseMatrix::from_dense(&stack.flatten_to(1)?)?, &pattern, stack.dims());
    }
    Ok(())
}
