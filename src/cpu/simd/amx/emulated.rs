//! `registers.rs` in plain Rust. With `--cfg emulated_tiles` it takes that file's place,
//! so that the kernels on tiles are tested on processors that have only AVX-512's bf16.
//!
//! SAFETY, for every block here: the callers give the memory.
#![allow(unsafe_op_in_unsafe_fn)]

use super::enabled;
use half::bf16;
use std::cell::Cell;

/// `[16 rows][16 words][4 bytes]`.
type Tile = [[[u8; 4]; 16]; 16];

pub fn are_granted() -> bool {
    true
}

pub struct Tiles([Cell<Tile>; 8]);

impl Tiles {
    #[inline(always)]
    pub unsafe fn with<R>(body: impl FnOnce(&Self) -> R) -> R {
        let tiles = Self(Default::default());
        enabled(
            #[inline(always)]
            || body(&tiles),
        )
    }

    pub unsafe fn zero_sums(&self) {
        self.0[..4].iter().for_each(|tile| tile.set(Tile::default()));
    }

    pub unsafe fn load<const T: u8>(&self, from: *const u8, stride: usize) {
        self.0[usize::from(T)].set(std::array::from_fn(|row| *from.add(row * stride).cast()));
    }

    pub unsafe fn stream<const T: u8>(&self, from: *const u8, stride: usize) {
        self.load::<T>(from, stride);
    }

    pub unsafe fn store_sums(&self, to: *mut u8, stride: usize) {
        for (index, tile) in self.0[..4].iter().enumerate() {
            for (row, words) in tile.get().into_iter().enumerate() {
                *to.add((index / 2 * 16 + row) * stride + index % 2 * 64).cast() = words;
            }
        }
    }

    /// `add` takes a sum and a word of each operand.
    fn dot(&self, tiles: [u8; 3], add: impl Fn([[u8; 4]; 3]) -> [u8; 4]) {
        let [mut sums, left, right] = tiles.map(|tile| self.0[usize::from(tile)].get());
        for (sums, left) in sums.iter_mut().zip(left) {
            for (a, right) in left.into_iter().zip(right) {
                sums.iter_mut().zip(right).for_each(|(sum, b)| *sum = add([*sum, a, b]));
            }
        }
        self.0[usize::from(tiles[0])].set(sums);
    }

    pub unsafe fn dot_halves<const SUMS: u8, const A: u8, const B: u8>(&self) {
        self.dot([SUMS, A, B], |[sum, a, b]| {
            let [a, b] = [a, b].map(|word| bytemuck::cast::<_, [bf16; 2]>(word).map(bf16::to_f32));
            (f32::from_le_bytes(sum) + a[0] * b[0] + a[1] * b[1]).to_le_bytes()
        });
    }

    pub unsafe fn dot_bytes<const SUMS: u8, const A: u8, const B: u8>(&self) {
        self.dot([SUMS, A, B], |[sum, a, b]| {
            let products = a.into_iter().zip(b).map(|(a, b)| i32::from(a) * i32::from(b as i8));
            i32::from_le_bytes(sum).wrapping_add(products.sum()).to_le_bytes()
        });
    }
}
