// How experts.cu fetches a tile of each layout into shared memory, and makes each warp's fragment of it.
//
// `at` is where the tiles of all the block's strips lie. A lane's two rows are neighbours there, the first at
// `row_in_block`. The tile formats put rows 0, 2, 1 and 3 of every four in those places, and say so by SHUFFLED.
#pragma once
#include "by_output.cuh"
#include "experts.cuh"
#include "tiles/by_input.cuh"

// Where a warp's strip is. One past the matrix repeats the last.
struct Strip {
  Matrix matrix;
  u32 rows, cols, group_tiles;
  u32 block_row, row, warp;
};

struct OperandDefaults : Strip {
  using Format = FormatDefaults;
  static constexpr bool SHUFFLED = false;

  INLINE u32 row_in_block() const { return 16 * warp + lane_id() / 4 * 2; }
  INLINE float2 row_scales() const { return {1, 1}; }
  INLINE float2 scales_from(u32 first) const { return __ldg(static_cast<const float2*>(matrix.scales) + first / 2); }
};

// A format of kernels/tiles/ whose tiles have one size.
template <class Format_, int STRIPS> struct Tiled : OperandDefaults {
  using Format = Format_;
  static constexpr bool SHUFFLED = true;
  static constexpr u32 TILE = Format::FIXED_BYTES, BYTES = STRIPS * TILE;

  INLINE void fetch(u32 at, u32 tile) const {
    const u8* from = matrix.levels + size_t(row / 16) * div_ceil(cols, TILE_COLS) * TILE + 16 * lane_id() + tile * TILE;
#pragma unroll
    for (u32 i = 0; i < TILE; i += 512)
      if (i + 512 <= TILE || i + 16 * lane_id() < TILE) copy_async(at + warp * TILE + i + 16 * lane_id(), from + i);
  }

  template <class T> INLINE void decode(typename Format::Fragment& f, u32 at) const { Format::template decode<T>(f, at + warp * TILE, 0, 0); }

  INLINE float2 row_scales() const {
    if (!Format::SCALED) return {1, 1};
    const float* scales = static_cast<const float*>(matrix.scales) + row;
    return {__ldg(scales + strip_row(lane_id(), 0)), __ldg(scales + strip_row(lane_id(), 1))};
  }
};

// The row of a strip that lies in one of its sixteen slots: first the even ones, and then the odd ones.
INLINE u32 row_in_slot(u32 slot) { return slot % 8 * 2 + slot / 8; }

// A plain row-major tensor of 16 bits.
template <int STRIPS> struct Plain : OperandDefaults {
  static constexpr u32 BYTES = STRIPS * 2048;

  INLINE void fetch(u32 at, u32 tile) const {
    const u32 piece = lane_id() % 8, column = tile * TILE_COLS + 8 * piece;
#pragma unroll
    for (u32 i = 0; i < 4; i++) {
      const u32 slot = 4 * i + lane_id() / 8;
      const u8* from = matrix.levels + 2 * (size_t(row + row_in_slot(slot)) * cols + min(column, cols - 8));
      copy_async_or_zero(at + warp * 2048 + slot * 128 + (piece ^ slot % 8) * 16, from, column < cols);
    }
  }

  template <class T> INLINE void decode(DenseFragment& f, u32 at) const {
#pragma unroll
    for (u32 step = 0; step < 4; step++)
      load_matrices(f.a + 4 * step, at + warp * 2048 + lane_id() % 16 * 128 + ((2 * step + lane_id() / 16) ^ lane_id() % 8) * 16);
  }
};

template <class Level, int STRIPS> struct ByOutputs : OperandDefaults {
  static constexpr u32 BITS = Level::BITS, EACH = 16 / BITS, PIECES = BITS / 2, TILE = 128 * BITS + 32, BYTES = STRIPS * TILE;

  INLINE void fetch(u32 at, u32 tile) const {
#pragma unroll
    for (u32 i = 0; i < 16 * PIECES; i += 32) {
      const u32 piece = i + lane_id();
      const size_t first = size_t(row + row_in_slot(piece / PIECES)) * div_ceil(cols, TILE_COLS) + tile;
      copy_async_with_line(at + warp * TILE + 16 * piece, matrix.levels + 16 * (first * PIECES + piece % PIECES));
    }
    if (BITS == 4 && lane_id() < 2)
      copy_async(at + warp * TILE + 128 * BITS + 16 * lane_id(), static_cast<const u16*>(matrix.scales) + size_t(tile) * rows + row + 8 * lane_id());
  }

  template <class T> INLINE void decode(DenseFragment& f, u32 at) const {
    const u32 scales = BITS == 4 ? load_shared_u32(at + warp * TILE + 128 * BITS + lane_id() / 4 * 4) : 0;
#pragma unroll
    for (u32 half = 0; half < 2; half++) {
      const u32 own = at + warp * TILE + (32 * half + lane_id()) * 2 * BITS;
      u32 words[4];
      if constexpr (BITS == 4) {
        const uint2 both = load_shared_pair(own);
        words[0] = both.x ^ 0x88888888, words[1] = both.y ^ 0x88888888;
      } else {
        load_shared_quad(words, own);
      }
#pragma unroll
      for (u32 i = 0; i < 8; i++) f.a[2 * i + half] = Level::template widen<T>(words[i / EACH] >> i % EACH * BITS, scales, half);
    }
  }

  INLINE float2 row_scales() const { return BITS == 8 ? scales_from(row + lane_id() / 4 * 2) : float2{1, 1}; }
};

// The layout of quantized_inputs.cu. The block fetches 64 inputs' runs together.
template <class Level, int STRIPS> struct ByInputs : OperandDefaults {
  static constexpr u32 BITS = Level::BITS, PIECES = STRIPS * BITS / 8, PITCH = 16 * PIECES + 16, BYTES = 64 * PITCH + 32 * STRIPS;

  INLINE u32 row_in_block() const { return row_of_sums<16 / BITS>(warp, 0); }

  INLINE void fetch(u32 at, u32 tile) const {
    const u32 run = div_ceil(rows * BITS / 8, 128) * 128, piece = threadIdx.x % PIECES;
    const u8* from = matrix.levels + min(block_row * BITS / 8 + 16 * piece, run - 16);
#pragma unroll
    for (u32 i = 0; i < BITS / 4; i++) {
      const u32 input = (threadIdx.x + i * 32 * STRIPS) / PIECES;
      copy_async_with_line(at + input * PITCH + 16 * piece, from + size_t(min(tile * TILE_COLS + input, cols - 1)) * run);
    }
    if (BITS == 4 && threadIdx.x < 2 * STRIPS)
      copy_async(at + 64 * PITCH + 16 * threadIdx.x, static_cast<const u16*>(matrix.scales) + size_t(tile / group_tiles) * 2 * run + block_row + 8 * threadIdx.x);
  }

  template <class T> INLINE void decode(DenseFragment& f, u32 at) const {
    const u32 scales = BITS == 4 ? load_shared_u32(at + 64 * PITCH + 2 * row_in_block()) : 0, own = at + lane_id() * PITCH + warp * BITS / 8 * 16;
    transpose_levels<Level, T>(f, own, PITCH, scales, warp);
  }

  INLINE float2 row_scales() const { return BITS == 8 ? scales_from(row + lane_id() / 4 * 2) : float2{1, 1}; }
};
