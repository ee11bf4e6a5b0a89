//! The product on AMX. Four tiles of sums cover two panels of 16 tokens and a pair of slabs.
//!
//! ```text
//! weights  [slab][16 steps][16 rows][4]: a tile for each 64 columns     a panel  [64 columns][16 tokens][64]
//! ```
//!
//! Dense int8 and blocks of 32 x 64 lie so already. Any other matrix is expanded to it, a few slabs at a time.
//! Sums that have left the tiles are scaled and stored between the next ones' products, which hides that work.

use super::inputs::{Inputs, Panel};
use super::matrix::{Quantized, Structure};
use super::regular::with_regular;
use super::rounding::Rounding;
use super::scatter::scatter;
use super::values::{BLOCK, ONES};
use crate::cpu::panels::{GemmArgs, Line, Scratch};
use crate::cpu::simd::amx::{TILE, Tiles};
use crate::cpu::simd::avx512::Avx512;
use crate::cpu::simd::bytes::{Bytes, VECTOR, avx512::Single};
use crate::cpu::simd::{LANES, Lanes, prefetch_far};
use crate::cpu::threads;
use crate::precision::Bits;
use std::ops::Range;

type Vector = Single<true>;

/// The columns of a tile.
const DEPTH: usize = TILE / LANES;
/// The rounded inputs that a task takes past all its weights, which stay in the second cache.
const INPUT_BYTES: usize = 1 << 20;
/// The columns that share a scale, in a token that is not even.
const CHUNK: usize = 128;
/// Fewer are faster on vectors.
const FEWEST_TOKENS: usize = 8;

/// Two slabs as tiles.
struct Pair<'a> {
    slabs: [usize; 2],
    levels: [*const u8; 2],
    /// The kept steps, unless all are there.
    steps: Option<&'a [u16]>,
    tiles: usize,
}

impl Pair<'_> {
    /// Which tile of a panel one of these multiplies.
    #[inline(always)]
    fn column(&self, tile: usize) -> usize {
        self.steps.map_or(tile, |steps| usize::from(steps[tile * LANES]) / LANES)
    }

    /// Its tiles from `first` on that lie in the same chunk, of so many tiles.
    #[inline(always)]
    fn part(&self, first: usize, chunk: usize) -> Range<usize> {
        let end = (self.column(first) / chunk + 1) * chunk;
        first..(first + 1..self.tiles).find(|&tile| self.column(tile) >= end).unwrap_or(self.tiles)
    }
}

/// Sums that have left the tiles, and what turns them into results.
#[derive(Clone, Copy)]
struct Pending<'a> {
    panels: &'a [Panel],
    /// The places in those panels that are still to do.
    places: (usize, usize),
    chunk: usize,
    weight_sums: [Avx512; 2],
    scales: [Avx512; 2],
    /// For the first part of a row, what its totals start from.
    bias: Option<[Avx512; 2]>,
    /// For the last part, the first output and how many of each slab exist.
    outputs: Option<(usize, [usize; 2])>,
}

/// Work for the next pair, of which a little is done beside each product of tiles.
enum Ahead {
    /// Asks for its memory, so many lines at a time.
    Memory(*const u8, usize),
    /// Scatters its slabs, `pace` blocks at a time. The first has `done` already.
    Blocks { slabs: Range<usize>, done: usize, pace: usize, to: *mut u8, apart: usize },
}

impl Ahead {
    #[inline(always)]
    unsafe fn go_on(&mut self, matrix: &Quantized) {
        match (self, &matrix.structure) {
            (Self::Memory(next, pace), _) => {
                for _ in 0..*pace {
                    prefetch_far(*next);
                    *next = next.wrapping_add(VECTOR);
                }
            }
            (Self::Blocks { slabs, done, pace, to, apart }, Structure::Regular(regular))
                if slabs.start < slabs.end =>
            {
                let count = (regular.blocks - *done).min(*pace);
                with_regular!(regular, matrix.levels.bits, S, L, P => {
                    let mut slab = matrix.slab::<S, L, P>(regular, regular.blocks, slabs.start);
                    slab.advance(*done);
                    // SAFETY: the caller's.
                    unsafe { scatter(slab, count, to.add(*done * BLOCK * LANES)) }
                });
                *done += count;
                if *done == regular.blocks {
                    (slabs.start, *done, *to) = (slabs.start + 1, 0, to.wrapping_add(*apart));
                }
            }
            _ => {}
        }
    }
}

