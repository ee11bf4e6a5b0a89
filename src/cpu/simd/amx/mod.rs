//! The eight tile registers of AMX, each 16 rows of 64 bytes.

#[cfg_attr(emulated_tiles, path = "emulated.rs")]
mod registers;

pub use registers::Tiles;

/// The bytes of a tile.
pub const TILE: usize = 1024;

/// Whether the tiles can be used, and the vector instructions that their kernels take too.
pub fn detected() -> bool {
    super::bytes::avx512::has_vnni()
        && is_x86_feature_detected!("avx512bf16")
        && registers::are_granted()
}

#[target_feature(
    enable = "avx512bf16,avx512dq,avx512vnni,avx512f,avx512bw,avx2,fma,f16c,bmi1,bmi2,popcnt"
)]
fn enabled<R>(body: impl FnOnce() -> R) -> R {
    body()
}
