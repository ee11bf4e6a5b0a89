//! The tiles' instructions. As assembly, since Rust's intrinsics are unstable.
//!
//! SAFETY, for every block here: [`Tiles`] exists only while they are configured, and the callers give the memory.
#![allow(unsafe_op_in_unsafe_fn)]

use super::enabled;
use std::arch::{asm, x86_64::__cpuid_count};
use std::sync::LazyLock;

/// Whether the processor has tiles of int8 and bf16, and the system lets this process use them.
pub fn are_granted() -> bool {
    static IS_GRANTED: LazyLock<bool> = LazyLock::new(|| {
        const FEATURES: u32 = 1 << 22 | 1 << 24 | 1 << 25;
        cfg!(target_os = "linux") && __cpuid_count(7, 0).edx & FEATURES == FEATURES && request()
    });
    *IS_GRANTED
}

/// Linux saves the tiles only for a process that has asked: `arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)`.
fn request() -> bool {
    let mut result = 158isize;
    // SAFETY: the call touches no memory of ours.
    unsafe {
        asm!("syscall", inout("rax") result, in("rdi") 0x1023usize, in("rsi") 18usize, out("rcx") _, out("r11") _, options(nostack));
    }
    result == 0
}

/// This thread's tiles. Dropping it releases them, so that a switch of threads need not save 8 kB.
pub struct Tiles(());

impl Drop for Tiles {
    fn drop(&mut self) {
        // SAFETY: see above.
        unsafe { asm!("tilerelease", options(nostack, nomem, preserves_flags)) }
    }
}

impl Tiles {
    /// Runs `body`, compiled for the processors that have tiles.
    ///
    /// # Safety
    /// [`super::detected`] holds.
    #[inline(always)]
    pub unsafe fn with<R>(body: impl FnOnce(&Self) -> R) -> R {
        static SHAPES: [u8; 64] = {
            let (mut bytes, mut tile) = ([0; 64], 0);
            bytes[0] = 1;
            while tile < 8 {
                (bytes[16 + 2 * tile], bytes[48 + tile]) = (64, 16);
                tile += 1;
            }
            bytes
        };
        asm!("ldtilecfg [{}]", in(reg) &SHAPES, options(nostack, readonly, preserves_flags));
        let tiles = Self(());
        enabled(
            #[inline(always)]
            || body(&tiles),
        )
    }

    /// Clears the first four, which hold a square of sums.
    #[inline(always)]
    pub unsafe fn zero_sums(&self) {
        asm!(
            "tilezero tmm0",
            "tilezero tmm1",
            "tilezero tmm2",
            "tilezero tmm3",
            options(nostack, nomem, preserves_flags)
        );
    }

    #[inline(always)]
    pub unsafe fn load<const T: u8>(&self, from: *const u8, stride: usize) {
        asm!("tileloadd tmm{}, [{} + {}]", const T, in(reg) from, in(reg) stride, options(nostack, readonly, preserves_flags));
    }

    /// As `load`, for what should not push other lines out of the first cache.
    #[inline(always)]
    pub unsafe fn stream<const T: u8>(&self, from: *const u8, stride: usize) {
        asm!("tileloaddt1 tmm{}, [{} + {}]", const T, in(reg) from, in(reg) stride, options(nostack, readonly, preserves_flags));
    }

    #[inline(always)]
    unsafe fn store<const T: u8>(&self, to: *mut u8, stride: usize) {
        asm!("tilestored [{} + {}], tmm{}", in(reg) to, in(reg) stride, const T, options(nostack, preserves_flags));
    }

    /// Stores the first four as `[32][32]`.
    #[inline(always)]
    pub unsafe fn store_sums(&self, to: *mut u8, stride: usize) {
        self.store::<0>(to, stride);
        self.store::<1>(to.add(64), stride);
        self.store::<2>(to.add(16 * stride), stride);
        self.store::<3>(to.add(16 * stride + 64), stride);
    }

    /// Adds to the sums `[16][16]` the product of `[16][32]` and `[16 pairs][16][2]`, both in bf16.
    #[inline(always)]
    pub unsafe fn dot_halves<const SUMS: u8, const A: u8, const B: u8>(&self) {
        asm!("tdpbf16ps tmm{}, tmm{}, tmm{}", const SUMS, const A, const B, options(nostack, nomem, preserves_flags));
    }

    /// Adds to the sums `[16][16]` the product of unsigned bytes `[16][64]` and signed ones `[16 steps][16][4]`.
    #[inline(always)]
    pub unsafe fn dot_bytes<const SUMS: u8, const A: u8, const B: u8>(&self) {
        asm!("tdpbusd tmm{}, tmm{}, tmm{}", const SUMS, const A, const B, options(nostack, nomem, preserves_flags));
    }
}
