//! Runs a real model whose layers skip their smallest inputs, at several levels.

mod support;

use anyhow::Result;
use candle_sparse::models::Llama;
use candle_sparse::nn::with_sparse_inputs;
use clap::Parser;

#[derive(Parser)]
struct Options {
    #[command(flatten)]
    model: support::ModelOptions,
    /// The shares of each token's inputs to keep.
    #[arg(long, value_delimiter = ',', default_value = "0.75,0.6,0.5,0.4,0.25")]
    keep: Vec<f64>,
}

fn main() -> Result<()> {
    let options = Options::parse();
    let source = options.model.open()?;
    println!("{:>6} {:>10} {:>12}", "kept", "tokens/s", "perplexity");
    for ratio in std::iter::once(None).chain(options.keep.into_iter().map(Some)) {
        let vb =
            with_sparse_inputs(source.vb.clone(), |name| ratio.filter(|_| name.contains("layers")));
        let model = Llama::load(vb, &source.config)?.with_cuda_graphs();
        let name = ratio.map_or("dense".into(), |ratio| format!("{:.0}%", 100.0 * ratio));
        println!(
            "{name:>6} {:>10.1} {:>12.1}",
            source.tokens_a_second(&model)?,
            source.perplexity(&model)?
        );
    }
    Ok(())
}
