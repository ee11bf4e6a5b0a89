//! A thin vector layer: each kernel is written once over [`Lanes`], and compiled for each set.

#[cfg(target_arch = "x86_64")]
pub mod amx;
#[cfg(target_arch = "x86_64")]
pub mod avx2;
#[cfg(target_arch = "x86_64")]
pub mod avx512;
pub mod bytes;
#[cfg(target_arch = "aarch64")]
pub mod neon;
pub mod portable;

use crate::element::Element;
use std::cell::Cell;

pub const LANES: usize = 16;
/// A sum with this has the nearest whole number in its low bits.
pub const ROUNDER: f32 = 12_582_912.0;

/// An instruction set that this machine has: no other can be made.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct InstructionSet(pub(super) Set);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Set {
    #[cfg(target_arch = "x86_64")]
    Avx512,
    /// AVX-512 with the dot product of bytes.
    #[cfg(target_arch = "x86_64")]
    Avx512Vnni,
    /// That, and tiles.
    #[cfg(target_arch = "x86_64")]
    Amx,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    /// AVX2 with the dot product of bytes.
    #[cfg(target_arch = "x86_64")]
    AvxVnni,
    #[cfg(target_arch = "aarch64")]
    Neon,
    Portable,
}

thread_local! {
    static CHOSEN: Cell<InstructionSet> = Cell::new(InstructionSet::available()[0]);
}

impl InstructionSet {
    /// The first is the fastest.
    pub fn available() -> Vec<Self> {
        let sets = [
            #[cfg(target_arch = "x86_64")]
            amx::detected().then_some(Set::Amx),
            #[cfg(target_arch = "x86_64")]
            bytes::avx512::has_vnni().then_some(Set::Avx512Vnni),
            #[cfg(target_arch = "x86_64")]
            (avx512::detected() && !bytes::avx512::has_vnni()).then_some(Set::Avx512),
            #[cfg(target_arch = "x86_64")]
            (bytes::avx2::has_vnni() && !avx512::detected()).then_some(Set::AvxVnni),
            #[cfg(target_arch = "x86_64")]
            avx2::detected().then_some(Set::Avx2),
            // These two are never chosen where they come this late, and AVX2 keeps its place for the benchmarks.
            #[cfg(target_arch = "x86_64")]
            bytes::avx512::has_vnni().then_some(Set::Avx512),
            #[cfg(target_arch = "x86_64")]
            (bytes::avx2::has_vnni() && avx512::detected()).then_some(Set::AvxVnni),
            #[cfg(target_arch = "aarch64")]
            neon::detected().then_some(Set::Neon),
            Some(Set::Portable),
        ];
        sets.into_iter().flatten().map(Self).collect()
    }

    /// The set that this thread's products use.
    pub fn current() -> Self {
        CHOSEN.get()
    }

    /// Runs `body` with this thread's products on this set.
    pub fn scope<R>(self, body: impl FnOnce() -> R) -> R {
        let before = CHOSEN.replace(self);
        let result = body();
        CHOSEN.set(before);
        result
    }

    #[cfg(any(target_arch = "x86_64", feature = "pipeline"))]
    pub(crate) fn has_tiles(self) -> bool {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Set::Amx => true,
            _ => false,
        }
    }

    /// Whether it has AVX-512's dot products of integers.
    #[cfg(target_arch = "x86_64")]
    pub(super) fn has_wide_dots(self) -> bool {
        matches!(self.0, Set::Avx512Vnni | Set::Amx)
    }

    /// Whether a vector is one register.
    pub(crate) fn has_wide_floats(self) -> bool {
        self.registers() >= 32
    }

    pub(super) fn registers(self) -> usize {
        vectorized!(self, V => V::REGISTERS)
    }
}

