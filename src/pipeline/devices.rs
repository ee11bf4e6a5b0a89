//! Where a model runs, and in which type.

use crate::error::{ensure, fail};
use candle_core::{DType, Device, Result};

/// `cpu`, `cuda`, `cuda:N`, or `auto` for the first GPU if this build has CUDA.
///
/// # Errors
/// For another name, or if CUDA does not start.
pub fn device(name: &str) -> Result<Device> {
    let name = name.to_ascii_lowercase();
    let ordinal = match (name.as_str(), name.strip_prefix("cuda:").map(str::parse)) {
        ("cpu", _) => return Ok(Device::Cpu),
        ("auto", _) => return Device::cuda_if_available(0),
        ("cuda", _) => 0,
        (_, Some(Ok(ordinal))) => ordinal,
        _ => fail!("device {name:?}: expected auto, cpu, cuda or cuda:N"),
    };
    ensure!(
        cfg!(feature = "cuda"),
        "device {name:?}: expected cpu, or a build with `--features cuda`"
    );
    Device::new_cuda(ordinal)
}

/// The type that a decoder runs in. On the CPU, compressed layers keep 16-bit weights in 16 bits all the same.
pub fn activation_dtype(device: &Device) -> DType {
    if device.is_cpu() { DType::F32 } else { DType::BF16 }
}
