//! What the tables share: the shapes, the weights' copies and the check of a result.

use crate::Options;
use anyhow::{Result, ensure};
use candle_core::{DType, Device, Module, Tensor};
use candle_nn::Linear;
use candle_sparse::tuning::{InstructionSet, Timer, copies_for, copy_of};
use candle_sparse::{Pattern, Precision, SparseLinear, SparseMatrix};
use std::io::Write;
use std::time::Duration;

pub fn describe(device: &Device) -> Result<String> {
    #[cfg(feature = "cuda")]
    if let Device::Cuda(device) = device {
        return Ok(device.cuda_stream().context().name()?);
    }
    let threads = candle_core::utils::get_num_threads();
    Ok(format!("{device:?}, {threads} threads, {:?}", InstructionSet::current()))
}

/// Outputs x inputs.
pub type Shapes = Vec<(usize, usize)>;

const OF_LLAMA_3: [(usize, usize); 4] = [(4096, 4096), (14336, 4096), (4096, 14336), (28672, 8192)];
/// BERT and SmolLM2-1.7B.
const SMALL: [(usize, usize); 2] = [(768, 768), (8192, 2048)];
/// BERT-large, Llama-3.2-1B, Phi-3, Llama-2-7B, Gemma-2-9B and Llama-2-13B. Fit no plan to these.
const UNTUNED: [(usize, usize); 6] =
    [(1024, 4096), (2048, 8192), (9216, 3072), (4096, 11008), (3584, 14336), (13824, 5120)];

pub fn parse_shapes(text: &str) -> Result<Shapes> {
    Ok(match (text, text.split_once('x')) {
        ("tuned", _) => [&SMALL[..], &OF_LLAMA_3].concat(),
        ("untuned", _) => UNTUNED.to_vec(),
        (_, Some((outputs, inputs))) => vec![(outputs.parse()?, inputs.parse()?)],
        _ => anyhow::bail!("expected tuned, untuned, or a shape such as 4096x1024"),
    })
}

pub fn shapes(options: &Options, device: &Device) -> Shapes {
    let usual: &[_] = if device.is_cpu() { &[(4096, 4096), (1536, 576)] } else { &OF_LLAMA_3 };
    or_else(&options.shapes.concat(), usual)
}

/// The type of the inputs, and of the dense baseline.
pub fn input_dtype(options: &Options, device: &Device) -> DType {
    if device.is_cpu() { DType::F32 } else { options.dtype.unwrap_or(DType::BF16) }
}

pub fn patterns(options: &Options, device: &Device) -> Result<Vec<Pattern>> {
    let blocks = if device.is_cpu() { "block:4x1:0.75" } else { "block:64x64:0.75" };
    let usual = ["2:4", "0.5", "0.7", "0.9", "block:16x16:0.75", blocks].map(str::parse);
    Ok(or_else(&options.patterns, &usual.into_iter().collect::<Result<Vec<_>, _>>()?))
}

pub fn batches(options: &Options, device: &Device) -> Vec<usize> {
    let usual: &[_] = if device.is_cpu() { &[1, 16, 256] } else { &[1, 8, 16, 32, 128, 512, 4096] };
    or_else(&options.batches, usual)
}

fn or_else<T: Clone>(given: &[T], usual: &[T]) -> Vec<T> {
    if given.is_empty() { usual } else { given }.to_vec()
}

pub fn normal(dims: (usize, usize), dtype: DType, device: &Device) -> Result<Tensor> {
    Ok(Tensor::randn(0f32, 1.0, dims, device)?.to_dtype(dtype)?)
}

pub fn bytes_of(tensor: &Tensor) -> usize {
    tensor.elem_count() * tensor.dtype().size_in_bytes()
}

pub fn dense_copies(weight: &Tensor) -> Result<Vec<Linear>> {
    (0..copies_for(bytes_of(weight))).map(|_| Ok(Linear::new(weight.copy()?, None))).collect()
}

pub fn sparse_copies(
    weight: &Tensor,
    pattern: &Pattern,
    values: Precision,
) -> Result<Vec<SparseLinear>> {
    let first = SparseMatrix::prune(weight, pattern)?.quantize(values)?;
    (0..copies_for(first.size_in_bytes()))
        .map(|_| Ok(SparseLinear::new(copy_of(&first)?, None)?))
        .collect()
}

pub fn timer(device: &Device, copies: usize) -> Timer<'_> {
    Timer { device, copies, effort: Duration::from_millis(if device.is_cpu() { 300 } else { 20 }) }
}

/// A GPU then slows within some tens of milliseconds, so every library is timed for long enough to settle.
pub fn reaches_power_limit(x: &Tensor) -> bool {
    x.device().is_cuda() && x.dims()[0] >= 256
}

/// The seconds of one call, in graph replays where the device has them.
pub fn time_layers(layers: &[impl Module], x: &Tensor) -> Result<f64> {
    let mut timer = timer(x.device(), layers.len());
    if reaches_power_limit(x) {
        timer.effort = Duration::from_millis(200);
    }
    Ok(timer.replayed(|copy| layers[copy].forward(x))?)
}

pub fn check(got: &Tensor, expected: &Tensor) -> Result<()> {
    check_values(got, expected, Precision::Exact)
}

pub fn check_values(got: &Tensor, expected: &Tensor, values: Precision) -> Result<()> {
    let tolerance = match (values, got.dtype()) {
        (Precision::Exact, DType::F32) => 1e-5,
        (Precision::Exact, _) => 1e-2,
        (Precision::Fp8, _) => 5e-2,
        _ => 2.5e-2,
    };
    let (got, expected) = (got.to_dtype(DType::F32)?, expected.to_dtype(DType::F32)?);
    let norm = |tensor: &Tensor| tensor.sqr()?.sum(1)?.sum_all()?.sqrt()?.to_scalar::<f32>();
    let error = norm(&(got - &expected)?)? / norm(&expected)?;
    ensure!(error < tolerance, "a wrong result: its relative error is {error}");
    Ok(())
}

pub fn geometric_mean(ratios: &[f64]) -> f64 {
    (ratios.iter().map(|ratio| ratio.ln()).sum::<f64>() / ratios.len() as f64).exp()
}

/// Starts a Markdown table.
pub fn print_header(title: &str, corner: &str, columns: impl IntoIterator<Item: ToString>) {
    let columns: Vec<_> = columns.into_iter().map(|column| column.to_string()).collect();
    println!(
        "\n{title}\n\n| {corner} | {} |\n|{}",
        columns.join(" | "),
        "---|".repeat(columns.len() + 1)
    );
}

/// Adds a time to those that `benches/peers` reads.
pub fn record(options: &Options, case: &str, seconds: f64) -> Result<()> {
    let Some(folder) = &options.record else { return Ok(()) };
    let mut file = std::fs::File::options().create(true).append(true).open(folder.join("times"))?;
    Ok(writeln!(file, "{case}\t{seconds:e}")?)
}

/// The config of Llama-3-8B, with other sizes where they do not matter.
pub fn llama_3_8b(layers: usize, vocabulary: usize) -> String {
    format!(
        r#"{{"model_type": "llama", "vocab_size": {vocabulary}, "hidden_size": 4096,
        "intermediate_size": 14336, "num_hidden_layers": {layers}, "num_attention_heads": 32,
        "num_key_value_heads": 8, "max_position_embeddings": 16384, "rope_theta": 500000.0}}"#
    )
}
