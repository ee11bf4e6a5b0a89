//! Checkpoints and matrix files. `docs/formats.md` describes them.

mod arrays;
mod checkpoint;
mod companions;
mod destination;
pub(crate) mod files;
mod inventory;
mod market;
mod matrix;
mod npy;
mod npz;
mod raw;
mod shard;
mod writer;

pub use arrays::Arrays;
pub use checkpoint::Checkpoint;
pub(crate) use checkpoint::refuse_quantised;
pub use inventory::StoredLayer;
pub use writer::CheckpointWriter;
