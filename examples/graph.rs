//! Classifies a graph's nodes by a graph convolution (Kipf and Welling) and by graph attention (Veličković and others).

use anyhow::{Context, Result, ensure};
use candle_core::{D, DType, Device, Tensor, Var};
use candle_nn::{AdamW, Optimizer, ParamsAdamW, loss::cross_entropy};
use candle_sparse::{SparseMatrix, Structure};
use clap::Parser;
use rand::{Rng, SeedableRng, rngs::SmallRng};
use std::path::{Path, PathBuf};
use std::time::Instant;

#[derive(Parser)]
struct Options {
    /// A folder with links.npz, words.npz, and in labels.tsv each node's class and part: 0 trains, and 2 tests.
    /// Without one, the graph is made up.
    folder: Option<PathBuf>,
    #[arg(long, default_value_t = 5)]
    seeds: u64,
}

/// The links, each node's words, and its class and part.
type Data = (SparseMatrix, SparseMatrix, Vec<[u32; 2]>);

fn read(folder: &Path, device: &Device) -> Result<Data> {
    let load = |name| SparseMatrix::load(folder.join(name), DType::F32, device);
    let text = std::fs::read_to_string(folder.join("labels.tsv")).context("labels.tsv")?;
    let numbers = text.trim_start_matches('\u{feff}').split_whitespace().map(str::parse);
    let numbers: Vec<u32> = numbers.collect::<Result<_, _>>().context("labels.tsv")?;
    let (links, words) = (load("links.npz")?, load("words.npz")?);
    ensure!(
        numbers.len() == 2 * links.dims().0,
        "labels.tsv: expected a class and a part for each of {} nodes",
        links.dims().0
    );
    Ok((links, words, numbers.as_chunks().0.to_vec()))
}

/// Five classes, each of which prefers its own nodes and its own words.
fn make_up(device: &Device) -> Result<Data> {
    let mut rng = SmallRng::seed_from_u64(0);
    let mut draw = |cols: u32, each: u32, loyalty: f64| {
        let rows = Vec::from_iter((0..2000 * each).map(|at| at / each));
        let mut pick = |&row: &u32| {
            5 * rng.random_range(0..cols / 5)
                + if rng.random_bool(loyalty) { row % 5 } else { rng.random_range(0..5) }
        };
        let ids = Vec::from_iter(rows.iter().map(&mut pick));
        SparseMatrix::from_coo(
            (2000, cols as usize),
            &rows,
            &ids,
            &Tensor::ones(ids.len(), DType::F32, device)?,
        )
    };
    let (links, words) = (draw(2000, 2, 0.75)?, draw(500, 12, 0.3)?);
    Ok((
        links.add(&links.t()?)?,
        words,
        Vec::from_iter((0..2000).map(|node| [node % 5, if node < 150 { 0 } else { 2 }])),
    ))
}

/// Candle's dropout cannot be seeded on the CPU.
struct Dropout(f32, SmallRng);

impl Dropout {
    fn of(&mut self, x: &Tensor) -> Result<Tensor> {
        let (share, gain) = (self.0, 1.0 / (1.0 - self.0));
        let factors =
            (0..x.elem_count()).map(|_| gain * f32::from(self.1.random::<f32>() >= share));
        Ok((x * Tensor::from_vec(factors.collect(), x.shape(), x.device())?)?)
    }
}

struct Graph {
    /// With a loop at each node. A link's weight is one over the root of both of its ends' degrees.
    links: (Structure, Tensor),
    /// Each node's words add up to one.
    words: (Structure, Tensor),
}

impl Graph {
    fn new(links: &SparseMatrix, words: &SparseMatrix) -> Result<Self> {
        let nodes = Vec::from_iter(0..links.dims().0 as u32);
        let loops = SparseMatrix::from_coo(
            links.dims(),
            &nodes,
            &nodes,
            &Tensor::ones(nodes.len(), DType::F32, links.device())?,
        )?;
        let (links, counts, words) =
            (links.add(&loops)?.structure()?, words.values()?, words.structure()?);
        let roots = links
            .sum(&Tensor::ones(links.nnz(), DType::F32, links.device())?, 1)?
            .powf(-0.5)?
            .unsqueeze(1)?;
        let weights = links.sampled(&roots, &roots)?;
        let shares = (&counts / words.sum(&counts, 1)?.index_select(&words.row_ids()?, 0)?)?;
        Ok(Self { links: (links, weights), words: (words, shares) })
    }

    fn convolution(&self, w: &[Var], dropout: &mut Dropout) -> Result<Tensor> {
        let ((links, weights), (words, shares)) = (&self.links, &self.words);
        let hidden = links.matmul(weights, &words.matmul(&dropout.of(shares)?, &w[0])?)?.relu()?;
        Ok(links.matmul(weights, &dropout.of(&hidden)?.matmul(&w[1])?)?)
    }

