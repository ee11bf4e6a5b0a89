//! The rounded tokens of a product, in the panels that its kernel reads.
//!
//! ```text
//! a panel   levels  [columns / unit][width][unit]    grids  [chunk][width]
//! ```
//!
//! A token's panel is known only when all are rounded. So they are rounded into rows first, which reads the floats once.

use super::rounding::{Grid, RoundedRows, Rounding};
use crate::cpu::panels::{GemmArgs, Scratch};
use crate::cpu::simd::bytes::VECTOR;
use crate::cpu::simd::{LANES, Lanes, bytes::on_bytes, vectorized};
use crate::cpu::threads::{self, Shared};
use std::ops::Range;

const WIDEST_PANEL: usize = 16;

/// Its padding holds stale bytes: those columns meet weights of zero, and those tokens' sums are not stored.
pub struct Panel {
    pub tokens: [u16; WIDEST_PANEL],
    pub count: usize,
    pub width: usize,
    /// Whether each token has one grid.
    pub is_even: bool,
    pub levels: Shared<u8>,
    pub grids: Shared<Grid>,
}

impl Panel {
    #[inline(always)]
    pub fn tokens(&self) -> impl Iterator<Item = usize> {
        self.tokens[..self.count].iter().map(|&token| token.into())
    }
}

pub struct Inputs {
    pub panels: Vec<Panel>,
    _memory: Scratch,
}

/// Calls `each` with every index below `count`, on the threads.
fn in_tasks(count: usize, cycles: usize, each: impl Fn(Range<usize>) + Sync) {
    let step = threads::items_per_task(count, cycles);
    threads::run(count.div_ceil(step), |task| each(task * step..count.min((task + 1) * step)));
}

impl Inputs {
    /// Tokens are cut into panels of the last of the rising `widths`, and the rest goes into the narrowest that holds it.
    /// `unit` levels of a token lie together: 4, 16 or 64.
    ///
    /// Even tokens get panels of their own, so that no token's result depends on the others.
    pub fn new(args: &GemmArgs, rounding: &Rounding, widths: &[usize], unit: usize) -> Self {
        let (widest, chunks) = (widths[widths.len() - 1], args.cols.div_ceil(rounding.chunk));
        let stride = (chunks * rounding.chunk).next_multiple_of(VECTOR);
        let bytes_of = |tokens: usize| {
            (tokens * (stride + chunks * size_of::<Grid>())).next_multiple_of(VECTOR)
        };
        let all_panels = (args.tokens.div_ceil(widest) + 1) * bytes_of(widest);
        let mut memory = Scratch::for_inputs((all_panels + bytes_of(args.tokens)) / 4);
        let (start, mut are_even) =
            (memory.floats().as_mut_ptr().cast::<u8>(), vec![false; args.tokens]);
        let rows = RoundedRows {
            levels: Shared::new(start.wrapping_add(all_panels)),
            stride,
            grids: Shared::new(start.wrapping_add(all_panels + args.tokens * stride).cast()),
            chunks,
            are_even: Shared::new(are_even.as_mut_ptr()),
        };
        in_tasks(args.tokens, args.cols / 3, |tokens| {
            // SAFETY: the memory has room for all rows, and each task has tokens of its own.
            on_bytes!(args.set, B => unsafe { rounding.round::<B>(args, tokens, &rows) })
        });
        let mut panels = Vec::new();
        for is_even in [true, false] {
            let mut left = (0..args.tokens).filter(|&token| are_even[token] == is_even).peekable();
            while left.peek().is_some() {
                let mut tokens = [0; WIDEST_PANEL];
                let places = tokens[..widest].iter_mut().zip(&mut left);
                let count = places.map(|(place, token)| *place = token as u16).count();
                let width = widths[widths.partition_point(|&width| width < count)];
                let levels = Shared::new(start.wrapping_add(panels.len() * bytes_of(widest)));
                let grids = Shared::new(levels.at(width * stride).cast());
                panels.push(Panel { tokens, count, width, is_even, levels, grids });
            }
        }
        in_tasks(panels.len(), widest * args.cols / 16, |own| {
            for panel in &panels[own] {
                // SAFETY: the memory has room for the panel, which no other task has.
                unsafe { panel.fill(args, &rows, unit) }
            }
        });
        Self { panels, _memory: memory }
    }
}

impl Panel {
    unsafe fn fill(&self, args: &GemmArgs, rows: &RoundedRows, unit: usize) {
        for chunk in 0..if self.is_even { 1 } else { rows.chunks } {
            // SAFETY: the caller's.
            unsafe {
                let grids =
                    std::slice::from_raw_parts_mut(self.grids.at(chunk * self.width), self.width);
                grids[self.count..].fill(Grid::default());
                for (grid, token) in grids.iter_mut().zip(self.tokens()) {
                    *grid = *rows.grids.at(token * rows.chunks + chunk);
                }
            }
        }
        // SAFETY: the caller's.
        vectorized!(args.set, V => unsafe {
            match unit {
                4 if self.width == LANES => self.transpose::<V>(rows),
                4 => self.copy::<4>(rows),
                16 => self.copy::<16>(rows),
                _ => self.copy::<VECTOR>(rows),
            }
        })
    }

    #[inline(always)]
    unsafe fn copy<const UNIT: usize>(&self, rows: &RoundedRows) {
        let (from, stride, to, width) = (rows.levels, rows.stride, self.levels, self.width);
        for first in (0..stride).step_by(VECTOR) {
            for (place, token) in self.tokens().enumerate() {
                for at in (0..VECTOR / UNIT).map(|piece| first + piece * UNIT) {
                    let (from, to) =
                        (from.at(token * stride + at), to.at(at * width + place * UNIT));
                    // SAFETY: the caller's.
                    unsafe { to.copy_from_nonoverlapping(from, UNIT) }
                }
            }
        }
    }

    /// As `copy` in fours, for sixteen places. Those with no token repeat token 0.
    #[inline(always)]
    unsafe fn transpose<V: Lanes>(&self, rows: &RoundedRows) {
        let starts = self.tokens.map(|token| rows.levels.at(usize::from(token) * rows.stride));
        for first in (0..rows.stride).step_by(VECTOR) {
            // SAFETY: the caller's.
            unsafe {
                let mut block = [V::splat(0.0); LANES];
                for (vector, start) in block.iter_mut().zip(starts) {
                    *vector = V::load(start.add(first).cast::<f32>());
                }
                for (step, vector) in V::transpose(block).into_iter().enumerate() {
                    vector.store(self.levels.at(first * LANES + step * VECTOR).cast());
                }
            }
        }
    }
}
