// At most two non-zeros in every four inputs, in the order that `mma.sp` and `wgmma.sp` take.
//
//   bytes   0..511   row(g, 0): [16 columns: 4][g: 8][group of four: 4][its two values]
//         512..575   places, a word for each of lanes 0 to 15
//        576..1151   the same for row(g, 1), and for lanes 16 to 31
//
// So the values are the 8 x 8 matrices of `ldmatrix`, and `wgmma` can read four strips' tiles where they lie.
// Lane 4g + t places the groups of columns 16t..16t + 15, a nibble each, for row(g, 0) in its word's low half
// and row(g, 1) in its high half. Its register 4h + r belongs to row(g, r % 2) and group 8h + 4(r / 2) + t.
#pragma once
#include "tile.cuh"

struct TwoFour : FormatDefaults {
  static constexpr bool HALF_EMPTY = true;
  static constexpr u32 MATRIX_BYTES = 128, HALF_BYTES = 576, FIXED_BYTES = 2 * HALF_BYTES;

  struct Fragment {
    u32 a[8], places;

    INLINE u32 dense(u32 index) const {
      const u32 half = index % 2, step = index / 4, quad = lane_id() & ~3u;
      const u32 group = index / 2 % 2 * 2 + lane_id() % 4 / 2, column = lane_id() % 2 * 2;
      const u32 pair = __shfl_sync(ALL_LANES, a[2 * step + half], quad + group);
      const u32 nibble = __shfl_sync(ALL_LANES, places, quad + step) >> (16 * half + 4 * group);
      auto value = [&](u32 c) { return (nibble & 3) == c ? pair & 0xffff : (nibble >> 2 & 3) == c ? pair >> 16 : 0; };
      return value(column) | value(column + 1) << 16;
    }
  };

  // The copy engine fills a tile outside the matrix with zeros, which the instructions do not allow of places.
  static INLINE u32 allowed(u32 places) { return places ? places : 0x44444444; }

  static INLINE u32 matrix_at(u32 tile, u32 index) { return tile + index % 2 * HALF_BYTES + index / 2 * MATRIX_BYTES; }
  static INLINE u32 places_at(u32 tile) { return tile + (1 + lane_id() / 16) * 4 * MATRIX_BYTES + 4 * lane_id(); }

  template <class T = void> static INLINE void decode(Fragment& f, u32 tile, u32, u32) {
    const u32 row = matrix_at(tile, lane_id() / 8) + lane_id() % 8 * 16;
    load_matrices(f.a, row), load_matrices(f.a + 4, row + 2 * MATRIX_BYTES);
    f.places = load_shared_u32(places_at(tile));
  }

  // Two ascending columns that cover the group's non-zeros: the instruction allows no other order.
  static INLINE uint2 kept_columns(const TileSource& source, u32 row, u32 group) {
    u32 bits = 0;
    for (u32 c = 0; c < 4; c++) bits |= u32(source.at(row, 4 * group + c) != 0) << c;
    while (__popc(bits) < 2) bits |= bits + 1;
    return {u32(__ffs(bits) - 1), u32(31 - __clz(bits))};
  }

  static INLINE void encode(const TileSource& source, u32 tile, u32) {
    const u32 lane = lane_id();
    u32 places = 0;
    for (u32 i = 0; i < 8; i++) {
      const u32 row = strip_row(lane, i % 2), group = i / 2 * 4 + lane % 4;
      const uint2 kept = kept_columns(source, row, group);
      const u32 pair = source.at(row, 4 * group + kept.x) | source.at(row, 4 * group + kept.y) << 16;
      store_shared_u32(matrix_at(tile, i) + 4 * lane, pair);
      const uint2 placed = kept_columns(source, strip_row(lane, i / 4), lane % 4 * 4 + i % 4);
      places |= (placed.x | placed.y << 2) << 4 * i;
    }
    store_shared_u32(places_at(tile), places);
  }
};
