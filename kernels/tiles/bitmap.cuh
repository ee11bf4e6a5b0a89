// Unstructured weights: one bit for each, and the non-zeros in the order that the lanes read them.
//
//   bytes 0..127  a mask a lane. Quad q is the fragment's registers 2q and 2q + 1; bit q + 8e says
//                 whether its e-th value is stored, so one shift spreads a quad over four bytes
//         128..   quad 0 of lane 0, of lane 1, ... of lane 31; quad 1 of lane 0, ...; two spare bytes
//
// Neighbouring lanes read neighbouring values, which keeps the loads in different banks.
#pragma once
#include "tile.cuh"

struct Bitmap : FormatDefaults {
  static constexpr u32 RUN = 8, EACH_BYTE = 0x01010101;

  // What a lane must learn from the others, for four quads at a time, with one count in each byte.
  struct Counts {
    u32 mask, before[2], totals[2];

    INLINE Counts(u32 mask) : mask(mask) {
#pragma unroll
      for (int round = 0; round < 2; round++) {
        u32 summed[4];
#pragma unroll
        for (int q = 0; q < 4; q++) summed[q] = stored(4 * round + q) * EACH_BYTE;
        const u32 own = __byte_perm(__byte_perm(summed[0], summed[1], 0x73), __byte_perm(summed[2], summed[3], 0x73), 0x5410);
        const u32 through = warp_prefix_sum(own);
        totals[round] = __shfl_sync(ALL_LANES, through, 31), before[round] = through - own;
      }
    }

    INLINE u32 stored(int quad) const { return mask >> quad & EACH_BYTE; }
  };

  static INLINE void gather(Fragment& f, u32 tile, const Counts& counts) {
    u32 next = tile + 128;
#pragma unroll
    for (int quad = 0; quad < 8; quad++) {
      const u32 stored = counts.stored(quad), start = __dp4a(counts.before[quad / 4], 2u << quad % 4 * 8, next);
      const u32 middle = __dp4a(stored, 0x0202u, start), end = __dp4a(stored, 2 * EACH_BYTE, start);
      next = __dp4a(counts.totals[quad / 4], 2u << quad % 4 * 8, next);
      // All four loads always run. Where a value is absent, the selector takes the load's zero upper half.
      const u32 selectors = 0x76327632 - 0x22 * stored;
      f.a[2 * quad] = pick_bytes(load_shared_u16(start), load_shared_u16(middle - 2), selectors);
      f.a[2 * quad + 1] = pick_bytes(load_shared_u16(middle), load_shared_u16(end - 2), selectors >> 16);
    }
  }

  template <class T = void> static INLINE void decode(Fragment& f, u32 tile, u32, u32) {
    gather(f, tile, Counts(load_shared_u32(tile + 4 * lane_id())));
  }

  // Unlike __byte_perm, this does not mask its selector first.
  static INLINE u32 pick_bytes(u32 low, u32 high, u32 selector) {
    u32 picked;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(low), "r"(high), "r"(selector));
    return picked;
  }

  static INLINE void encode(const TileSource& source, u32 tile, u32) {
    u32 mask = 0, next = tile + 128;
    for (u32 q = 0; q < 8; q++) {
      u32 values[4], own = 0;
#pragma unroll
      for (u32 e = 0; e < 4; e++) {
        values[e] = source.slot(lane_id(), 4 * q + e);
        own += values[e] != 0;
        mask |= u32(values[e] != 0) << (q + 8 * e);
      }
      const u32 through = warp_prefix_sum(own);
      u32 at = next + 2 * (through - own);
#pragma unroll
      for (u32 e = 0; e < 4; e++)
        if (values[e]) store_shared_u16(at, values[e]), at += 2;
      next += 2 * __shfl_sync(ALL_LANES, through, 31);
    }
    store_shared_u32(tile + 4 * lane_id(), mask);
  }
};
