// int8 and int4 whose rows each lie together, so that a kernel can leave some unread.
//
//   levels  [row][tile of 64 inputs][lane of four][16 levels]   signed
//   scales  int4: [tile][rows] in 16 bits;  int8: [rows] in f32
//
// A lane's levels are in the order of tiles/quantized.cuh: a word has the low halves of its registers, and then their
// high halves. src/cuda/by_output.rs packs them.
#pragma once
#include "common.cuh"

// Where one of a tile's 64 columns lies among its levels.
template <int BITS> INLINE u32 place_by_output(u32 column) {
  constexpr u32 EACH = 16 / BITS;
  return column % 8 / 2 * 16 + column / 8 / EACH * 2 * EACH + column % 2 * EACH + column / 8 % EACH;
}
