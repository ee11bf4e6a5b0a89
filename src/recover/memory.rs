//! Whether a recovery fits, which is known before it starts.

use crate::error::ensure;
use candle_core::{Device, Result};

/// For each weight that trains: its value, momentum and mask, their best state, its levels, and its gradient.
pub const BYTES_A_WEIGHT: usize = 36;

/// The bytes that can still be had, where the system says.
pub fn free_bytes(device: &Device) -> Result<Option<usize>> {
    #[cfg(feature = "cuda")]
    if let Device::Cuda(device) = device {
        return crate::cuda::pool::free_bytes(device).map(Some);
    }
    let number = |path: &str, label: &str| {
        let text = std::fs::read_to_string(path).ok()?;
        text.lines()
            .find_map(|line| line.strip_prefix(label))?
            .split_whitespace()
            .next()?
            .parse::<usize>()
            .ok()
    };
    let own = |label: &str| number("/proc/self/status", label).unwrap_or(0) << 10;
    let limits = [
        number("/proc/meminfo", "MemAvailable:").map(|kilobytes| kilobytes << 10),
        number("/proc/self/limits", "Max address space")
            .map(|most| most.saturating_sub(own("VmSize:"))),
        number("/sys/fs/cgroup/memory.max", "").map(|most| most.saturating_sub(own("VmRSS:"))),
    ];
    Ok(limits.into_iter().flatten().min().filter(|_| device.is_cpu()))
}

pub fn check(needed: usize, device: &Device) -> Result<()> {
    let free = free_bytes(device)?.unwrap_or(usize::MAX);
    ensure!(
        needed <= free,
        "this recovery needs about {} MB of memory, and {} has {} MB free: expected a larger device, or fewer compressed layers",
        needed / 1_000_000,
        if device.is_cpu() { "the machine" } else { "the GPU" },
        free / 1_000_000
    );
    Ok(())
}

/// Until it is dropped, a GPU keeps the memory that a step frees for the next.
pub fn retained(device: &Device) -> Result<impl Sized + use<>> {
    #[cfg(feature = "cuda")]
    return device.as_cuda_device().ok().map(crate::cuda::pool::Retention::new).transpose();
    #[cfg(not(feature = "cuda"))]
    Ok(device.is_cpu())
}
