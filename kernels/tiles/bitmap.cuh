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

  template <class T = void> static INLINE void decode(Fragment& f, u32 tile, u32, u32) {
    const u32 mask = load_shared_u32(tile + 4 * lane_id());
    u32 next = tile + 128;
#pragma unroll
    for (int round = 0; round < 2; round++) {
      // Four quads at a time, with one count in each byte.
      u32 stored[4], summed[4];
#pragma unroll
      for (int q = 0; q < 4; q++) {
        stored[q] = mask >> (4 * round + q) & EACH_BYTE;
        summed[q] = stored[q] * EACH_BYTE;
      }
      const u32 own = __byte_perm(__byte_perm(summed[0], summed[1], 0x73), __byte_perm(summed[2], summed[3], 0x73), 0x5410);
      const u32 through = warp_prefix_sum(own), totals = __shfl_sync(ALL_LANES, through, 31), before = through - own;
#pragma unroll
      for (int q = 0; q < 4; q++) {
        const u32 start = __dp4a(before, 2u << 8 * q, next);
        const u32 middle = __dp4a(stored[q], 0x0202u, start), end = __dp4a(stored[q], 2 * EACH_BYTE, start);
        next = __dp4a(totals, 2u << 8 * q, next);
        // All four loads always run. Where a value is absent, the selector takes the load's zero upper half.
        const u32 selectors = 0x76327632 - 0x22 * stored[q];
        u32* a = f.a + 8 * round + 2 * q;
        a[0] = pick_bytes(load_shared_u16(start), load_shared_u16(middle - 2), selectors);
        a[1] = pick_bytes(load_shared_u16(middle), load_shared_u16(end - 2), selectors >> 16);
      }
    }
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
