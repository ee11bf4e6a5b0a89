//! From the names that a user types to a model's folder, its tokenizer and a device.

mod hub;
mod tokens;

use anyhow::{Result, bail, ensure};
use candle_core::{DType, Device};
use std::path::{Path, PathBuf};
pub use tokens::{encode, tokenizer};

/// A path that exists is taken as it is. Anything else is a name on the Hugging Face hub, which is
/// downloaded into the hub's cache.
pub fn locate(model: &str) -> Result<PathBuf> {
    if Path::new(model).exists() { Ok(model.into()) } else { hub::fetch(model) }
}

/// `cpu`, `cuda`, `cuda:N`, or `auto` for the first GPU if this build can use one.
pub fn device(name: &str) -> Result<Device> {
    let name = name.to_ascii_lowercase();
    let ordinal = match (name.as_str(), name.strip_prefix("cuda:").map(str::parse)) {
        ("cpu", _) => return Ok(Device::Cpu),
        ("auto", _) => {
            return Ok(Device::cuda_if_available(0).unwrap_or_else(|error| {
                let cause = error.to_string();
                eprintln!(
                    "using the CPU, since CUDA did not start: {}",
                    cause.lines().next().unwrap_or("")
                );
                Device::Cpu
            }));
        }
        ("cuda", _) => 0,
        (_, Some(Ok(ordinal))) => ordinal,
        _ => bail!("device {name:?}: expected auto, cpu, cuda or cuda:N"),
    };
    ensure!(
        cfg!(feature = "cuda"),
        "device {name:?}: expected cpu, or a build with `--features cuda`"
    );
    Ok(Device::new_cuda(ordinal)?)
}

/// The type of the activations. On the CPU, sparse layers keep 16-bit weights in 16 bits all the same.
pub fn fastest_dtype(device: &Device) -> DType {
    if device.is_cpu() { DType::F32 } else { DType::BF16 }
}
