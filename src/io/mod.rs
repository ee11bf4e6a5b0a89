//! Checkpoints and matrix files. `docs/formats.md` describes them.

mod arrays;
mod checkpoint;
pub(crate) mod companions;
mod destination;
pub(crate) mod files;
mod inventory;
mod market;
mod matrix;
mod npy;
mod npz;
pub(crate) mod output;
mod output_config;
mod pickle;
mod raw;
mod spool;
pub(crate) mod tensors;
pub(crate) mod tokenizer;
mod writer;

pub use arrays::Arrays;
pub use checkpoint::Checkpoint;
pub use inventory::StoredLayer;
pub use writer::CheckpointWriter;
