//! Layers share the process with other work.

use crate::support::*;
use candle_core::{DType, Device, Module, Result};
use candle_sparse::{SparseLinear, SparseMatrix};
use std::sync::Barrier;

/// A helper that was one of the pool's jobs would still be queued there, and run once it is free.
#[test]
fn products_put_no_job_into_the_callers_pool() -> Result<()> {
    let weight =
        SparseMatrix::random((512, 512), &"0.5".parse()?, -1.0..1.0, 0, DType::F32, &Device::Cpu)?;
    let x = random(&mut seeded(0), &[40, 512], 1.0, DType::F32, &Device::Cpu)?;
    let (expected, layer) =
        (reference(&x, &weight.to_dense()?, None)?, SparseLinear::new(weight, None)?);
    let (pool, both) =
        (rayon::ThreadPoolBuilder::new().num_threads(2).build().unwrap(), Barrier::new(2));
    // Both threads of the pool multiply at once, so neither is free to help the other.
    pool.broadcast(|_| {
        let results: Vec<_> = (0..20).map(|_| layer.forward(&x).unwrap()).collect();
        both.wait();
        let queued = rayon::yield_local();
        both.wait();
        assert_eq!(queued, Some(rayon::Yield::Idle));
        results.iter().for_each(|y| assert_same(y, &results[0], "side by side"));
        assert_close(&results[0], &expected, "in a busy pool");
    });
    Ok(())
}
