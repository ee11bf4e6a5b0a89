// Very sparse weights: each non-zero with its 10-bit place in the tile, in n groups of four.
//
//   bytes   0..8n    four values a group; zeros are padding
//          8n..12n   a word a group: three places, and the low two bits of the fourth
//         12n..13n   a byte a group: the rest of the fourth
//
// A warp drops the values into zeroed scratch, reads its fragment there and zeroes them again.
// Place 64(8h + g) + (c ^ 8g) is column c of row(g, h), which is the swizzle that `ldmatrix` wants.
// Entries are sorted by their place's bank, so that those which would collide belong to different
// store instructions. Padding has place 0.
#pragma once
#include "tile.cuh"

struct Scatter : FormatDefaults {
  static constexpr u32 STAGE_TILES = 4, SCRATCH_BYTES = 2048;

  // These ignore the bits above a place's ten.
  static INLINE u32 row_of(u32 place) { return place >> 6 & 15; }
  static INLINE u32 column_of(u32 place) { return (place ^ (place >> 3 & 0x38)) & 63; }

  struct Group {
    u32 values[4], places[4];

    INLINE Group(u32 tile, u32 groups, u32 index) {
      uint2 pairs = {};
      u32 three = 0, rest = 0;
      if (index < groups) {
        pairs = load_shared_pair(tile + 8 * index);
        three = load_shared_u32(tile + 8 * groups + 4 * index);
        rest = load_shared_u8(tile + 12 * groups + index);
      }
      values[0] = pairs.x & 0xffff, values[1] = pairs.x >> 16, values[2] = pairs.y & 0xffff, values[3] = pairs.y >> 16;
#pragma unroll
      for (int i = 0; i < 4; i++) places[i] = __funnelshift_r(three, rest, 10 * i);
    }

    INLINE void write(u32 scratch, bool erase) const {
#pragma unroll
      for (int i = 0; i < 4; i++)
        if (values[i]) store_shared_u16(scratch + 2 * (places[i] & 1023), erase ? 0 : values[i]);
    }
  };

  static INLINE u32 groups_in(u32 size) { return size * 16 / 13; }

  template <class T = void> static INLINE void decode(Fragment& f, u32 tile, u32 size, u32 scratch) {
    const u32 groups = groups_in(size), lane = lane_id();
    const Group first(tile, groups, lane);
    auto write = [&](bool erase) {
      first.write(scratch, erase);
#pragma unroll 1
      for (u32 done = 32; done < groups; done += 32) Group(tile, groups, done + lane).write(scratch, erase);
      __syncwarp();
    };
    write(false);
#pragma unroll
    for (int step = 0; step < 4; step++) load_matrices(f.a + 4 * step, scratch + lane % 16 * 128 + ((2 * step + lane / 16) ^ lane % 8) * 16);
    __syncwarp();
    write(true);
  }

  static INLINE void encode(const TileSource& source, u32 tile, u32 size) {
    const u32 groups = groups_in(size), bank = lane_id();
    auto place_of = [&](u32 i) { return i / 2 * 64 + 2 * bank + i % 2; };
    auto value_at = [&](u32 place) { return source.at(strip_row(row_of(place) % 8 * 4, row_of(place) / 8), column_of(place)); };
    auto set_bits = [](u32 at, u32 bits) {
      asm volatile("red.shared.or.b32 [%0], %1;" ::"r"(at & ~3u), "r"(bits << at % 4 * 8) : "memory");
    };
    u32 own = 0;
    for (u32 i = 0; i < 32; i++) own += value_at(place_of(i)) != 0;
    u32 entry = warp_prefix_sum(own) - own;
    for (u32 i = 0; i < 32; i++) {
      const u32 place = place_of(i), value = value_at(place);
      if (!value) continue;
      store_shared_u16(tile + 2 * entry, value);
      set_bits(tile + 8 * groups + entry / 4 * 4, place << entry % 4 * 10);
      if (entry % 4 == 3) set_bits(tile + 12 * groups + entry / 4, place >> 2);
      entry++;
    }
  }
};
