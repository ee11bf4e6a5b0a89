//! What the command does with a model's folder, as calls. It needs the feature `pipeline`.
//!
//! A setting has the name of the command's flag, by which errors call it: `with_calibration` is `--calibration`.
//!
//! ```no_run
//! use candle_sparse::pipeline::{Compression, Generator, Recipe, device, fetch};
//!
//! let (folder, device) = (fetch("HuggingFaceTB/SmolLM2-135M-Instruct")?, device("auto")?);
//! let recipe = Recipe::default().with_values(candle_sparse::Precision::Int4);
//! let result = Compression::new(recipe).run(folder, "small", &device, |event| eprintln!("{event:?}"))?;
//! println!("{:?}", result.agreement());
//! Generator::load("small", &device)?.chat("Why is the sky blue?", &Default::default(), |piece| print!("{piece}"))?;
//! # Ok::<(), candle_core::Error>(())
//! ```

mod adoption;
mod agreement;
mod bench;
mod calibration;
mod choosing;
mod compression;
mod convert;
mod devices;
mod distillation;
mod embedding;
mod evaluation;
mod event;
mod general;
mod generation;
mod generator;
mod hub;
mod lines;
mod macros;
mod ranking;
mod recipe;
mod removing;
mod retrieval;
mod screening;
mod speed;
mod task;
mod vectors;
mod windows;
mod writing;

pub use crate::models::pruner::removal::Removal;
pub use adoption::Adoption;
pub use agreement::Agreement;
pub use bench::{Benchmark, LayerTimes};
pub use choosing::Trial;
pub use compression::{Compressed, CompressedLayer, Compression};
pub use convert::{convert, is_matrix_file};
pub use devices::{activation_dtype, device};
pub use distillation::{Distillation, Recovered};
pub use embedding::{Embedded, Embedding};
pub use evaluation::{Evaluation, Perplexity};
pub use event::Event;
pub use general::GeneralText;
pub use generation::Generation;
pub use generator::{Generator, Pieces};
pub use hub::{fetch, fetch_with};
pub use lines::Lines;
pub use ranking::{Ranked, RankedText, Ranking};
pub use recipe::{Recipe, Rule};
pub use removing::Removed;
pub use retrieval::Retrieval;
pub use speed::ModelTimes;
pub use task::Task;
