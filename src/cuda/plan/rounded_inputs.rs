//! Launches `kernels/rounded_inputs.cu`.

use crate::cuda::dense::Operands;
use crate::cuda::gpu::{Gpu, Grid, Source, shared_layout, source};
use crate::cuda::memory::Buffer;
use crate::cuda::tiles::Tiles;
use candle_core::Result;

static KERNELS: Source = source!("rounded_inputs");
const CHUNK_COLS: usize = 256;
/// Fewer tokens wait for memory, and so stay exact.
pub const LEAST_INTEGER_TOKENS: usize = 128;

/// Whether int8 tiles may take x in int8.
pub fn allows_integers(tiles: &Tiles, tokens: usize) -> bool {
    const MOST_CHUNKS: usize = 512;
    tokens >= LEAST_INTEGER_TOKENS && tiles.view.cols as usize <= MOST_CHUNKS * CHUNK_COLS
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct TokenScales {
    last: u64,
    ratios: u64,
    pitch: u32,
}
shared_layout!(TokenScales, 24, last: 0, ratios: 8, pitch: 16);

/// x in the kind of bytes that the tiles have.
pub struct RoundedInputs {
    /// With each two bytes as one value.
    pub x: Operands,
    pub scales: TokenScales,
    _memory: Buffer,
}

impl RoundedInputs {
    /// Scales follow the last token for as far as a job of this `height` reads.
    ///
    /// # Safety
    /// The operands fit the tiles, which have regular bytes. Those of int8 allow integers.
    pub unsafe fn new(gpu: &Gpu, tiles: &Tiles, io: &Operands, height: usize) -> Result<Self> {
        let (tokens, pieces) = (io.tokens as usize, 2 * io.stride.div_ceil(32));
        let (value_bytes, pitch) =
            (16 * tokens * pieces as usize, (tokens + height).next_multiple_of(32));
        let chunks = if tiles.format.is_regular_int8() {
            (io.stride as usize).div_ceil(CHUNK_COLS)
        } else {
            1
        };
        let memory = gpu.buffer(value_bytes + 4 * chunks * pitch)?;
        let last = memory.at + value_bytes as u64;
        let scales = TokenScales { last, ratios: last + 4 * pitch as u64, pitch: pitch as u32 };
        let threads = (pieces as usize / 2).next_multiple_of(32).min(1024);
        let together = (256 / threads).max(1);
        let grid = Grid::new([tokens.div_ceil(together), 1], [threads, together, 1]);
        let name = format!("round_{:?}_{}", tiles.format, tiles.float.name());
        // SAFETY: the caller vouches for x, and the rest was just sized.
        unsafe {
            gpu.launch(
                &KERNELS,
                name,
                Grid { starts_early: true, ..grid },
                &[io, &memory.at, &pieces, &scales],
            )
        }?;
        let x = Operands { x: memory.at, stride: 8 * pieces, input_scales: 0, ..*io };
        Ok(Self { x, scales, _memory: memory })
    }
}
