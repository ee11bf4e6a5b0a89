//! Regular layouts have a fixed number of slots in each group of columns. Where a mask has fewer
//! entries, the lowest free columns fill the group up: these are its holes.

use super::{Mask, padded_to};
use rayon::prelude::*;

/// `n` slots in every `m` columns, where `m` divides 32.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Slots {
    pub n: u32,
    pub m: u32,
}

impl Slots {
    pub const ALL: Self = Self { n: 32, m: 32 };
    pub const TWO_FOUR: Self = Self { n: 2, m: 4 };

    /// The slots among 32 columns. A group with too many entries keeps them all.
    #[inline]
    pub fn around(self, entries: u32) -> u32 {
        if self.n == self.m {
            return u32::MAX;
        }
        let group = |at: u32| padded_to(entries >> at & ((1 << self.m) - 1), self.n) << at;
        (0..32 / self.m).fold(0, |slots, index| slots | group(index * self.m))
    }

    /// The row-major places of the holes, unless the mask does not fit, or they would take much room.
    pub fn holes(self, mask: &Mask) -> Option<Vec<u32>> {
        let ((rows, cols), n, m) = (mask.dims(), self.n as usize, self.m as usize);
        let count = (rows * (cols / m * n + n.min(cols % m))).checked_sub(mask.count())?;
        if count > mask.count() / 64 + 16 || n < m && mask.fullest_group(self.m) > self.n {
            return None;
        }
        let in_row = |row: usize| {
            let mut holes = Vec::new();
            for index in 0..cols.div_ceil(32) {
                let entries = mask.word(row, index);
                super::visit_bits(
                    [u64::from(self.around(entries) & !entries)].into_iter(),
                    |bit| {
                        let column = 32 * index + bit;
                        holes.extend((column < cols).then_some((row * cols + column) as u32));
                    },
                );
            }
            holes
        };
        Some((0..if count > 0 { rows } else { 0 }).into_par_iter().flat_map_iter(in_row).collect())
    }
}
