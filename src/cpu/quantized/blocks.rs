//! The structure for a mask of whole blocks of 16 rows and 4 columns. One block is one step: a vector of a dot product.
//!
//! ```text
//! steps   [slab][kept block]                 u16: its first column, over four
//! levels  [slab][kept block][16 rows][4]
//! starts  [slab][chunk], and one more        the first kept block of each chunk of columns
//! ```

use super::values::{BLOCK, Levels};
use crate::cpu::simd::{LANES, bytes::VECTOR};
use crate::format::{Band, Rounded, visit_bits};
use rayon::prelude::*;

#[derive(Clone)]
pub struct Blocks {
    pub(super) steps: Vec<u16>,
    pub(super) starts: Vec<u32>,
    /// The columns that share an input's scale, and how many such chunks a row has.
    pub(super) chunk: usize,
    pub(super) chunks: usize,
    /// The row-major places in kept blocks that are no entries.
    pub holes: Vec<u32>,
    /// Whether its blocks make up whole ones of 32 rows and 64 columns, each of which is a pair of AMX's tiles.
    #[cfg(target_arch = "x86_64")]
    pub(super) is_tiled: bool,
}

impl Blocks {
    /// With the stream of levels, if the mask has this structure.
    pub fn new(matrix: &Rounded) -> Option<(Self, Vec<i8>)> {
        let (mask, (rows, cols)) = (matrix.mask(), matrix.dims());
        u16::try_from(cols / 4).ok()?;
        let rows_of = |slab: usize| slab * LANES..rows.min((slab + 1) * LANES);
        let kept_in = |slab: usize| {
            let mut steps = Vec::new();
            for word in 0..cols.div_ceil(BLOCK) {
                let any = rows_of(slab).fold(0, |any, row| any | mask.word(row, word));
                let own = (0..BLOCK / 4).filter(|step| any >> (4 * step) & 15 != 0);
                steps.extend(own.map(|step| (word * BLOCK / 4 + step) as u16));
            }
            steps
        };
        let kept: Vec<_> = (0..rows.div_ceil(LANES)).into_par_iter().map(kept_in).collect();
        let columns_of = |step: u16| 4 * usize::from(step)..cols.min(4 * usize::from(step) + 4);
        let size_of = |(slab, steps): (usize, &Vec<u16>)| {
            rows_of(slab).len() * steps.iter().map(|&step| columns_of(step).len()).sum::<usize>()
        };
        if kept.iter().enumerate().map(size_of).sum::<usize>()
            > mask.count() + mask.count() / 64 + 16
        {
            return None;
        }
        let pack = |(slab, steps): (usize, &Vec<u16>)| {
            let (mut levels, mut holes) = (vec![0; steps.len() * VECTOR], Vec::new());
            for (vector, columns) in
                levels.chunks_mut(VECTOR).zip(steps.iter().map(|&step| columns_of(step)))
            {
                for (four, row) in vector.chunks_mut(4).zip(rows_of(slab)) {
                    four[..columns.len()]
                        .copy_from_slice(&matrix.levels()[row * cols..][columns.clone()]);
                    let free = !mask.word(row, columns.start / BLOCK) >> (columns.start % BLOCK);
                    visit_bits([u64::from(free) & ((1 << columns.len()) - 1)].into_iter(), |bit| {
                        holes.push((row * cols + columns.start + bit) as u32)
                    });
                }
            }
            (levels, holes)
        };
        let (levels, holes): (Vec<_>, Vec<_>) = kept.par_iter().enumerate().map(pack).unzip();
        // A chunk has about sixteen steps, which outweigh the scaling of their sums.
        let most = if 5 * mask.count() > 2 * rows * cols { 128 } else { 256 };
        let chunk = if matrix.groups() == 1 {
            most
        } else {
            most.min(1 << matrix.scales().group.trailing_zeros())
        };
        let (chunks, mut starts, mut before) = (cols.div_ceil(chunk), Vec::new(), 0);
        for steps in &kept {
            let earlier =
                |index| steps.partition_point(|&step| 4 * usize::from(step) < index * chunk);
            starts.extend((0..chunks).map(|index| (before + earlier(index)) as u32));
            before += steps.len();
        }
        starts.push(before as u32);
        Some((
            Self {
                #[cfg(target_arch = "x86_64")]
                is_tiled: kept.chunks(2).all(|pair| {
                    let is_tile = |steps: &[u16]| {
                        steps[0].is_multiple_of(16) && steps.get(15) == Some(&(steps[0] + 15))
                    };
                    pair[0] == pair[pair.len() - 1] && pair[0].chunks(16).all(is_tile)
                }),
                steps: kept.concat(),
                starts,
                chunk,
                chunks,
                holes: holes.concat(),
            },
            levels.concat(),
        ))
    }

    /// The index of a slab's first kept block.
    #[inline(always)]
    pub fn start(&self, slab: usize) -> usize {
        self.starts[(slab * self.chunks).min(self.starts.len() - 1)] as usize
    }

    pub fn unpack(&self, levels: &Levels, slab: usize, band: &mut Band) {
        for index in self.start(slab)..self.start(slab + 1) {
            let left = 4 * usize::from(self.steps[index]);
            (0..VECTOR)
                .for_each(|at| band.set(at / 4, left + at % 4, levels.at(index * VECTOR + at)));
        }
    }

    pub fn size_in_bytes(&self) -> usize {
        size_of_val(&self.steps[..]) + size_of_val(&self.starts[..]) + size_of_val(&self.holes[..])
    }
}
