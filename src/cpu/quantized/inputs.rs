//! Rounds x to bytes, with a scale and a level that stands for zero. A token whose values are of about one size has
//! one such grid, so that its sums stay whole numbers to the end. Any other has a grid for each chunk of its columns.
//!
//! ```text
//! a panel   levels  [columns / unit][width][unit]    grids  [chunk][width]
//! ```

use crate::cpu::panels::{GemmArgs, Scratch};
use crate::cpu::simd::bytes::{Bytes, on_bytes};
use crate::cpu::simd::{LANES, Lanes};
use crate::cpu::threads::{self, Shared};
use crate::precision::Bits;
use std::ops::Range;

/// The sums of longer rows could overflow.
const LONGEST_EVEN_ROW: usize = 1 << 15;
/// A token is even if its span is at most so many of its mean magnitudes, with eight bits and with seven. A Gaussian
/// one has 8 or 9.
const WIDEST_SPAN: [f32; 2] = [20.0, 14.0];
const WIDEST_PANEL: usize = 16;

/// An input is `(level + offset) × scale`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Grid {
    pub scale: f32,
    pub offset: f32,
}

/// A sum with this has the nearest whole number in its low bits.
const ROUNDER: f32 = 12_582_912.0;

impl Grid {
    /// Spreads the levels that `B` allows beside these weights from the lowest value to the highest,
    /// with zero among them. Values that are not finite give such a scale.
    #[inline(always)]
    fn between<B: Bytes>(lowest: f32, highest: f32, weights: Bits) -> Self {
        // An even number puts both ends of a symmetric span on levels, so that the errors of inputs that saturate
        // do not all have one sign. The level that is left takes an end that rounds outwards.
        let steps = if B::SATURATES && weights == Bits::Eight { 126.0 } else { 254.0 };
        let scale = highest * (1.0 / steps) - lowest * (1.0 / steps) + f32::MIN_POSITIVE;
        // Zeros alone, as padding has them, would make the scales' products subnormal, which is many times slower.
        let scale = if highest == lowest { 1e-10 } else { scale };
        // The quarter keeps the lowest value off the tie below level 0, from where it would wrap around.
        let zero = (-lowest * (1.0 / scale) + 0.25 + ROUNDER).to_bits() as u8;
        Self { scale, offset: -((i32::from(zero) + B::LOWEST_INPUT) as f32) }
    }

    /// For a whole token, if it is even.
    #[inline(always)]
    unsafe fn of_token<B: Bytes>(token: Values, weights: Bits) -> Option<Self> {
        // SAFETY: the caller's.
        let (lowest, highest, sizes) = unsafe { token.span::<B::Floats>() };
        let widest = WIDEST_SPAN[usize::from(B::SATURATES && weights == Bits::Eight)];
        // SAFETY: the caller's.
        let mean = unsafe { sizes.sum() } / token.x.len() as f32;
        ((highest - lowest) * SHRINK <= widest * mean)
            .then_some(Self::between::<B>(lowest, highest, weights))
    }
}

/// Keeps a sum of magnitudes finite.
const SHRINK: f32 = 1.0 / LONGEST_EVEN_ROW as f32;

/// Some neighbouring inputs of a token, and their scales.
#[derive(Clone, Copy)]
struct Values<'a> {
    x: &'a [f32],
    scales: Option<&'a [f32]>,
}

impl<'a> Values<'a> {
    #[inline(always)]
    fn of(
        args: &GemmArgs<'a>,
        rounding: &Rounding<'a>,
        token: usize,
        columns: Range<usize>,
    ) -> Self {
        Self {
            x: &args.x[token * args.cols..][columns.clone()],
            scales: rounding.scales.map(|all| &all[columns]),
        }
    }

    /// Gives `each` every sixteen of the scaled values, with their place. Zeros fill the last sixteen up.
    #[inline(always)]
    unsafe fn visit<V: Lanes>(self, mut each: impl FnMut(usize, V)) {
        let (x, whole) = (self.x.as_ptr(), self.x.len() / LANES * LANES);
        // SAFETY: the caller has `V`'s instruction set, and there is a scale for each value.
        unsafe {
            let mut at = 0;
            while at < whole {
                let values = V::load(x.add(at));
                each(
                    at,
                    if let Some(scales) = self.scales {
                        values.mul(V::load(scales.as_ptr().add(at)))
                    } else {
                        values
                    },
                );
                at += LANES;
            }
            if let count @ 1.. = self.x.len() - whole {
                let values = V::load_first(x.add(at), count);
                each(
                    at,
                    if let Some(scales) = self.scales {
                        values.mul(V::load_first(scales.as_ptr().add(at), count))
                    } else {
                        values
                    },
                );
            }
        }
    }

