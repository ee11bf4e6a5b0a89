//! Reading Matrix Market, at two sizes.

use crate::support::*;
use anyhow::{Context, Result};
use candle_core::{DType, Device};
use candle_sparse::SparseMatrix;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

pub fn print() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("graph.mtx");
    let columns = ["MB", "seconds", "MB/s", "peak resident MB"];
    print_header("Reading Matrix Market", "non-zeros", columns);
    for edges in [2_000_000, 20_000_000] {
        crate::graphs::random(edges / 20, edges, 1, &Device::Cpu)?.save(&path)?;
        let mut seconds = f64::INFINITY;
        for _ in 0..3 {
            let start = Instant::now();
            SparseMatrix::load(&path, DType::F32, &Device::Cpu)?;
            seconds = seconds.min(start.elapsed().as_secs_f64());
        }
        let size = path.metadata()?.len() as f64 / 1e6;
        let peak = Command::new(std::env::current_exe()?).arg("--peak-of").arg(&path).output()?;
        let peak = String::from_utf8(peak.stdout)?;
        println!("| {edges} | {size:.0} | {seconds:.3} | {:.0} | {peak} |", size / seconds);
    }
    Ok(())
}

/// How far loading raises the peak of a new process, whose allocator has nothing to reuse.
pub fn print_peak(path: &Path) -> Result<()> {
    let before = peak_bytes()?;
    SparseMatrix::load(path, DType::F32, &Device::Cpu)?;
    print!("{:.1}", (peak_bytes()? - before) / 1e6);
    Ok(())
}

/// On Linux only.
pub fn peak_bytes() -> Result<f64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
    Ok(1024.0 * peak.context("the kernel reports no VmHWM")?.trim().parse::<f64>()?)
}
