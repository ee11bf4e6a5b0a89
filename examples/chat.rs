//! Answers a question with a model from the hub, or from a folder that `prune` wrote.
//!
//! `cargo run --release --example chat -- [MODEL] [QUESTION]`

use candle_sparse::pipeline::{Generation, Generator, device, fetch};
use std::io::Write;

fn main() -> candle_core::Result<()> {
    let mut arguments = std::env::args().skip(1);
    let name = arguments.next().unwrap_or("HuggingFaceTB/SmolLM2-135M-Instruct".into());
    let question = arguments.next().unwrap_or("Why is the sky blue?".into());

    let model = Generator::load(fetch(name)?, &device("auto")?)?;
    for piece in model.answer(&question, &Generation::default().with_tokens(100))? {
        print!("{}", piece?);
        std::io::stdout().flush()?;
    }
    println!();
    Ok(())
}