    /// The lowest and the highest, with zero between them, and the shrunk sums of the magnitudes. The highest is NaN
    /// if a value is not finite.
    #[inline(always)]
    unsafe fn span<V: Lanes>(self) -> (f32, f32, V) {
        // SAFETY: the caller's.
        unsafe {
            let [mut below, mut above, mut sizes] = [V::splat(0.0); 3];
            self.visit(
                #[inline(always)]
                |_, values: V| {
                    let negated = values.mul(V::splat(-1.0));
                    (below, above) = (negated.max(below), values.max(above));
                    sizes = sizes.add_product(values.max(negated), V::splat(SHRINK));
                },
            );
            (-below.peak(), above.add_product(sizes, V::splat(0.0)).peak(), sizes)
        }
    }
}

/// How a kernel wants its inputs.
pub struct Rounding<'a> {
    /// Rising. Tokens are cut into panels of the widest, and the rest goes into the narrowest that holds it.
    pub widths: &'a [usize],
    /// How many of a token's levels lie together: 4, 16 or 64.
    pub unit: usize,
    pub chunk: usize,
    /// Whether it gains from tokens with one grid.
    pub takes_even: bool,
    /// Of the weights.
    pub bits: Bits,
    pub scales: Option<&'a [f32]>,
}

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
    /// Even tokens get panels of their own, so that no token's result depends on the others.
    pub fn new(args: &GemmArgs, rounding: &Rounding) -> Self {
        let (&Rounding { widths, chunk, .. }, cols) = (rounding, args.cols);
        let mut even = vec![None; args.tokens];
        if rounding.takes_even && cols <= LONGEST_EVEN_ROW {
            let places = Shared::new(even.as_mut_ptr());
            in_tasks(args.tokens, cols / 8, |tokens| {
                on_bytes!(args.set, B => for token in tokens {
                    // SAFETY: each task has tokens of its own.
                    unsafe { *places.at(token) = Grid::of_token::<B>(Values::of(args, rounding, token, 0..cols), rounding.bits) }
                })
            });
        }
        let (widest, chunks) = (widths[widths.len() - 1], cols.div_ceil(chunk));
        let panel_bytes = (widest * chunks * (chunk + size_of::<Grid>())).next_multiple_of(64);
        let mut memory = Scratch::for_inputs((args.tokens.div_ceil(widest) + 1) * panel_bytes / 4);
        let (start, mut panels) = (memory.floats().as_mut_ptr().cast::<u8>(), Vec::new());
        for is_even in [true, false] {
            let mut left =
                (0..args.tokens).filter(|&token| even[token].is_some() == is_even).peekable();
            while left.peek().is_some() {
                let mut tokens = [0; WIDEST_PANEL];
                let places = tokens[..widest].iter_mut().zip(&mut left);
                let count = places.map(|(place, token)| *place = token as u16).count();
                let width = widths[widths.partition_point(|&width| width < count)];
                let levels = start.wrapping_add(panels.len() * panel_bytes);
                let grids = Shared::new(levels.wrapping_add(width * chunks * chunk).cast());
                panels.push(Panel {
                    tokens,
                    count,
                    width,
                    is_even,
                    levels: Shared::new(levels),
                    grids,
                });
            }
        }
        in_tasks(panels.len(), widest * cols / 3, |own| {
            for panel in &panels[own] {
                // SAFETY: the memory has room for the panel, which no other task has.
                on_bytes!(args.set, B => unsafe { fill::<B>(args, panel, rounding, &even) });
            }
        });
        Self { panels, _memory: memory }
    }
}

#[inline(always)]
unsafe fn fill<B: Bytes>(
    args: &GemmArgs,
    panel: &Panel,
    rounding: &Rounding,
    even: &[Option<Grid>],
) {
    let (width, unit) = (panel.width, rounding.unit);
    let chunk = if panel.is_even { args.cols } else { rounding.chunk };
    for (index, first) in (0..args.cols).step_by(chunk).enumerate() {
        let values = |token| Values::of(args, rounding, token, first..args.cols.min(first + chunk));
        // SAFETY: the caller's.
        unsafe {
            // All grids come first, so that their long chains of latency overlap.
            let grids = std::slice::from_raw_parts_mut(panel.grids.at(index * width), width);
            grids[panel.count..].fill(Grid::default());
            for (grid, token) in grids.iter_mut().zip(panel.tokens()) {
                *grid = match even[token] {
                    Some(grid) => grid,
                    None => {
                        let (lowest, highest, _) = values(token).span::<B::Floats>();
                        Grid::between::<B>(lowest, highest, rounding.bits)
                    }
                };
            }
            for (place, (&grid, token)) in grids.iter().zip(panel.tokens()).enumerate() {
                let (inverse, shift) =
                    (B::Floats::splat(1.0 / grid.scale), B::Floats::splat(ROUNDER - grid.offset));
                let start = panel.levels.at(first * width + place * unit);
                values(token).visit(
                    #[inline(always)]
                    |at, values| {
                        let (levels, within) =
                            (shift.add_product(values, inverse).low_bytes(), at & (unit - 1));
                        let to = start.add((at - within) * width + within);
                        if unit >= LANES {
                            *to.cast() = levels;
                        } else {
                            for (step, four) in levels.as_chunks::<4>().0.iter().enumerate() {
                                *to.add(4 * step * width).cast() = *four;
                            }
                        }
                    },
                );
            }
        }
    }
}
