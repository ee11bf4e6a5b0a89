//! How near the CPU kernels come to the machine's limits: its memory, and its cores.

use crate::Options;
use crate::support::*;
use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use rayon::prelude::*;
use std::hint::black_box;

const CPU: &Device = &Device::Cpu;

/// The bytes a second that all threads read when they do nothing else.
pub fn bandwidth() -> Result<f64> {
    const STREAMS: usize = 4;
    let words = vec![1u64; 1 << 26];
    // Several streams at once keep more misses in flight than one does.
    let read = |part: &[u64]| {
        let (lines, _) = part.as_chunks::<8>();
        let apart = lines.len() / STREAMS;
        let across = |line: usize| (0..STREAMS).map(move |stream| lines[stream * apart + line][0]);
        (0..apart).flat_map(across).sum::<u64>()
    };
    let read_all =
        |_| Tensor::new(black_box(&words).par_chunks(1 << 20).map(read).sum::<u64>() as f64, CPU);
    Ok(size_of_val(&words[..]) as f64 / timer(CPU, 1).eager(read_all)?)
}

pub fn print_memory(options: &Options) -> Result<()> {
    print_header("4096 x 4096 at batch 1", "pattern", ["GB/s", "GB/s of reading alone", "share"]);
    let weight = normal((4096, 4096), options.dtype.unwrap_or(DType::F32), CPU)?;
    let x = normal((1, 4096), DType::F32, CPU)?;
    for pattern in &patterns(options, CPU)? {
        let layers = sparse_copies(&weight, pattern, options.values)?;
        let speed = layers[0].weight().size_in_bytes() as f64 / time_layers(&layers, &x)?;
        // Measured each time, since a shared host's bandwidth drifts.
        let limit = bandwidth()?;
        println!(
            "| {pattern} | {:.0} | {:.0} | {:.0}% |",
            speed / 1e9,
            limit / 1e9,
            100.0 * speed / limit
        );
    }
    Ok(())
}

pub fn print_scaling(options: &Options) -> Result<()> {
    let cores = rayon::current_num_threads();
    let threads: Vec<_> = (0..cores.ilog2()).map(|power| 1 << power).chain([cores]).collect();
    print_header("14336 x 4096 at batch 256: ms (speed-up over one thread)", "threads", &threads);
    let weight = normal((14336, 4096), options.dtype.unwrap_or(DType::F32), CPU)?;
    let x = normal((256, 4096), DType::F32, CPU)?;
    for pattern in &patterns(options, CPU)? {
        let (layers, mut alone) = (sparse_copies(&weight, pattern, options.values)?, None);
        print!("| {pattern} |");
        for &count in &threads {
            let pool = rayon::ThreadPoolBuilder::new().num_threads(count).build()?;
            let seconds = pool.install(|| time_layers(&layers, &x))?;
            print!(" {:.1} ({:.1}) |", 1e3 * seconds, *alone.get_or_insert(seconds) / seconds);
        }
        println!();
    }
    Ok(())
}