/// `[32 tokens][2 slabs]`.
type Square = [[Line; 2]; 2 * LANES];

struct Kernel<'a> {
    matrix: &'a Quantized,
    args: &'a GemmArgs<'a>,

    /// In tiles.
    chunk: usize,
}

impl Quantized {
    /// The columns that share an input's scale, if the tiles suit this product.
    pub(super) fn chunk_in_tiles(&self, args: &GemmArgs) -> Option<usize> {
        let group = match self.scales.groups {
            1 => CHUNK,
            _ => CHUNK.min(1 << self.scales.group.trailing_zeros()),
        };
        // Expanding pays later where the vector kernels skip more.
        let pays = match &self.structure {
            Structure::Regular(regular) if regular.position_bits > 0 => {
                args.tokens >= if regular.steps == 2 { 3 * FEWEST_TOKENS } else { FEWEST_TOKENS }
            }
            Structure::Blocks(blocks) if !blocks.is_tiled => {
                8 * blocks.steps.len() * VECTOR > args.rows * args.cols && args.tokens >= 32
            }
            _ => args.tokens >= FEWEST_TOKENS,
        };
        (args.set.has_tiles() && pays && group >= DEPTH).then_some(group)
    }

    pub(super) fn multiply_in_tiles(&self, args: &GemmArgs, chunk: usize) {
        let inputs =
            Inputs::new(args, &Rounding::new(&self.levels, &self.scales, chunk), &[LANES], DEPTH);
        let kernel = Kernel { matrix: self, args, chunk: chunk / DEPTH };
        let (slabs, together) = (args.rows.div_ceil(LANES), self.slabs_together());
        // A task waits for its first weights, so there are few.
        let height = slabs.div_ceil(2 * threads::count() - 1).min(64);
        let height = slabs
            .div_ceil(slabs.div_ceil(height).next_multiple_of(threads::count()))
            .next_multiple_of(together);
        threads::run(slabs.div_ceil(height), |task| {
            for panels in inputs.panels.chunks(2 * (INPUT_BYTES / (2 * LANES * args.cols)).max(2)) {
                let own = task * height..slabs.min((task + 1) * height);
                // SAFETY: the set has tiles, the inputs were cut for them, and each task has slabs of its own.
                unsafe {
                    Tiles::with(
                        #[inline(always)]
                        |tiles| kernel.band(tiles, panels, own),
                    )
                }
            }
        });
    }
}

