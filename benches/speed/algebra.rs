//! Training on large graphs, and a sparse product.

use crate::support::*;
use crate::{Options, graphs};
use anyhow::Result;
use candle_core::{DType, Device, Tensor, Var};

const WIDTH: usize = 64;
const HEADS: usize = 8;

pub fn print(options: &Options, device: &Device) -> Result<()> {
    let columns = [
        "sampled",
        "matmul with gradients",
        "attention with gradients",
        "its peak, MB",
        "matmul_sparse",
    ];
    print_header("Sparse algebra in f32: milliseconds", "graph", columns);
    for (kind, skew) in graphs::KINDS {
        let graph = |case: &str, nodes: usize, edges: usize| -> Result<_> {
            let matrix = graphs::random(nodes, edges, skew, device)?;
            graphs::leave(options, &format!("{kind}-{case}"), &matrix)?;
            Ok(matrix)
        };
        let report = |case: &str, figure: f64, unit: f64| {
            print!(" {:.2} |", figure / unit);
            record(options, &format!("algebra {kind} {case}"), figure)
        };
        let time = |case: &str, call: &dyn Fn() -> candle_core::Result<Tensor>| {
            report(case, timer(device, 1).replayed(|_| call())?, 1e-3)
        };
        let variable = |dims: &[usize]| Var::randn(0f32, 0.5, dims, device);
        let backward = |y: Tensor| y.backward().map(|_| y);
        print!("| {kind} |");

        let matrix = graph("products", graphs::NODES, graphs::EDGES)?;
        let (edges, values) = (matrix.structure()?, Var::from_tensor(&matrix.values()?)?);
        let (a, b) = (variable(&[graphs::NODES, WIDTH])?, variable(&[graphs::NODES, WIDTH])?);
        let some = |all: Tensor| all.narrow(0, edges.nnz() / 2, 1000);
        let terms = (a.index_select(&some(edges.row_ids()?)?, 0)?
            * b.index_select(&some(edges.col_ids()?)?, 0)?)?;
        check(&some(edges.sampled(&a, &b)?)?.unsqueeze(0)?, &terms.sum(1)?.unsqueeze(0)?)?;
        check(&edges.matmul(&values, &b)?, &matrix.matmul(&b)?)?;
        time("sampled", &|| edges.sampled(&a.detach(), &b.detach()))?;
        time("gradients", &|| backward(edges.matmul(&values, &b)?))?;

        // On the CPU, the peer has no memory for the whole graph.
        let nodes = graphs::NODES / if device.is_cpu() { 10 } else { 1 };
        let edges =
            graph("attention", nodes, nodes * (graphs::EDGES / graphs::NODES))?.structure()?;
        let shape = [HEADS, nodes, WIDTH / HEADS];
        let (q, k, v) = (variable(&shape)?, variable(&shape)?, variable(&shape)?);
        let attend = || backward(edges.matmul(&edges.softmax(&edges.sampled(&q, &k)?)?, &v)?);
        let peak = peak_bytes(device, || attend().map(drop))?;
        time("attention", &attend)?;
        report("attention-bytes", peak, 1e6)?;

        let matrix = graph("square", 100_000, 1_000_000)?;
        let ones = Tensor::ones((100_000, 1), DType::F32, device)?;
        check(
            &matrix.matmul_sparse(&matrix)?.matmul(&ones)?,
            &matrix.matmul(&matrix.matmul(&ones)?)?,
        )?;
        // The host reads the result's size, which a graph cannot replay.
        report(
            "square",
            timer(device, 1).eager(|_| matrix.matmul_sparse(&matrix).map(|_| ones.clone()))?,
            1e-3,
        )?;
        println!();
    }
    Ok(())
}

/// How far `body` raises the memory in use. On the CPU that needs Linux.
fn peak_bytes(device: &Device, body: impl FnOnce() -> candle_core::Result<()>) -> Result<f64> {
    match device {
        #[cfg(feature = "cuda")]
        Device::Cuda(_) => {
            let before = candle_sparse::tuning::peak_bytes(device, || Ok(()))?;
            Ok((candle_sparse::tuning::peak_bytes(device, body)? - before) as f64)
        }
        _ => {
            // SAFETY: it only hands free pages back, which `body` would otherwise get uncounted.
            #[cfg(all(target_os = "linux", target_env = "gnu"))]
            unsafe {
                libc::malloc_trim(0)
            };
            std::fs::write("/proc/self/clear_refs", "5")?;
            let before = crate::loading::peak_bytes()?;
            body()?;
            Ok(crate::loading::peak_bytes()? - before)
        }
    }
}
