// Unstructured weights: one bit for each, and the non-zeros in the order that the lanes read them.
//
//   bytes 0..127  a mask a lane. Quad q is the fragment's registers 2q and 2q + 1; bit q + 8e says
//                 whether its e-th value is stored, so one shift spreads a quad over four bytes
//         128..   quad 0 of lane 0, of lane 1, ... of lane 31; quad 1 of lane 0, ...; four spare bytes
//
// Neighbouring lanes read neighbouring values, which keeps the loads in different banks.
#pragma once
#include "tile.cuh"

struct Bitmap : FormatDefaults {
  static constexpr u32 RUN = 8, EACH_BYTE = 0x01010101;

  // How many values of each quad a lane and those below it hold, a byte a quad. It starts with two lanes' worth,
  // and `reach` doubles that, so that a kernel can spread the shuffles' latency over several tiles.
  struct Counts {
    u32 through[2];

    Counts() = default;

    INLINE Counts(u32 mask) {
      u32 nibbles = 0;
#pragma unroll
      for (int quad = 0; quad < 4; quad++) nibbles += __dp4a(mask & 0x11111111u << quad, EACH_BYTE, 0u) << 7 * quad;
      nibbles = plus_lower_lane(nibbles, 1);
      through[0] = nibbles & 0x0f0f0f0f, through[1] = nibbles >> 4 & 0x0f0f0f0f;
    }

    template <int FROM, int TO> INLINE Counts reach() const {
      Counts wider = *this;
#pragma unroll
      for (int distance = FROM; distance < TO; distance *= 2)
        for (u32& counts : wider.through) counts = plus_lower_lane(counts, distance);
      return wider;
    }
  };

  // Calls `filled` with the fragment's steps so far, as each STEPS more are there.
  template <int STEPS, class Filled> static INLINE void gather(Fragment& f, u32 tile, u32 mask, Counts counts, Filled filled) {
    const u32 totals[2] = {__shfl_sync(ALL_LANES, counts.through[0], 31), __shfl_sync(ALL_LANES, counts.through[1], 31)};
    u32 next = tile + 128;
#pragma unroll
    for (int quad = 0; quad < 8; quad++) {
      // An odd quad's bits stay at twice their value, which saves a shift.
      const int odd = quad % 2, stored = mask >> (quad - odd) & EACH_BYTE << odd;
      const u32 end = __dp4a(counts.through[quad / 4], 2u << quad % 4 * 8, next);
      const u32 middle = __dp4a(stored, odd ? int(0xffff0000) : int(0xfefe0000), int(end));
      next = __dp4a(totals[quad / 4], 2u << quad % 4 * 8, next);
      // The first register's values end at the middle, where the second's start. For an absent value, a selector
      // takes a load's zero upper half. Each of the register's two bits adds its own step to the selector.
      const auto steps = [&](int first, int second) { return (first >> odd & 0xffff) + (second >> odd) * 0x10000; };
      const u32 before = __dp2a_lo(steps(-0x0022, -0x2244), stored, 0x7676), after = __dp2a_hi(steps(0x43de, -0x2200), stored, 0x3232);
      f.a[2 * quad] = pick_bytes(load_shared_u16(middle - 4), load_shared_u16(middle - 2), before);
      f.a[2 * quad + 1] = pick_bytes(load_shared_u16(middle), load_shared_u16(middle + 2), after);
      if ((quad + 1) % (2 * STEPS) == 0) filled((quad + 1) / 2);
    }
  }

  static INLINE u32 mask_of(u32 tile) { return load_shared_u32(tile + 4 * lane_id()); }

  template <class T = void> static INLINE void decode(Fragment& f, u32 tile, u32, u32) {
    const u32 mask = mask_of(tile);
    gather<4>(f, tile, mask, Counts(mask).reach<2, 32>(), [](int) {});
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