    fn attention(&self, w: &[Var], dropout: &mut Dropout) -> Result<Tensor> {
        let hidden = self.words.0.matmul(&dropout.of(&self.words.1)?, &w[0])?;
        let hidden = self.attend(&hidden, &w[2], dropout)?.elu(1.0)?;
        self.attend(&dropout.of(&hidden)?.matmul(&w[1])?, &w[3], dropout)
    }

    /// `x` is `[nodes, heads × width]`, and `ends` is `[heads, width, 2]`, which scores each end of a link.
    fn attend(&self, x: &Tensor, ends: &Tensor, dropout: &mut Dropout) -> Result<Tensor> {
        let (links, (heads, width, _)) = (&self.links.0, ends.dims3()?);
        let x = x.reshape(((), heads, width))?.transpose(0, 1)?.contiguous()?;
        let ends = x.matmul(ends)?.chunk(2, D::Minus1)?;
        // (a, 1) · (1, b) is a + b.
        let ones = ends[0].ones_like()?;
        let scores = links
            .sampled(&Tensor::cat(&[&ends[0], &ones], 2)?, &Tensor::cat(&[&ones, &ends[1]], 2)?)?;
        let slopes = scores.detach().gt(0.0)?.to_dtype(DType::F32)?.affine(0.8, 0.2)?;
        let shares = links.softmax(&(scores * slopes)?)?;
        Ok(links
            .matmul(&dropout.of(&shares)?, &dropout.of(&x)?)?
            .transpose(0, 1)?
            .flatten_from(1)?)
    }
}

fn main() -> Result<()> {
    // Once glibc has freed a block this large, it keeps twice as much free memory, so a step reuses the pages of the last.
    drop(std::hint::black_box(Vec::<u8>::with_capacity(30 << 20)));
    let (options, device) = (Options::parse(), &Device::cuda_if_available(0)?);
    let (links, words, labels) =
        options.folder.map_or_else(|| make_up(device), |folder| read(&folder, device))?;
    let part = |part: u32| -> Result<_> {
        let (nodes, classes): (Vec<u32>, Vec<u32>) = (0..)
            .zip(&labels)
            .filter(|(_, label)| label[1] == part)
            .map(|(node, label)| (node, label[0]))
            .unzip();
        ensure!(!nodes.is_empty(), "labels.tsv: no node is in part {part}");
        Ok((Tensor::new(nodes, device)?, Tensor::new(classes, device)?))
    };
    let (graph, training, test) = (Graph::new(&links, &words)?, part(0)?, part(2)?);
    let (words, classes) =
        (words.dims().1, labels.iter().map(|label| label[0] as usize + 1).max().unwrap_or(1));
    type Model = fn(&Graph, &[Var], &mut Dropout) -> Result<Tensor>;
    let models: [(_, Model, &[&[usize]], _, _, _); 2] = [
        ("convolution", Graph::convolution, &[&[words, 16], &[16, classes]], 0.5, 0.01, 200),
        (
            "attention",
            Graph::attention,
            &[&[words, 64], &[64, classes], &[8, 8, 2], &[1, classes, 2]],
            0.6,
            0.005,
            300,
        ),
    ];
    for (name, model, shapes, share, lr, steps) in models {
        let (mut accuracy, mut seconds) = (0.0, 0.0);
        for seed in 0..options.seeds {
            let mut dropout = Dropout(share, SmallRng::seed_from_u64(seed));
            let glorot = |shape: &&[usize]| {
                let bound = (6.0 / shape.iter().sum::<usize>() as f32).sqrt();
                Var::from_vec(
                    (0..shape.iter().product())
                        .map(|_: usize| dropout.1.random_range(-bound..bound))
                        .collect(),
                    *shape,
                    device,
                )
            };
            let w = shapes.iter().map(glorot).collect::<Result<Vec<_>, _>>()?;
            let mut optimiser =
                AdamW::new(w.clone(), ParamsAdamW { lr, weight_decay: 0.0, ..Default::default() })?;
            let start = Instant::now();
            for _ in 0..steps {
                let logits = model(&graph, &w, &mut dropout)?.index_select(&training.0, 0)?;
                let mut gradients = cross_entropy(&logits, &training.1)?.backward()?;
                // The papers' decay is part of the gradient, which AdamW's is not.
                for w in &w {
                    gradients.insert(
                        w,
                        (gradients.get(w).context("no gradient")? + (w.detach() * 5e-4)?)?,
                    );
                }
                optimiser.step(&gradients)?;
            }
            seconds += start.elapsed().as_secs_f64();
            let found = model(&graph, &w, &mut Dropout(0.0, dropout.1))?
                .index_select(&test.0, 0)?
                .argmax(1)?;
            accuracy += found.eq(&test.1)?.to_dtype(DType::F32)?.mean_all()?.to_scalar::<f32>()?;
        }
        let (percent, ms) = (
            100.0 * accuracy / options.seeds as f32,
            1e3 * seconds / (steps * options.seeds) as f64,
        );
        println!("{name}: {percent:.1}% of the test nodes, after {steps} steps of {ms:.1} ms");
    }
    Ok(())
}
