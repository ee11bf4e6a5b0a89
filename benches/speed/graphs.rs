//! Products with large graphs.

use crate::Options;
use crate::support::*;
use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use candle_sparse::SparseMatrix;
use candle_sparse::io::Arrays;
use rand::{Rng, SeedableRng, rngs::StdRng, seq::SliceRandom};

pub const NODES: usize = 1_000_000;
pub const EDGES: usize = 20_000_000;
/// With their skews.
pub const KINDS: [(&str, i32); 2] = [("uniform", 1), ("power-law", 3)];

/// A node's share of the edges falls with its rank to the power of `1 / skew - 1`.
pub fn random(nodes: usize, edges: usize, skew: i32, device: &Device) -> Result<SparseMatrix> {
    let mut rng = StdRng::seed_from_u64(1);
    let mut by_rank: Vec<_> = (0..nodes as u32).collect();
    by_rank.shuffle(&mut rng);
    let mut ends = || -> Vec<_> {
        let rank = |_| (rng.random::<f64>().powi(skew) * nodes as f64) as usize;
        (0..edges).map(rank).map(|rank| by_rank[rank]).collect()
    };
    let values = Tensor::rand(0.5f32, 1.5, edges, device)?;
    Ok(SparseMatrix::from_coo((nodes, nodes), &ends(), &ends(), &values)?)
}

/// For `benches/peers`.
pub fn leave(options: &Options, name: &str, graph: &SparseMatrix) -> Result<()> {
    let Some(folder) = &options.record else { return Ok(()) };
    Ok(graph.save_raw(
        Arrays::Csr,
        ["starts", "columns", "values"].map(|array| folder.join(format!("{name}.{array}"))),
    )?)
}

pub fn print(options: &Options, device: &Device) -> Result<()> {
    print_header("1M nodes, 20M edges, f32: milliseconds", "graph", ["1 column", "64 columns"]);
    for (kind, skew) in KINDS {
        let graph = random(NODES, EDGES, skew, device)?;
        leave(options, kind, &graph)?;
        let (rows, columns, values) = graph.to_coo()?;
        let (rows, columns) = (Tensor::new(rows, device)?, Tensor::new(columns, device)?);
        print!("| {kind} |");
        for width in [1, 64] {
            let x = normal((NODES, width), DType::F32, device)?;
            let last = |tensor: &Tensor| tensor.narrow(1, width - 1, 1)?.contiguous();
            let terms = (last(&x)?.index_select(&columns, 0)? * values.unsqueeze(1)?)?;
            let on_host = |tensor: &Tensor| tensor.to_device(&Device::Cpu);
            let expected = Tensor::zeros((NODES, 1), DType::F64, &Device::Cpu)?.index_add(
                &on_host(&rows)?,
                &on_host(&terms)?.to_dtype(DType::F64)?,
                0,
            )?;
            check(&on_host(&last(&graph.matmul(&x)?)?)?.t()?, &expected.t()?)?;
            let seconds = timer(device, 1).replayed(|_| graph.matmul(&x))?;
            record(options, &format!("graph {kind} {width}"), seconds)?;
            print!(" {:.3} |", 1e3 * seconds);
        }
        println!();
    }
    Ok(())
}
