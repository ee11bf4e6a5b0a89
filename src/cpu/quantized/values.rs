//! The values of a quantised matrix, whatever its structure: a stream of levels, and their scales.
//!
//! ```text
//! levels  int8  [vector][64]       signed
//!         int4  [two vectors][64]  the first in the low halves of the bytes, each plus 8
//! scales        [slab][group][16]  in the narrowest type that holds them; [group][slab][16] by input
//! ```

use crate::cpu::panels::Line;
use crate::cpu::simd::bytes::{Bytes, VECTOR};
use crate::cpu::simd::{LANES, Lanes};
use crate::element::{Element, Float, with_element};
use crate::format::{InputScales, Rounded, Scales};
use crate::precision::Bits;
use rayon::prelude::*;

/// Structures pad their columns to a multiple of this.
pub const BLOCK: usize = 32;
/// How many bytes ahead of its reads the kernel for few tokens asks for memory.
pub const LOOKAHEAD: usize = 2048;
pub const ONES: i32 = 0x0101_0101;

/// Zeroed vectors of bytes, at whole cache lines.
pub fn lines(count: usize) -> Vec<Line> {
    vec![Line([0.0; LANES]); count]
}

#[derive(Clone)]
pub struct Levels {
    pub bits: Bits,
    lines: Vec<Line>,
}

impl Levels {
    pub fn new(bits: Bits, stream: &[i8]) -> Self {
        let each = VECTOR * 8 / bits.count();
        // A kernel loads whole vectors, so the last one may reach past the last level.
        let mut lines = lines(stream.len().div_ceil(each) + 1);
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut lines);
        bytes.par_chunks_mut(VECTOR).zip(stream.par_chunks(each)).with_min_len(1024).for_each(
            |(line, levels)| {
                for (levels, shift) in levels.chunks(VECTOR).zip([0, 4]) {
                    let offset = if bits == Bits::Four { 8 } else { 0 };
                    line.iter_mut()
                        .zip(levels)
                        .for_each(|(byte, level)| *byte |= ((level + offset) as u8) << shift);
                }
            },
        );
        Self { bits, lines }
    }

    #[inline]
    pub fn at(&self, index: usize) -> i8 {
        let bytes: &[u8] = bytemuck::cast_slice(&self.lines);
        match self.bits {
            Bits::Eight | Bits::Fp8 => bytes[index] as i8,
            Bits::Four => {
                let byte = bytes[index / (2 * VECTOR) * VECTOR + index % VECTOR];
                (byte >> (index / VECTOR % 2 * 4) & 15) as i8 - 8
            }
        }
    }

    /// The four levels of a lane, from an index that is a multiple of four.
    #[inline]
    pub fn four_from(&self, index: usize) -> [i8; 4] {
        match self.bits {
            Bits::Four => std::array::from_fn(|next| self.at(index + next)),
            _ => bytemuck::cast_slice(&self.lines)[index / 4],
        }
    }

    /// The address of the line that holds a level.
    #[inline(always)]
    pub fn address(&self, index: usize) -> *const u8 {
        self.lines.as_ptr().wrapping_add(index * self.bits.count() / 8 / VECTOR).cast()
    }

    /// Writes so many vectors of levels, from the one at `first`, as signed bytes.
    ///
    /// # Safety
    /// They exist, `to` has room, and `B`'s instruction set is there.
    #[inline(always)]
    pub unsafe fn widen<B: Bytes>(&self, first: usize, count: usize, to: *mut u8) {
        for (place, index) in (first..first + count).enumerate() {
            // SAFETY: the caller's.
            unsafe {
                let line = B::load(self.address(index * VECTOR));
                let levels = if self.bits == Bits::Four { nibbles(line, index % 2) } else { line };
                levels.store(to.add(place * VECTOR));
            }
        }
    }

    pub fn size_in_bytes(&self) -> usize {
        size_of_val(&self.lines[..])
    }
}

/// The signed levels in one half of the bytes of a line of int4.
#[inline(always)]
pub unsafe fn nibbles<B: Bytes>(line: B, half: usize) -> B {
    // SAFETY: the caller's.
    unsafe {
        line.field(4 * half as u32, 15).add_bytes(B::splat(i32::from_ne_bytes([-8i8 as u8; 4])))
    }
}

#[derive(Clone)]
pub struct SlabScales {
    pub group: usize,
    pub groups: usize,
    pub inputs: Option<InputScales>,
    /// How many vectors lie between slabs, and between groups.
    strides: (usize, usize),
    float: Float,
    words: Vec<u32>,
}

impl SlabScales {
    pub fn new(matrix: &Rounded, by_input: bool) -> Self {
        let (group, groups, slabs) =
            (matrix.scales().group, matrix.groups(), matrix.dims().0.div_ceil(LANES));
        let strides = if by_input { (1, slabs) } else { (groups, 1) };
        let scale = |at: usize| {
            let (slab, index) = (at / LANES / strides.0 % slabs, at / LANES / strides.1 % groups);
            matrix.scale(slab * LANES + at % LANES, index * group)
        };
        let values: Vec<_> = (0..slabs * groups * LANES).into_par_iter().map(scale).collect();
        let float = Float::narrowest(&values);
        Self {
            group,
            groups,
            inputs: matrix.scales().inputs.clone(),
            strides,
            float,
            words: bytemuck::pod_collect_to_vec(&float.to_bytes(&values)),
        }
    }

    #[inline(always)]
    fn first(&self, slab: usize, group: usize) -> usize {
        (slab * self.strides.0 + group * self.strides.1) * LANES
    }

    /// # Safety
    /// The slab and the group exist, and `V`'s instruction set is there.
    #[inline(always)]
    pub unsafe fn load<V: Lanes>(&self, slab: usize, group: usize) -> V {
        let at = self.first(slab, group);
        // SAFETY: the caller's.
        with_element!(self.float, T => unsafe { V::load(self.words.as_ptr().cast::<T>().add(at)) })
    }

    #[inline(always)]
    pub fn address(&self, slab: usize, group: usize) -> *const u8 {
        let at = self.first(slab, group) * self.float.bytes();
        self.words.as_ptr().cast::<u8>().wrapping_add(at)
    }

    pub fn at(&self, row: usize, group: usize) -> f32 {
        let index = self.first(row / LANES, group) + row % LANES;
        with_element!(self.float, T => bytemuck::cast_slice::<_, T>(&self.words)[index].widen())
    }

    pub fn unpacked(&self, rows: usize) -> Scales {
        let values =
            (0..rows * self.groups).map(|at| self.at(at / self.groups, at % self.groups)).collect();
        Scales { group: self.group, values, inputs: self.inputs.clone() }
    }

    pub fn size_in_bytes(&self) -> usize {
        size_of_val(&self.words[..]) + self.inputs.as_deref().map_or(0, size_of_val)
    }
}
