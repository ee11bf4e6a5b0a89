//! Reading Matrix Market, at two sizes.

use crate::support::*;
use anyhow::Result;
use candle_core::{DType, Device};
use candle_sparse::SparseMatrix;
use std::time::Instant;

pub fn print() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("graph.mtx");
    print_header("Reading Matrix Market", "non-zeros", ["MB", "seconds", "MB/s"]);
    for edges in [2_000_000, 20_000_000] {
        crate::graphs::random(edges / 20, edges, 1, &Device::Cpu)?.save(&path)?;
        let mut seconds = f64::INFINITY;
        for _ in 0..3 {
            let start = Instant::now();
            SparseMatrix::load(&path, DType::F32, &Device::Cpu)?;
            seconds = seconds.min(start.elapsed().as_secs_f64());
        }
        let size = path.metadata()?.len() as f64 / 1e6;
        println!("| {edges} | {size:.0} | {seconds:.3} | {:.0} |", size / seconds);
    }
    Ok(())
}
