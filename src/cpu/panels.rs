//! The operands of a product, with x transposed so that a column's tokens lie side by side.
//!
//! ```text
//! x [tokens][cols]  ->  panel 0 [cols, padded to 64][width 0], panel 1 [...][width 1], ...
//! ```
//!
//! Padding columns are zero. Padding tokens repeat the last one, and their sums are not stored.

use super::simd::{InstructionSet, LANES, Lanes, vectorized};
use super::threads::{self, Shared};
use std::cell::Cell;
use std::ops::Range;

/// Layouts and panels pad their columns to a multiple of this.
pub const COLUMN_BLOCK: usize = 64;

/// `y = x Wᵀ + bias`, for at least one token, row and column.
#[derive(Clone, Copy)]
pub struct GemmArgs<'a> {
    pub set: InstructionSet,
    pub x: &'a [f32],
    pub tokens: usize,
    pub rows: usize,
    pub cols: usize,
    pub bias: Option<&'a [f32]>,
    /// Valid for `tokens × rows` writes.
    pub y: Shared<f32>,
}

impl GemmArgs<'_> {
    /// The bias of the sixteen rows from `row`, with zeros for what does not exist.
    ///
    /// # Safety
    /// The first row exists.
    #[inline(always)]
    pub unsafe fn bias_of<V: Lanes>(&self, row: usize) -> V {
        // SAFETY: the caller's.
        unsafe {
            match self.bias {
                Some(bias) => V::load_first(bias.as_ptr().add(row), LANES.min(self.rows - row)),
                None => V::splat(0.0),
            }
        }
    }

    /// Stores one token's sums for the sixteen rows from `row`, or for those that exist.
    ///
    /// # Safety
    /// The token and the first row exist, and no other task stores them.
    #[inline(always)]
    pub unsafe fn store<V: Lanes>(&self, token: usize, row: usize, mut sums: V) {
        let count = LANES.min(self.rows - row);
        // SAFETY: `count` rows exist, in the bias and in y.
        unsafe {
            if let Some(bias) = self.bias {
                sums = sums.add(V::load_first(bias.as_ptr().add(row), count));
            }
            sums.store_first(self.y.at(token * self.rows + row), count);
        }
    }

    /// Stores the sums of `rows`, which lie as `[rows, padded to 16][panel's width]`.
    ///
    /// # Safety
    /// As for `store`, and the width is a multiple of 16.
    #[inline(always)]
    pub unsafe fn store_transposed<V: Lanes>(
        &self,
        panel: &Panel,
        rows: Range<usize>,
        sums: *const f32,
    ) {
        for first in (0..panel.tokens.len()).step_by(LANES) {
            for row in rows.clone().step_by(LANES) {
                // SAFETY: the caller's.
                unsafe {
                    let mut block = [V::splat(0.0); LANES];
                    for (i, vector) in block.iter_mut().enumerate() {
                        *vector = V::load(sums.add((row - rows.start + i) * panel.width + first));
                    }
                    for (token, sums) in panel.tokens.clone().skip(first).zip(V::transpose(block)) {
                        self.store(token, row, sums);
                    }
                }
            }
        }
    }
}

#[derive(Clone, Copy, bytemuck::Zeroable, bytemuck::Pod)]
#[repr(C, align(64))]
pub struct Line(pub [f32; LANES]);

/// Aligned memory that a thread reuses from product to product. It holds stale numbers.
pub struct Scratch {
    lines: Vec<Line>,
    home: &'static std::thread::LocalKey<Cell<Vec<Line>>>,
}

thread_local! {
    static FOR_INPUTS: Cell<Vec<Line>> = const { Cell::new(Vec::new()) };
    static FOR_WEIGHTS: Cell<Vec<Line>> = const { Cell::new(Vec::new()) };
    static FOR_PATCHES: Cell<Vec<Line>> = const { Cell::new(Vec::new()) };
    static FOR_SUMS: Cell<Vec<Line>> = const { Cell::new(Vec::new()) };
}

impl Scratch {
    pub fn for_inputs(floats: usize) -> Self {
        Self::new(&FOR_INPUTS, floats)
    }

    pub fn for_weights(floats: usize) -> Self {
        Self::new(&FOR_WEIGHTS, floats)
    }

