//! `cargo bench --bench speed`, with `--features cuda` on a GPU. `docs/performance.md` has the method.

mod activations;
mod algebra;
mod calibration;
mod convolutions;
mod experts;
mod graphs;
mod layers;
mod limits;
mod loading;
mod model;
mod quantized;
mod rounding;
mod support;
#[cfg(feature = "cuda")]
mod sweep;
mod training;

use anyhow::Result;
use candle_core::Device;
use candle_sparse::{Pattern, Precision, tuning::InstructionSet};
use clap::{Parser, ValueEnum};
use std::path::PathBuf;

#[derive(Clone, Copy, ValueEnum)]
enum Table {
    /// `SparseLinear` against `Linear`.
    Layers,
    /// int8 and int4: dense, N:M, unstructured and skipping inputs.
    Quantized,
    /// ResNet-50's convolutions.
    Convolutions,
    /// One layer of a mixture: exact, 2:4, int4 or --values, and that skipping neurons.
    Experts,
    /// Bytes held, and the time to prune.
    Packing,
    /// Top-k, the layer that skips inputs, and an autoencoder's decoder.
    Activations,
    /// Graphs of 20M edges, times 1 and 64 columns.
    Graphs,
    /// Sampled products, gradients and attention on such graphs, and a sparse product.
    Algebra,
    /// The time and memory to read Matrix Market.
    Loading,
    /// The share of the CPU's memory bandwidth that a layer reaches at batch 1.
    Memory,
    /// A large product on more and more of the CPU's cores.
    Scaling,
    /// Candle's Q8_0 on the CPU. With --model and --text, its perplexity too.
    Rounding,
    /// Decoding: --model on the CPU, and random weights of Llama-3-8B's shape on a GPU.
    Model,
    /// The time to prune one block of Llama-3-8B's shape by refit.
    Calibration,
    /// A step of training, beside Candle's dense layer.
    Training,
    /// The perplexity on --text of --model, pruned to 50% through `tracked` on --calibration.
    Tracked,
    /// The time of every CUDA plan, as CSV.
    #[cfg(feature = "cuda")]
    Sweep,
}

#[derive(Parser)]
struct Options {
    #[arg(default_values = ["layers", "packing"])]
    tables: Vec<Table>,
    /// Use the CPU although there is a GPU.
    #[arg(long)]
    cpu: bool,
    /// Leave out this many of the CPU's fastest instruction sets.
    #[arg(long, default_value_t = 0)]
    skip_sets: usize,
    #[arg(long, value_delimiter = ',')]
    patterns: Vec<Pattern>,
    #[arg(long, value_delimiter = ',')]
    batches: Vec<usize>,
    /// Such as 4096x1024, or six of real models: those that the GPU's plans are `tuned` on, or `untuned` ones.
    #[arg(long, value_delimiter = ',', value_parser = support::parse_shapes)]
    shapes: Vec<support::Shapes>,
    /// What `layers`, `convolutions`, `memory`, `scaling` and `sweep` round the weights to.
    #[arg(long, default_value_t)]
    values: Precision,
    /// Sweep only the plans that have one of these in their description.
    #[cfg(feature = "cuda")]
    #[arg(long, value_delimiter = ',')]
    plans: Vec<String>,
    /// Sweep only the first few. Those with an estimate come last, the cheapest first.
    #[cfg(feature = "cuda")]
    #[arg(long)]
    most_plans: Option<usize>,
    /// Sweep dense weights that lie as in a layer that skips inputs.
    #[cfg(feature = "cuda")]
    #[arg(long)]
    by_input: bool,
    /// How many layers the model on a GPU has.
    #[cfg(feature = "cuda")]
    #[arg(long, default_value_t = 32)]
    layers: usize,
    /// The weights' type.
    #[arg(long)]
    dtype: Option<candle_core::DType>,
    /// A Llama model: a name on the Hugging Face hub, or a folder.
    #[arg(long)]
    model: Option<String>,
    #[arg(long)]
    text: Option<PathBuf>,
    #[arg(long)]
    calibration: Option<PathBuf>,
    /// Leave each single time, and the graphs, in this folder for `benches/peers`.
    #[arg(long)]
    record: Option<PathBuf>,
    /// `loading` passes this to a copy of the benchmark.
    #[arg(long, hide = true)]
    peak_of: Option<PathBuf>,
    /// Cargo passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> Result<()> {
    // SAFETY: this thread alone uses the GPU.
    unsafe { candle_sparse::models::allow_cuda_graphs() };
    let options = Options::parse();
    if let Some(path) = &options.peak_of {
        return loading::print_peak(path);
    }
    let device = if options.cpu { Device::Cpu } else { Device::cuda_if_available(0)? };
    let sets = InstructionSet::available();
    sets[options.skip_sets.min(sets.len() - 1)].scope(|| {
        println!("{}", support::describe(&device)?);
        options.tables.iter().try_for_each(|table| match table {
            Table::Layers => layers::print(&options, &device),
            Table::Quantized => quantized::print(&options, &device),
            Table::Convolutions => convolutions::print(&options, &device),
            Table::Experts => experts::print(&options, &device),
            Table::Packing => layers::print_packing(&options, &device),
            Table::Activations => activations::print(&options, &device),
            Table::Graphs => graphs::print(&options, &device),
            Table::Algebra => algebra::print(&options, &device),
            Table::Loading => loading::print(),
            Table::Memory => limits::print_memory(&options),
            Table::Scaling => limits::print_scaling(&options),
            Table::Rounding => rounding::print(&options),
            Table::Model => model::print(&options, &device),
            Table::Training => training::print(&options, &device),
            Table::Tracked => calibration::print_tracked(&options, &device),
            Table::Calibration => calibration::print(&device),
            #[cfg(feature = "cuda")]
            Table::Sweep => sweep::print(&options, &device),
        })
    })
}
