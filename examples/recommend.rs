//! Recommends items by alternating least squares on implicit feedback (Hu, Koren and Volinsky), with conjugate gradients.

use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_sparse::{SparseActivations, SparseMatrix, Structure};
use clap::Parser;
use rand::{Rng, SeedableRng, rngs::StdRng};

#[derive(Parser)]
struct Options {
    /// Users x items, as .mtx or .npz. Each value says how much the user took to the item. Without one, they are made up.
    ratings: Option<std::path::PathBuf>,
    #[arg(long, default_value_t = 32)]
    factors: usize,
    #[arg(long, default_value_t = 10)]
    rounds: usize,
    /// How much more a rating of 1 counts than none.
    #[arg(long, default_value_t = 5.0)]
    confidence: f64,
    #[arg(long, default_value_t = 20.0)]
    regularisation: f64,
}

/// Each user has one of 20 tastes, and some items of each taste are far more popular than others.
fn make_up(rng: &mut StdRng, device: &Device) -> Result<SparseMatrix> {
    let users = Vec::from_iter((0..150_000).map(|at| at / 30));
    let mut pick = |&user: &u32| {
        20 * (100.0 * rng.random::<f32>().powi(2)) as u32
            + if rng.random_bool(0.7) { user % 20 } else { rng.random_range(0..20) }
    };
    let items = Vec::from_iter(users.iter().map(&mut pick));
    Ok(SparseMatrix::from_coo(
        (5000, 2000),
        &users,
        &items,
        &Tensor::ones(items.len(), DType::F32, device)?,
    )?)
}

/// Three steps on every row's system at once: (YᵀY + λI + Yᵀ diag(c) Y) x = Yᵀ (1 + c), where `c` and the right side have only the row's entries.
fn improve(
    mut x: Tensor,
    y: &Tensor,
    (rated, c): &(Structure, Tensor),
    lambda: f64,
) -> Result<Tensor> {
    let gram = (y.t()?.matmul(y)? + (Tensor::eye(y.dim(1)?, DType::F32, y.device())? * lambda)?)?;
    let apply = |p: &Tensor| p.matmul(&gram)? + rated.matmul(&(c * rated.sampled(p, y)?)?, y)?;
    let dot = |a: &Tensor, b: &Tensor| (a * b)?.sum_keepdim(1)? + 1e-20;
    let mut residual = (rated.matmul(&(c + 1.0)?, y)? - apply(&x)?)?;
    let mut direction = residual.clone();
    for _ in 0..3 {
        let (image, size) = (apply(&direction)?, dot(&residual, &residual)?);
        let step = (&size / dot(&direction, &image)?)?;
        x = (x + direction.broadcast_mul(&step)?)?;
        residual = (residual - image.broadcast_mul(&step)?)?;
        direction =
            (&residual + direction.broadcast_mul(&(dot(&residual, &residual)? / size)?)?)?;
    }
    Ok(x)
}

/// The share of the held-out ratings that are among their user's ten best new items, by the scores `users × itemsᵀ`.
fn recall(
    users: &Tensor,
    items: &Tensor,
    known: &SparseMatrix,
    held_out: &SparseMatrix,
) -> Result<f32> {
    let (count, mut found) = (known.dims().0, 0.0);
    for first in (0..count).step_by(256) {
        let some = 256.min(count - first);
        let marks = |all: &SparseMatrix| {
            all.narrow(0, first, some)?.to_dense()?.ne(0f32)?.to_dtype(DType::F32)
        };
        let scores =
            (users.narrow(0, first, some)?.matmul(&items.t()?)? - (marks(known)? * 1e30)?)?;
        let best = SparseActivations::top_k_signed(&scores, known.dims().1.min(10))?
            .structure()?
            .col_ids()?;
        found += marks(held_out)?
            .gather(&best.reshape((some, ()))?, 1)?
            .sum_all()?
            .to_scalar::<f32>()?;
    }
    Ok(found / held_out.nnz() as f32)
}

fn main() -> Result<()> {
    let (options, device, mut rng) =
        (Options::parse(), &Device::cuda_if_available(0)?, StdRng::seed_from_u64(0));
    let ratings = match &options.ratings {
        Some(path) => SparseMatrix::load(path, DType::F32, device)?,
        None => make_up(&mut rng, device)?,
    };
    let (all, values) = (ratings.structure()?, ratings.values()?);
    ensure!(
        all.nnz() > 0 && values.min(0)?.to_scalar::<f32>()? > 0.0,
        "expected ratings, and all of them above zero"
    );
    let hidden = (&values
        * Tensor::from_iter((0..all.nnz()).map(|_| f32::from(rng.random_bool(0.2))), device)?)?;
    let (known, held_out) = (all.with_values(&(values - &hidden)?)?, all.with_values(&hidden)?);

    let by_user = (known.structure()?, (known.values()? * options.confidence)?);
    let by_item = by_user.0.t(&by_user.1)?;
    let mut start = |rows: usize| {
        Tensor::from_iter(
            (0..rows * options.factors).map(|_| rng.random_range(-0.1f32..0.1)),
            device,
        )?
        .reshape((rows, ()))
    };
    let (mut users, mut items) = (start(all.dims().0)?, start(all.dims().1)?);
    for _ in 0..options.rounds {
        users = improve(users, &items, &by_user, options.regularisation)?;
        items = improve(items, &users, &by_item, options.regularisation)?;
    }

    let popularity = by_user.0.sum(&by_user.1.ones_like()?, 0)?.unsqueeze(1)?;
    let popular = recall(
        &Tensor::ones((all.dims().0, 1), DType::F32, device)?,
        &popularity,
        &known,
        &held_out,
    )?;
    println!(
        "recall at 10: {:.3}, and {popular:.3} for the most popular items",
        recall(&users, &items, &known, &held_out)?
    );
    Ok(())
}
