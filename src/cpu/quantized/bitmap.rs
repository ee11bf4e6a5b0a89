//! The structure for any other mask. A slab is expanded to dense steps before it is multiplied.
//!
//! ```text
//! used    [slab][block]      u8: bit s says whether step s holds any entry
//! masks   [slab][used step]  u64: bit 4r + c says whether row r holds column c of the step's four
//! levels  [slab][used step][the entries]
//! ```

use super::values::{BLOCK, LOOKAHEAD, Levels, nibbles};
use crate::cpu::simd::bytes::{Bytes, VECTOR};
use crate::cpu::simd::{LANES, prefetch};
use crate::format::{Band, Rounded, visit_bits};
use crate::precision::Bits;
use rayon::prelude::*;

const STEPS: usize = BLOCK / 4;

#[derive(Clone)]
pub struct Bitmap {
    used: Vec<u8>,
    masks: Vec<u64>,
    /// For each slab and one more: its first mask, and its first level.
    starts: Vec<[usize; 2]>,
    blocks: usize,
}

impl Bitmap {
    /// With the stream of levels.
    pub fn new(matrix: &Rounded) -> (Self, Vec<i8>) {
        let (slabs, blocks) = (matrix.dims().0.div_ceil(LANES), matrix.dims().1.div_ceil(BLOCK));
        let pack = |slab: usize| {
            let (mut used, mut masks, mut levels) = (vec![0u8; blocks], Vec::new(), Vec::new());
            for (block, used) in used.iter_mut().enumerate() {
                let words: [u32; LANES] =
                    std::array::from_fn(|row| matrix.mask().word(slab * LANES + row, block));
                for step in 0..STEPS {
                    let mask = words
                        .iter()
                        .rev()
                        .fold(0, |mask, word| mask << 4 | u64::from(word >> (4 * step) & 15));
                    *used |= u8::from(mask != 0) << step;
                    masks.extend((mask != 0).then_some(mask));
                    visit_bits([mask].into_iter(), |at| {
                        levels.push(
                            matrix.level(slab * LANES + at / 4, block * BLOCK + 4 * step + at % 4),
                        );
                    });
                }
            }
            (used, masks, levels)
        };
        let (used, (masks, levels)): (Vec<_>, (Vec<_>, Vec<_>)) = (0..slabs)
            .into_par_iter()
            .map(pack)
            .map(|(used, masks, levels)| (used, (masks, levels)))
            .unzip();
        let mut starts = vec![[0; 2]; slabs + 1];
        for slab in 0..slabs {
            starts[slab + 1] =
                [starts[slab][0] + masks[slab].len(), starts[slab][1] + levels[slab].len()];
        }
        (Self { used: used.concat(), masks: masks.concat(), starts, blocks }, levels.concat())
    }

    pub fn unpack(&self, levels: &Levels, slab: usize, band: &mut Band) {
        let [mut mask, mut level] = self.starts[slab];
        for (block, &used) in self.used[slab * self.blocks..][..self.blocks].iter().enumerate() {
            visit_bits([used.into()].into_iter(), |step| {
                visit_bits([self.masks[mask]].into_iter(), |at| {
                    band.set(at / 4, block * BLOCK + 4 * step + at % 4, levels.at(level));
                    level += 1;
                });
                mask += 1;
            });
        }
    }

    pub fn first_level(&self, slab: usize) -> usize {
        self.starts[slab.min(self.starts.len() - 1)][1]
    }

    /// Writes a slab's dense steps.
    ///
    /// # Safety
    /// `to` has room for them, and `spare` for four vectors more. `B`'s instruction set is there.
    #[inline(always)]
    pub unsafe fn expand<B: Bytes>(
        &self,
        levels: &Levels,
        slab: usize,
        to: *mut u8,
        spare: *mut u8,
    ) {
        let ([mask, first], end) = (self.starts[slab], self.starts[slab + 1][1]);
        let (mask, line) = (self.masks.as_ptr().wrapping_add(mask), levels.address(first));
        // SAFETY: the caller's. The masks count the levels, after which a whole vector follows.
        unsafe {
            let mut from = line.add(first % VECTOR);
            if levels.bits == Bits::Four {
                let skipped = first % (2 * VECTOR);
                for vector in 0..(skipped + end - first).div_ceil(VECTOR) {
                    prefetch(line.wrapping_add(vector / 2 * VECTOR + LOOKAHEAD));
                    nibbles(B::load(line.add(vector / 2 * VECTOR)), vector % 2)
                        .store(spare.add(vector * VECTOR));
                }
                from = spare.add(skipped);
            }
            let used = &self.used[slab * self.blocks..][..self.blocks];
            match B::expands_natively() {
                true => expand_blocks::<B, true>(used, mask, from, to),
                false => expand_blocks::<B, false>(used, mask, from, to),
            }
        }
    }

    pub fn size_in_bytes(&self) -> usize {
        self.used.len() + size_of_val(&self.masks[..]) + size_of_val(&self.starts[..])
    }
}

#[inline(always)]
unsafe fn expand_blocks<B: Bytes, const NATIVELY: bool>(
    used: &[u8],
    mut masks: *const u64,
    mut from: *const u8,
    mut to: *mut u8,
) {
    macro_rules! step {
        ($step:expr) => {{
            let mask = *masks;
            let weights =
                if NATIVELY { B::expand_natively(mask, from) } else { B::expand(mask, from) };
            weights.store(to.add($step * VECTOR));
            prefetch(from.wrapping_add(LOOKAHEAD));
            (from, masks) = (from.add(mask.count_ones() as usize), masks.add(1));
        }};
    }
    // SAFETY: the caller's.
    unsafe {
        for &(mut used) in used {
            prefetch(masks.wrapping_byte_add(LOOKAHEAD / 2));
            if used == u8::MAX {
                for step in 0..STEPS {
                    step!(step);
                }
            } else {
                to.write_bytes(0, STEPS * VECTOR);
                while used != 0 {
                    step!(used.trailing_zeros() as usize);
                    used &= used - 1;
                }
            }
            to = to.add(STEPS * VECTOR);
        }
    }
}
