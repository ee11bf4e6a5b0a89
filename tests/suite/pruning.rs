//! Masks against a stable sort, which also shows that every device gives the same one.

use crate::support::*;
use candle_core::{DType, Device, Result, Tensor};
use candle_sparse::{Pattern, SparseMatrix};
use rand::Rng;

on_every_device!(
    masks_match_a_stable_sort,
    ties_among_many_go_to_the_lower_index,
    counts_follow_the_decimal_share,
    block_statistics,
    random_matrices,
);

/// What is ranked in one contest: each competitor's elements.
type Contest = Vec<Vec<usize>>;

fn tiles((rows, cols): (usize, usize), height: usize, width: usize) -> Vec<Vec<usize>> {
    let tile = |top: usize, left: usize| {
        let row = move |row| (left..cols.min(left + width)).map(move |column| row * cols + column);
        (top..rows.min(top + height)).flat_map(row).collect()
    };
    let band = |top| (0..cols).step_by(width).map(move |left| tile(top, left));
    (0..rows).step_by(height).flat_map(band).collect()
}

fn inside(dims: (usize, usize), height: usize, width: usize) -> Vec<Contest> {
    let singly = |tile: Vec<usize>| tile.into_iter().map(|at| vec![at]).collect();
    tiles(dims, height, width).into_iter().map(singly).collect()
}

fn sorted_mask(scores: &[f64], contests: &[Contest], kept: impl Fn(usize) -> usize) -> Vec<f64> {
    let mean = |elements: &Vec<usize>| {
        elements.iter().map(|&at| scores[at]).sum::<f64>() / elements.len() as f64
    };
    let mut mask = vec![0.0; scores.len()];
    for contest in contests {
        let mut order: Vec<_> = contest.iter().collect();
        order.sort_by(|a, b| mean(b).partial_cmp(&mean(a)).unwrap());
        order.into_iter().take(kept(contest.len())).flatten().for_each(|&at| mask[at] = 1.0);
    }
    mask
}

fn masks_match_a_stable_sort(device: &Device) -> Result<()> {
    for seed in 0..36 {
        let rng = &mut seeded(seed);
        let dims = (rng.random_range(1..70), rng.random_range(1..150));
        let (height, width) =
            [(2, 2), (4, 1), (3, 5), (16, 16), (1, 40), (100, 7)][seed as usize % 6];
        let percent = [0, 29, 50, 75, 90, 100][seed as usize / 6];
        let (share, dtype) = (percent as f64 / 100.0, DTYPES[seed as usize / 2 % 3]);
        let weight = random(rng, &[dims.0, dims.1], 0.9, dtype, device)?;
        // Few distinct values make many ties, and zeros of both signs.
        let coarse = (random(rng, &[dims.0, dims.1], 1.0, DType::F32, device)? * 3.0)?.round()?;
        let m = rng.random_range(1..50);
        let n = rng.random_range(1..=m);
        let cases = [
            (Pattern::unstructured(share)?, inside(dims, dims.0, dims.1)),
            (Pattern::per_row(share)?, inside(dims, 1, dims.1)),
            (Pattern::block(height, width, share)?, vec![tiles(dims, height, width)]),
            (Pattern::within_blocks(height, width, share)?, inside(dims, height, width)),
            (Pattern::n_of_m(n, m)?, inside(dims, 1, m)),
        ];
        for (pattern, contests) in cases {
            let is_n_of_m = pattern == Pattern::n_of_m(n, m)?;
            let kept = |count: usize| if is_n_of_m { n } else { count - count * percent / 100 };
            let results = [
                (SparseMatrix::prune(&weight, &pattern)?, weight.abs()?),
                (SparseMatrix::prune_by(&weight, &coarse, &pattern)?, coarse.clone()),
            ];
            for (matrix, scores) in results {
                let mask = sorted_mask(&values(&scores)?, &contests, kept);
                let expected = (exact(&weight)? * Tensor::from_vec(mask, dims, &Device::Cpu)?)?;
                assert_same(&matrix.to_dense()?, &expected, (seed, pattern));
                assert_eq!(
                    matrix.nnz(),
                    values(&expected)?.iter().filter(|&&value| value != 0.0).count()
                );
            }
        }
    }
    Ok(())
}

/// Enough elements to be ranked in several chunks, by histogram.
fn ties_among_many_go_to_the_lower_index(device: &Device) -> Result<()> {
    let dims = (700, 900);
    let coarse = random(&mut seeded(1), &[dims.0, dims.1], 1.0, DType::BF16, device)?;
    for weight in [coarse.ones_like()?, coarse] {
        let scores = values(&weight.abs()?)?;
        let mut order: Vec<_> = (0..scores.len()).collect();
        order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
        let mut expected = values(&weight)?;
        order[scores.len() * 7 / 10..].iter().for_each(|&at| expected[at] = 0.0);
        assert!(values(&SparseMatrix::prune(&weight, &"0.3".parse()?)?.to_dense()?)? == expected);
    }
    Ok(())
}

fn counts_follow_the_decimal_share(device: &Device) -> Result<()> {
    let weight = Tensor::ones((10, 10), DType::F32, device)?;
    for percent in 0..=100 {
        let pattern = Pattern::unstructured(percent as f64 / 100.0)?;
        assert_eq!(SparseMatrix::prune(&weight, &pattern)?.nnz(), 100 - percent);
    }
    let signed_zeros = Tensor::new(&[[-0f32, 0.0, 2.0]], device)?;
    assert_eq!(SparseMatrix::from_dense(&signed_zeros)?.nnz(), 1);
    Ok(())
}

fn block_statistics(device: &Device) -> Result<()> {
    let rows = [[1f32, 0., 0.], [1., 0., 2.], [0., 0., 0.], [0., 3., 0.], [4., 0., 5.]];
    let matrix = SparseMatrix::from_dense(&Tensor::new(&rows, device)?)?;
    let cases = [
        ((1, 1), (6, 6)),
        ((2, 2), (5, 13)),
        ((2, 1), (5, 8)),
        ((3, 1), (5, 9)),
        ((9, 9), (1, 15)),
        ((8, 1), (6, 6)),
    ];
    for ((height, width), expected) in cases {
        let stats = matrix.block_stats(height, width)?;
        assert_eq!(
            (stats.nnz(), (stats.blocks(), stats.stored())),
            (6, expected),
            "{height}x{width}"
        );
    }
    Ok(())
}

fn random_matrices(device: &Device) -> Result<()> {
    for dtype in DTYPES {
        let make = |pattern: &str, seed, device| {
            SparseMatrix::random((64, 96), &pattern.parse()?, -0.5..2.0, seed, dtype, device)
        };
        for (pattern, nnz) in
            [("0.75", 1536), ("2:4", 3072), ("block:16x16:0.75", 1536), ("row:0.5", 3072)]
        {
            let matrix = make(pattern, 1, device)?;
            let dense = matrix.to_dense()?;
            assert_eq!(matrix.nnz(), nnz);
            assert!(values(&dense)?.iter().all(|value| (-0.5..2.0).contains(value)));
            assert_same(
                &SparseMatrix::prune(&dense, &pattern.parse()?)?.to_dense()?,
                &dense,
                pattern,
            );
            assert_same(&make(pattern, 1, &Device::Cpu)?.to_dense()?, &dense, pattern);
            assert_ne!(values(&make(pattern, 2, device)?.to_dense()?)?, values(&dense)?);
        }
    }
    Ok(())
}
