//! The vector layer for whole numbers: each quantised kernel is written once over [`Bytes`].

#[cfg(target_arch = "x86_64")]
pub mod avx2;
#[cfg(target_arch = "x86_64")]
pub mod avx512;
#[cfg(target_arch = "aarch64")]
pub mod neon;
pub mod portable;

use super::Lanes;

/// The bytes of one vector.
pub const VECTOR: usize = 64;

/// Evaluates an expression with a type name bound to the set's [`Bytes`], as `vectorized!` does.
macro_rules! on_bytes {
    ($set:expr, $bytes:ident => $body:expr) => {{
        use $crate::cpu::simd::{self, Set, bytes};
        let set: simd::InstructionSet = $set;
        match set.0 {
            #[cfg(target_arch = "x86_64")]
            Set::Avx512Vnni | Set::Amx => {
                bytes::on_bytes!(@on bytes::avx512::with_vnni, bytes::avx512::Single<true>, $bytes => $body)
            }
            #[cfg(target_arch = "x86_64")]
            Set::Avx512 => {
                bytes::on_bytes!(@on simd::avx512::enabled, bytes::avx512::Single<false>, $bytes => $body)
            }
            #[cfg(target_arch = "x86_64")]
            Set::AvxVnni => {
                bytes::on_bytes!(@on bytes::avx2::with_vnni, bytes::avx2::Pair<true>, $bytes => $body)
            }
            #[cfg(target_arch = "x86_64")]
            Set::Avx2 => {
                bytes::on_bytes!(@on simd::avx2::enabled, bytes::avx2::Pair<false>, $bytes => $body)
            }
            #[cfg(target_arch = "aarch64")]
            Set::Neon if bytes::neon::detected() => {
                bytes::on_bytes!(@on bytes::neon::enabled, bytes::neon::Dot, $bytes => $body)
            }
            _ => {
                type $bytes = bytes::portable::Array;
                $body
            }
        }
    }};
    (@on $enabled:path, $type:ty, $bytes:ident => $body:expr) => {{
        type $bytes = $type;
        let body = simd::identity(#[inline(always)] || $body);
        // SAFETY: the set, and whatever else its arm needs, was detected.
        unsafe { $enabled(body) }
    }};
}
pub(in crate::cpu) use on_bytes;

/// Sixteen lanes in registers, each four bytes or one 32-bit sum. Four lanes are a quarter.
///
/// # Safety
/// As for [`Lanes`].
pub trait Bytes: Copy {
    type Floats: Lanes;
    /// Whether the register file holds the sums of two slabs and twelve tokens, or only of one and four.
    const IS_ROOMY: bool = false;
    /// The lowest level of an input.
    const LOWEST_INPUT: i32 = 0;
    /// Whether `dot` needs inputs of seven bits beside weights of eight.
    const SATURATES: bool = false;

    unsafe fn splat(word: i32) -> Self;
    unsafe fn load(from: *const u8) -> Self;
    /// Sixteen bytes, in the form that `shuffle` takes.
    unsafe fn load_quarter(from: *const u8) -> Self;
    unsafe fn store(self, to: *mut u8);
    /// Byte by byte.
    unsafe fn add_bytes(self, other: Self) -> Self;
    /// `byte >> shift & mask`, where the mask keeps only bits of that byte.
    unsafe fn field(self, shift: u32, mask: u8) -> Self;
    /// Each byte takes the one that `positions` names, of the sixteen from `load_quarter`.
    unsafe fn shuffle(self, positions: Self) -> Self;
    /// Adds to each lane the products of its four inputs and its four signed weights.
    unsafe fn dot(self, inputs: Self, weights: Self) -> Self;
    unsafe fn to_floats(self) -> Self::Floats;
    /// In each quarter, lane `l` of result `i` gets byte `4i + l` of each of the four.
    unsafe fn interleave(rows: [Self; 4]) -> [Self; 4];
    /// Spreads the first bytes of `from` over the places whose bit is set; the others are zero.
    unsafe fn expand(mask: u64, from: *const u8) -> Self;

    /// Whether `expand_natively` is there.
    #[inline(always)]
    fn expands_natively() -> bool {
        false
    }

    /// As `expand`, in one instruction.
    #[inline(always)]
    unsafe fn expand_natively(mask: u64, from: *const u8) -> Self {
        // SAFETY: the caller's.
        unsafe { Self::expand(mask, from) }
    }
}

/// For each mask of eight bits, the byte that each byte takes. One with its top bit set takes zero.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
static SOURCES: [[u8; 8]; 256] = {
    let mut table = [[0x80; 8]; 256];
    let mut at = 0;
    while at < 256 * 8 {
        let (mask, byte) = (at / 8, at % 8);
        if mask >> byte & 1 == 1 {
            table[mask][byte] = (mask & ((1 << byte) - 1)).count_ones() as u8;
        }
        at += 1;
    }
    table
};

/// For one quarter of `expand`: where its bytes start, and the positions that spread them.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[inline(always)]
fn expansion(mask: u64, quarter: usize) -> (usize, [u64; 2]) {
    let [low, high] = ((mask >> (16 * quarter)) as u16).to_le_bytes();
    let sources = |bits: u8| u64::from_le_bytes(SOURCES[usize::from(bits)]);
    let later = u64::from(low.count_ones()) * 0x0101_0101_0101_0101;
    (
        (mask & ((1 << (16 * quarter)) - 1)).count_ones() as usize,
        [sources(low), sources(high) + later],
    )
}