impl Kernel<'_> {
    #[inline(always)]
    unsafe fn band(&self, tiles: &Tiles, panels: &[Panel], own: Range<usize>) {
        let (Self { matrix, args, .. }, together) = (self, self.matrix.slabs_together());
        let (depth, steps) = (args.cols.div_ceil(DEPTH), args.cols.div_ceil(BLOCK) * BLOCK / 4);
        let apart = depth * TILE;
        let mut scratch =
            Scratch::for_weights((2 * size_of::<Square>() + (together + 4) * apart) / 4);
        let squares = scratch.floats().as_mut_ptr().cast::<Square>();
        let expanded = squares.wrapping_add(2).cast::<u8>();
        let (spare, is_int8) =
            (expanded.wrapping_add((together + 2) * apart), matrix.levels.bits == Bits::Eight);
        let (even, uneven) = panels.split_at(panels.partition_point(|panel| panel.is_even));
        let (mut pending, is_regular) = (None, matches!(matrix.structure, Structure::Regular(_)));
        let is_scattered =
            is_regular && !(is_int8 && matrix.steps() == BLOCK / 4 && steps == depth * LANES);
        // Scattered pairs take turns in two places.
        let places = if is_scattered { 4 } else { together };
        let blocks = steps / (BLOCK / 4);
        let to_scatter = |first: usize, pace: usize| {
            let to = expanded.wrapping_add((first - own.start) % places * apart);
            Ahead::Blocks { slabs: first..own.end.min(first + 2), done: 0, pace, to, apart }
        };
        // SAFETY: the caller's, and the scratch space has room for these slabs.
        unsafe {
            for place in 0..together + 2 {
                expanded.add(place * apart + steps * VECTOR).write_bytes(0, apart - steps * VECTOR);
            }
            let mut ahead = if is_scattered {
                to_scatter(own.start, blocks)
            } else {
                Ahead::Memory(std::ptr::null(), 0)
            };
            for first in own.clone().step_by(2) {
                while matches!(&ahead, Ahead::Blocks { slabs, .. } if !slabs.is_empty()) {
                    ahead.go_on(matrix);
                }
                let (slabs, place) =
                    ([first, (first + 1).min(own.end - 1)], (first - own.start) % places);
                let in_matrix = slabs.map(|slab| matrix.address_of(slab));
                let in_scratch =
                    slabs.map(|slab| expanded.add((place + slab - first) * apart).cast_const());
                let pair = match &matrix.structure {
                    Structure::Blocks(blocks) if blocks.is_tiled => {
                        let kept = &blocks.steps[blocks.start(first)..blocks.start(first + 1)];
                        for (slab, to) in slabs.into_iter().zip(in_scratch).filter(|_| !is_int8) {
                            matrix.levels.widen::<Vector>(
                                blocks.start(slab),
                                kept.len(),
                                to.cast_mut(),
                            );
                        }
                        let levels = if is_int8 { in_matrix } else { in_scratch };
                        Pair { slabs, levels, steps: Some(kept), tiles: kept.len() / LANES }
                    }
                    Structure::Regular(_) if !is_scattered => {
                        Pair { slabs, levels: in_matrix, steps: None, tiles: depth }
                    }
                    _ => {
                        if place == 0 && !is_scattered {
                            matrix.expand::<Vector>(
                                first..own.end.min(first + together),
                                steps,
                                (expanded, apart),
                                spare,
                            );
                        }
                        Pair { slabs, levels: in_scratch, steps: None, tiles: depth }
                    }
                };
                let weight_sums = spare.cast::<[Line; 2]>();
                if !uneven.is_empty() {
                    self.sum_chunks(&pair, weight_sums);
                }
                let (next, end) = (matrix.address_of(first + 2), matrix.address_of(first + 4));
                let rounds = (even.len().div_ceil(2) + uneven.len().div_ceil(2)) * pair.tiles;
                ahead = match is_scattered {
                    true => to_scatter(first + 2, (2 * blocks).div_ceil(rounds)),
                    false => Ahead::Memory(
                        next,
                        ((end as usize - next as usize) / VECTOR).div_ceil(rounds.max(1)),
                    ),
                };
                for panels in even.chunks(2).chain(uneven.chunks(2)) {
                    self.square(
                        tiles,
                        (&pair, weight_sums),
                        panels,
                        (&mut pending, squares),
                        &mut ahead,
                    );
                }
            }
            if let Some(pending) = &mut pending {
                self.finish(pending, 2 * LANES, squares);
            }
        }
    }

    /// The sums of the weights in each part of a pair.
    #[inline(always)]
    unsafe fn sum_chunks(&self, pair: &Pair, mut to: *mut [Line; 2]) {
        let mut first = 0;
        while first < pair.tiles {
            let part = pair.part(first, self.chunk);
            // SAFETY: the caller's.
            unsafe {
                let mut sums = [[Vector::splat(0); 2]; 2];
                for at in (part.start * TILE..part.end * TILE).step_by(2 * VECTOR) {
                    for (sums, levels) in sums.iter_mut().zip(pair.levels) {
                        for (step, sum) in sums.iter_mut().enumerate() {
                            *sum = sum.dot(
                                Vector::splat(ONES),
                                Vector::load(levels.add(at + step * VECTOR)),
                            );
                        }
                    }
                }
                for (line, [a, b]) in (*to).iter_mut().zip(sums) {
                    a.to_floats().add(b.to_floats()).store(line.0.as_mut_ptr());
                }
                (first, to) = (part.end, to.add(1));
            }
        }
    }

    /// Multiplies a pair by one or two panels.
    #[inline(always)]
    unsafe fn square<'a>(
        &self,
        tiles: &Tiles,
        (pair, mut weight_sums): (&Pair, *mut [Line; 2]),
        panels: &'a [Panel],
        (pending, squares): (&mut Option<Pending<'a>>, *mut Square),
        ahead: &mut Ahead,
    ) {
        let (Self { matrix, args, .. }, mut first) = (self, 0);
        let (is_whole, is_double) = (panels[0].is_even || pair.tiles == 0, panels.len() == 2);
        let x = [panels[0].levels.at(0), panels[panels.len() - 1].levels.at(0)];
        let top = pair.slabs[0] * LANES;
        let counts = [0, LANES].map(|before| args.rows.saturating_sub(top + before).min(LANES));
        // SAFETY: the caller's.
        unsafe {
            loop {
                let part = if is_whole { 0..pair.tiles } else { pair.part(first, self.chunk) };
                let share = (2 * LANES as u32).div_ceil(part.len().max(1) as u32) as usize;
                tiles.zero_sums();
                for tile in part.clone() {
                    let at = pair.column(tile) * TILE;
                    tiles.stream::<4>(x[0].add(at), VECTOR);
                    tiles.load::<6>(pair.levels[0].add(tile * TILE), VECTOR);
                    tiles.dot_bytes::<0, 4, 6>();
                    tiles.load::<7>(pair.levels[1].add(tile * TILE), VECTOR);
                    tiles.dot_bytes::<1, 4, 7>();
                    if is_double {
                        tiles.stream::<5>(x[1].add(at), VECTOR);
                        tiles.dot_bytes::<2, 5, 6>();
                        tiles.dot_bytes::<3, 5, 7>();
                    }
                    ahead.go_on(matrix);
                    if let Some(pending) = pending {
                        self.finish(pending, share, squares);
                    }
                }
                if let Some(pending) = pending {
                    self.finish(pending, 2 * LANES, squares);
                }
                tiles.store_sums(squares.cast(), 2 * VECTOR);
                let chunk = if is_whole { 0 } else { pair.column(first) / self.chunk };
                let group = if matrix.scales.groups == 1 {
                    0
                } else {
                    chunk * self.chunk * DEPTH / matrix.scales.group
                };
                let [mut totals, mut scales, mut bias] = [[Avx512::splat(0.0); 2]; 3];
                for s in 0..2 {
                    let line =
                        if is_whole { &matrix.row_sums[pair.slabs[s]] } else { &(*weight_sums)[s] };
                    (totals[s], scales[s]) =
                        (Avx512::load(line.0.as_ptr()), matrix.scales.load(pair.slabs[s], group));
                    if let Some(all) = args.bias.filter(|_| first == 0) {
                        bias[s] = Avx512::load_first(
                            all.as_ptr().wrapping_add(top + s * LANES),
                            counts[s],
                        );
                    }
                }
                *pending = Some(Pending {
                    panels,
                    places: (0, (panels.len() - 1) * LANES + panels[panels.len() - 1].count),
                    chunk,
                    weight_sums: totals,
                    scales,
                    bias: (first == 0).then_some(bias),
                    outputs: (part.end == pair.tiles).then_some((top, counts)),
                });
                if part.end == pair.tiles {
                    return;
                }
                (first, weight_sums) = (part.end, weight_sums.add(1));
            }
        }
    }

    /// Scales the sums of up to `count` more tokens. `squares` holds the sums, and then the totals of earlier parts.
    #[inline(always)]
    unsafe fn finish(&self, pending: &mut Pending, count: usize, squares: *mut Square) {
        let Pending { panels, places: (first, end), chunk, weight_sums, scales, bias, outputs } =
            *pending;
        pending.places.0 = end.min(first + count);
        // SAFETY: the caller's. Only the last of two panels can have places without a token.
        unsafe {
            for place in first..pending.places.0 {
                let panel = panels.get_unchecked(place / LANES);
                let grid = *panel.grids.at(chunk * LANES + place % LANES);
                let (sums, totals) = (
                    squares.cast::<f32>().add(place * 2 * LANES),
                    squares.add(1).cast::<f32>().add(place * 2 * LANES),
                );
                let mut results = weight_sums;
                for s in 0..2 {
                    let sum = Vector::load(sums.add(s * LANES).cast())
                        .to_floats()
                        .add_product(weight_sums[s], Avx512::splat(grid.offset));
                    let before = match bias {
                        Some(bias) => bias[s],
                        None => Avx512::load(totals.add(s * LANES)),
                    };
                    results[s] = before.add_product(sum, scales[s].mul(Avx512::splat(grid.scale)));
                }
                match outputs {
                    Some((top, counts)) => {
                        let y = self
                            .args
                            .y
                            .at(usize::from(panel.tokens[place % LANES]) * self.args.rows + top);
                        // The next pair's results, whose stores bind short rows.
                        prefetch_far(y.wrapping_add(3 * LANES - 1));
                        prefetch_far(y.wrapping_add(4 * LANES - 1));
                        results[0].store_first(y, counts[0]);
                        results[1].store_first(y.wrapping_add(LANES), counts[1]);
                    }
                    None => {
                        results[0].store(totals);
                        results[1].store(totals.add(LANES));
                    }
                }
            }
        }
    }
}