    pub fn for_patches(floats: usize) -> Self {
        Self::new(&FOR_PATCHES, floats)
    }

    pub fn for_sums(floats: usize) -> Self {
        let mut scratch = Self::new(&FOR_SUMS, floats);
        scratch.floats()[..floats].fill(0.0);
        scratch
    }

    fn new(home: &'static std::thread::LocalKey<Cell<Vec<Line>>>, floats: usize) -> Self {
        let mut lines = home.take();
        lines.resize(lines.len().max(floats.div_ceil(LANES)), Line([0.0; LANES]));
        Self { lines, home }
    }

    pub fn floats(&mut self) -> &mut [f32] {
        bytemuck::cast_slice_mut(&mut self.lines)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        self.home.set(std::mem::take(&mut self.lines));
    }
}

pub struct Panel {
    pub tokens: Range<usize>,
    pub width: usize,
    pub x: Shared<f32>,
}

pub struct Panels {
    pub all: Vec<Panel>,
    _memory: Scratch,
}

impl Panels {
    /// Cuts the tokens into the fewest panels of the given rising `widths`, about evenly.
    pub fn new(args: &GemmArgs, widths: &[usize]) -> Self {
        let widest = widths[widths.len() - 1];
        let mut shapes = Vec::new();
        let mut first = 0;
        for remaining in (1..=args.tokens.div_ceil(widest)).rev() {
            let wanted = (args.tokens - first).div_ceil(remaining);
            let width = widths.iter().copied().find(|&width| width >= wanted).unwrap_or(widest);
            shapes.push((first..args.tokens.min(first + width), width));
            first += width;
        }
        let padded = args.cols.next_multiple_of(COLUMN_BLOCK);
        // Narrow panels are written by overlapping stores, the last of which runs over.
        let mut memory = Scratch::for_inputs(first * padded + shapes.len() * LANES);
        let start = memory.floats().as_mut_ptr();
        let place = |(index, (tokens, width)): (usize, (Range<usize>, usize))| {
            let x = Shared::new(start.wrapping_add(tokens.start * padded + index * LANES));
            Panel { tokens, width, x }
        };
        let all: Vec<_> = shapes.into_iter().enumerate().map(place).collect();
        let piece = if all.iter().any(|panel| panel.width < LANES) { padded } else { 1024 };
        let pieces = padded.div_ceil(piece);
        threads::run(all.len() * pieces, |task| {
            let (panel, first) = (&all[task / pieces], task % pieces * piece);
            // SAFETY: the memory has room for the panel, and the tasks' columns are disjoint.
            vectorized!(args.set, V => unsafe {
                fill::<V>(args, panel, first..padded.min(first + piece))
            });
        });
        Self { all, _memory: memory }
    }
}

#[inline(always)]
unsafe fn fill<V: Lanes>(args: &GemmArgs, panel: &Panel, columns: Range<usize>) {
    let GemmArgs { x, cols, .. } = *args;
    for first in (0..panel.width).step_by(LANES) {
        for column in columns.clone().step_by(LANES) {
            let count = LANES.min(cols.saturating_sub(column));
            let from = |i: usize| {
                let token = (panel.tokens.start + first + i).min(panel.tokens.end - 1);
                x.as_ptr().wrapping_add(token * cols + column.min(cols))
            };
            let to = panel.x.at(column * panel.width + first);
            // SAFETY: `count` columns of each token exist; the caller vouches for the panel.
            unsafe {
                if panel.width == 1 {
                    V::load_first(from(0), count).store(to);
                    continue;
                }
                let mut block = [V::splat(0.0); LANES];
                for (i, vector) in block.iter_mut().enumerate() {
                    *vector = V::load_first(from(i), count);
                }
                for (i, vector) in V::transpose(block).into_iter().enumerate() {
                    vector.store(to.add(i * panel.width));
                }
            }
        }
    }
}

/// Evaluates an expression with a constant bound to a value, which is one of those listed.
macro_rules! with_constant {
    ($value:expr, [$($constant:literal),+], $name:ident => $body:expr) => {
        match $value {
            $($constant => {
                const $name: usize = $constant;
                $body
            })+
            other => unreachable!("no kernel for a width of {other}"),
        }
    };
}
pub(super) use with_constant;
