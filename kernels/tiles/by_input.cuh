// The layout of quantized_inputs.cu as a format of tile_wgmma.cuh, whose stage then holds one box of it.
//
//   levels  [depth x 64 inputs][the job's outputs: 32, 64 or 128 bytes], swizzled by the copy engine
//   scales  int4: [depth][the job's outputs]
//
// `ldmatrix` transposes the levels in units of two bytes. Those are four outputs of int4, of which each of two warps takes two.
#pragma once
#include "../hopper.cuh"
#include "quantized.cuh"

// `own` is the warp's 16 bytes of the lane's input, and `pitch` leads to the next input.
template <class Level, class T> INLINE void transpose_levels(DenseFragment& f, u32 own, u32 pitch, u32 scales, u32 warp) {
  u32 words[8];
  load_transposed_matrices(words, own), load_transposed_matrices(words + 4, own + 32 * pitch);
#pragma unroll
  for (u32 i = 0; i < 16; i++) {
    const u32 levels = Level::BITS == 4 ? words[i / 2] >> (warp % 2 * 8 + i % 2 * 4) : (words[i / 2] ^ 0x80808080) >> i % 2 * 8;
    f.a[i] = Level::template widen<T>(levels, scales, i % 2);
  }
}

template <class Level> struct Transposed : FormatDefaults {
  static constexpr u32 BITS = Level::BITS, UNIT = 16 / BITS, LEVEL_BYTES = 128 * BITS;
  static constexpr bool SCALED = BITS == 8;
  static constexpr u32 FIXED_BYTES = LEVEL_BYTES + (SCALED ? 0 : 32);

  // Of a stage that has room for `depth` tiles of each strip, and `levels` of them to come.
  static INLINE u32 arriving(u32 strips, u32 depth, u32 levels) { return strips * (depth * LEVEL_BYTES + levels * (FIXED_BYTES - LEVEL_BYTES)); }

  static INLINE void fetch(u32 to, const Tiles& w, const TensorMap& map, uint2 first, uint2 size, u32 levels, u32 barrier) {
    copy_box(to, map, first.y * TILE_COLS, first.x * 2 * BITS, barrier);
#pragma unroll 1
    for (u32 level = 0; !SCALED && level < levels; level++) {
      const u32* scales = w.table + size_t((first.y + level) / w.group_tiles) * (div_ceil(w.rows, 256) * 128) + 8 * first.x;
      copy_bytes(to + size.x * (size.y * LEVEL_BYTES + 32 * level), scales, 32 * size.x, barrier);
    }
  }

  // `size` is the stage's strips and depth.
  template <class T> static INLINE void decode(DenseFragment& f, u32 stage, uint2 size, u32 warp, u32 level) {
    const u32 pitch = size.x * 2 * BITS, own = stage + (level * TILE_COLS + lane_id()) * pitch + warp * BITS / 8 * 16;
    const u32 scales = SCALED ? 0 : load_shared_u32(stage + size.x * (size.y * LEVEL_BYTES + 32 * level) + 2 * row_of_sums<UNIT>(warp, 0));
    transpose_levels<Level, T>(f, own ^ (own >> 3 & (pitch - 16)), pitch, scales, warp);
  }
};

using ByInputInt8 = Transposed<Int8>;
using ByInputInt4 = Transposed<Int4>;