/// Evaluates an expression with a type name bound to the set's [`Lanes`], compiled for that set.
/// Whatever it calls must be `#[inline(always)]` to be compiled so too.
macro_rules! vectorized {
    ($set:expr, $lanes:ident => $body:expr) => {{
        use $crate::cpu::simd::{self, Set};
        let set: simd::InstructionSet = $set;
        match set.0 {
            #[cfg(target_arch = "x86_64")]
            Set::Avx512 | Set::Avx512Vnni | Set::Amx => simd::vectorized!(@on avx512::Avx512, $lanes => $body),
            #[cfg(target_arch = "x86_64")]
            Set::Avx2 | Set::AvxVnni => simd::vectorized!(@on avx2::Avx2, $lanes => $body),
            #[cfg(target_arch = "aarch64")]
            Set::Neon => simd::vectorized!(@on neon::Neon, $lanes => $body),
            Set::Portable => {
                type $lanes = simd::portable::Portable;
                $body
            }
        }
    }};
    (@on $module:ident::$type:ident, $lanes:ident => $body:expr) => {{
        type $lanes = simd::$module::$type;
        let body = simd::identity(#[inline(always)] || $body);
        // SAFETY: an `InstructionSet` exists only for a set that was detected.
        unsafe { simd::$module::enabled(body) }
    }};
}
pub(super) use vectorized;

/// Stable Rust allows an attribute on a closure only where it is an argument.
#[inline(always)]
pub(super) fn identity<R, F: FnOnce() -> R>(closure: F) -> F {
    closure
}

/// Sixteen f32 values in registers. What a set does not provide goes through an array.
///
/// # Safety
/// Every method needs its instruction set. Pointers need no alignment beyond their type's, and must
/// be valid for sixteen items unless the method says otherwise.
pub trait Lanes: Copy {
    /// How many of these the register file holds.
    const REGISTERS: usize;
    /// Whether `f32::mul_add` is one instruction.
    const HAS_FMA: bool = true;

    unsafe fn splat(value: f32) -> Self;
    unsafe fn load<T: Element>(from: *const T) -> Self;
    unsafe fn store(self, to: *mut f32);
    unsafe fn add(self, other: Self) -> Self;
    unsafe fn mul(self, other: Self) -> Self;
    /// Where `self` is NaN, `other`.
    unsafe fn max(self, other: Self) -> Self;
    /// `self + a × b`.
    unsafe fn add_product(self, a: Self, b: Self) -> Self;
    unsafe fn sum(self) -> f32;
    /// Spreads the first values of `from` over the lanes whose bit is set; the others are zero.
    unsafe fn expand<T: Element>(mask: u16, from: *const T) -> Self;

    /// Reads one value only.
    #[inline(always)]
    unsafe fn splat_from<T: Element>(from: *const T) -> Self {
        // SAFETY: the caller's.
        unsafe { Self::splat((*from).widen()) }
    }

    #[inline(always)]
    unsafe fn to_array(self) -> [f32; LANES] {
        let mut array = [0.0; LANES];
        // SAFETY: the array has room for all lanes.
        unsafe { self.store(array.as_mut_ptr()) };
        array
    }

    /// The lowest byte of each lane's bits.
    #[inline(always)]
    unsafe fn low_bytes(self) -> [u8; LANES] {
        // SAFETY: the caller's.
        unsafe { self.to_array() }.map(|value| value.to_bits() as u8)
    }

    /// The largest magnitude, or NaN if there is one.
    #[inline(always)]
    unsafe fn peak(self) -> f32 {
        // SAFETY: the caller's. As whole numbers the bits are in the order of the magnitudes, with NaN last.
        f32::from_bits(
            unsafe { self.to_array() }
                .into_iter()
                .fold(0, |most, own| most.max(own.abs().to_bits())),
        )
    }

    /// Reads only `count` values, at most sixteen. The other lanes are zero.
    #[inline(always)]
    unsafe fn load_first(from: *const f32, count: usize) -> Self {
        let mut array = [0f32; LANES];
        // SAFETY: the caller's, and the array holds all lanes.
        unsafe {
            if count == LANES {
                return Self::load(from);
            }
            from.copy_to_nonoverlapping(array.as_mut_ptr(), count);
            Self::load(array.as_ptr())
        }
    }

    /// As `load_first`, for every other value. It reads none after the last of them, and `count` is not zero.
    #[inline(always)]
    unsafe fn load_evens(from: *const f32, count: usize) -> Self {
        // SAFETY: the caller's.
        unsafe {
            let array: [f32; LANES] =
                std::array::from_fn(|i| if i < count { *from.add(2 * i) } else { 0.0 });
            Self::load(array.as_ptr())
        }
    }

    /// Writes only `count` values, at most sixteen.
    #[inline(always)]
    unsafe fn store_first(self, to: *mut f32, count: usize) {
        // SAFETY: the caller's.
        unsafe {
            if count == LANES {
                return self.store(to);
            }
            to.copy_from_nonoverlapping(self.to_array().as_ptr(), count);
        }
    }

    /// `table[indices[lane]]`, where each index is below 2^31 and inside the table.
    #[inline(always)]
    unsafe fn gather(table: *const f32, indices: *const u32) -> Self {
        // SAFETY: the caller's.
        unsafe {
            let array: [f32; LANES] = std::array::from_fn(|i| *table.add(*indices.add(i) as usize));
            Self::load(array.as_ptr())
        }
    }

    /// Moves `at` on by one step after another, and fills `HEIGHT` lanes from where each one leads.
    #[inline(always)]
    unsafe fn walk<const HEIGHT: usize>(at: &mut *const f32, steps: *const u8) -> Self {
        let mut array = [0f32; LANES];
        // SAFETY: the caller's.
        unsafe {
            for (step, lanes) in array.as_chunks_mut::<HEIGHT>().0.iter_mut().enumerate() {
                *at = at.add(usize::from(*steps.add(step)));
                *lanes = [**at; HEIGHT];
            }
            Self::load(array.as_ptr())
        }
    }

    #[inline(always)]
    unsafe fn transpose(rows: [Self; LANES]) -> [Self; LANES] {
        let (mut columns, mut result) = ([[0f32; LANES]; LANES], rows);
        // SAFETY: each array holds all lanes.
        unsafe {
            for (row, vector) in rows.iter().enumerate() {
                for (column, value) in columns.iter_mut().zip(vector.to_array()) {
                    column[row] = value;
                }
            }
            for (vector, column) in result.iter_mut().zip(&columns) {
                *vector = Self::load(column.as_ptr());
            }
        }
        result
    }

    /// Bit `i` says whether `keys[i] >= lowest`, which is above `i32::MIN`.
    #[inline(always)]
    unsafe fn at_least(keys: &[i32; LANES], lowest: i32) -> u16 {
        keys.iter().enumerate().fold(0, |bits, (i, &key)| bits | u16::from(key >= lowest) << i)
    }

    /// Bit `c` of result `r` is bit `r` of `columns[c]`.
    #[inline(always)]
    unsafe fn transpose_bits(columns: &[u16; 64]) -> [u64; LANES] {
        let mut rows = [0; LANES];
        for (group, four) in columns.as_chunks::<4>().0.iter().enumerate() {
            let word = four.iter().rev().fold(0, |word, &mask| word << 16 | u64::from(mask));
            for (row, bits) in rows.iter_mut().enumerate() {
                // The product lines the four bits, sixteen apart, up at its top.
                let four_bits =
                    (word >> row & 0x0001_0001_0001_0001).wrapping_mul(0x1000_2000_4000_8000);
                *bits |= four_bits >> 60 << (4 * group);
            }
        }
        rows
    }
}

/// Asks for a cache line. The address need not be valid.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction, and it never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// As `prefetch`, into the second cache only.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub fn prefetch_far<T>(address: *const T) {
    // SAFETY: as above.
    unsafe { std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast()) }
}
