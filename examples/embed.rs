//! Finds the text that fits a query best, with a model from the hub, or from a folder that `prune` wrote.
//!
//! `cargo run --release --example embed -- [MODEL]`

use candle_sparse::models::Embedder;
use candle_sparse::pipeline::{device, fetch};

fn main() -> candle_core::Result<()> {
    let name = std::env::args().nth(1).unwrap_or("sentence-transformers/all-MiniLM-L6-v2".into());
    let embedder = Embedder::load(fetch(name)?, &device("auto")?)?;

    let texts =
        ["A cat sleeps on the sofa.", "The bridge opened in 1932.", "Knead the dough well."];
    let (query, vectors) = (embedder.embed(&["How is bread made?"])?, embedder.embed(&texts)?);
    let scores = vectors.matmul(&query.t()?)?.flatten_all()?.to_vec1::<f32>()?;
    for (score, text) in scores.into_iter().zip(texts) {
        println!("{score:6.3}  {text}");
    }
    Ok(())
}
