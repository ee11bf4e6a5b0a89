// Whole 16 x 16 blocks: a tile stores only those of its four steps that hold a non-zero.
//
//   table entry  the tile's start (a multiple of 32), with bit s set if step s is stored
//   each step    [g: 8][pair of columns: 8][row(g, 0), row(g, 1)][2 values]
//
// Read 16 bytes a lane, a step is also a fragment whose lanes hold four adjacent columns.
#pragma once
#include "tile.cuh"

struct Blocks : FormatDefaults {
  static constexpr bool HAS_GAPS = true;

  static INLINE Extent extent(uint2 entries) {
    const u32 steps = entries.x & 15;
    return {entries.x - steps, 32u * __popc(steps), steps};
  }

  static INLINE bool has_step(u32 steps, u32 step) { return steps >> step & 1; }

  static INLINE u32 first_pair() { return lane_id() / 4 * 64 + lane_id() % 4 * 8; }

  template <class T = void> static INLINE void decode(Fragment& f, u32 tile, u32 steps, u32) {
    u32 at = tile + first_pair();
#pragma unroll
    for (int step = 0; step < 4; step++) {
      uint2 left = {}, right = {};
      if (has_step(steps, step)) left = load_shared_pair(at), right = load_shared_pair(at + 32), at += 512;
      u32* a = f.a + 4 * step;
      a[0] = left.x, a[1] = left.y, a[2] = right.x, a[3] = right.y;
    }
  }

  static INLINE void encode(const TileSource& source, u32 tile, u32 steps) {
    for (u32 step = 0; step < 4; step++) {
      if (!has_step(steps, step)) continue;
      for (u32 e = 0; e < 8; e++)
        store_shared_u16(tile + first_pair() + e / 4 * 32 + e % 4 * 2, source.slot(lane_id(), 8 * step + e));
      tile += 512;
    }
  }
};
