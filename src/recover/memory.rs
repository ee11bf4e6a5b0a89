//! Whether a recovery fits, which is known before it starts.

use crate::error::ensure;
use candle_core::{Device, Result};
use std::path::Path;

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
        cgroup_limit(Path::new("/")).map(|most| most.saturating_sub(own("VmRSS:"))),
    ];
    Ok(limits.into_iter().flatten().min().filter(|_| device.is_cpu()))
}

/// The lowest limit of this process's control group and of those above it, in either version of cgroups. In a
/// container the group's own folder may be mounted as the root.
fn cgroup_limit(root: &Path) -> Option<usize> {
    let groups = std::fs::read_to_string(root.join("proc/self/cgroup")).ok()?;
    let limit_of = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let (mount, file) = match controllers {
            "" => ("sys/fs/cgroup", "memory.max"),
            _ if controllers.split(',').any(|own| own == "memory") => {
                ("sys/fs/cgroup/memory", "memory.limit_in_bytes")
            }
            _ => return None,
        };
        let limit = |group: &Path| {
            std::fs::read_to_string(root.join(mount).join(group).join(file))
                .ok()?
                .trim()
                .parse()
                .ok()
        };
        Path::new(group.trim_start_matches('/')).ancestors().filter_map(limit).min()
    };
    groups.lines().filter_map(limit_of).min()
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

#[cfg(test)]
mod tests {
    #[test]
    fn limits_of_both_versions_of_cgroups_count() {
        let limit = |groups: &str, files: &[(&str, &str)]| {
            let root = tempfile::tempdir().unwrap();
            let files = files.iter().map(|(name, text)| (format!("sys/fs/cgroup/{name}"), *text));
            for (name, text) in files.chain([("proc/self/cgroup".into(), groups)]) {
                let path = root.path().join(name);
                std::fs::create_dir_all(path.parent().unwrap()).unwrap();
                std::fs::write(path, text).unwrap();
            }
            super::cgroup_limit(root.path())
        };
        assert_eq!(
            limit("3:cpu:/\n4:memory:/docker/a\n", &[("memory/memory.limit_in_bytes", "70\n")]),
            Some(70)
        );
        assert_eq!(
            limit("0::/a/b\n", &[("a/b/memory.max", "max\n"), ("a/memory.max", "9\n")]),
            Some(9)
        );
        assert_eq!(limit("0::/\n", &[("memory.max", "max\n")]), None);
    }
}
