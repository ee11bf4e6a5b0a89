// The scales of an x that rounded_inputs.cu has rounded.
//
// In int8, a token with a few loud inputs has a scale for each chunk of its columns. Its sums stay whole numbers,
// and change their unit between two chunks. Any other token has ratios of one, which leave its sums as they are.
#pragma once
#include "tiles/tile.cuh"

constexpr u32 CHUNK_COLS = 256, RATIO_BITS = 24;

struct TokenScales {
  float* last;  // [pitch]: of a token's last chunk, and negative if its chunks differ
  int* ratios;  // [chunks - 1][pitch]: a chunk's scale over the next one's, in fixed point
  u32 pitch;    // even, with room for whole jobs

  // Of a lane's two tokens, among the eight from `first`.
  INLINE float2 of_lane(u32 first) const {
    const float2 both = *reinterpret_cast<const float2*>(last + first + lane_id() % 4 * 2);
    return {fabsf(both.x), fabsf(both.y)};
  }

  template <int TOKENS> INLINE bool any_has_chunks(u32 first) const {
    u32 signs = 0;
#pragma unroll
    for (int i = 0; i < TOKENS; i += 32) signs |= __float_as_uint(last[first + i + lane_id()]);
    return __any_sync(ALL_LANES, signs >> 31);
  }

  // Takes the sums of some strips, [STRIPS][TOKENS / 2], past the end of a chunk.
  template <int TOKENS, int STRIPS> INLINE void rescale(int* sums, u32 chunk, u32 first) const {
    const int2* own = reinterpret_cast<const int2*>(ratios + size_t(chunk) * pitch + first) + lane_id() % 4;
#pragma unroll
    for (int group = 0; group < TOKENS / 8; group++) {
      const int2 both = own[4 * group];
#pragma unroll
      for (int i = 0; i < 4 * STRIPS; i++) {
        int& sum = sums[i / 4 * TOKENS / 2 + 4 * group + i % 4];
        sum = (static_cast<long long>(sum) * (i % 2 ? both.y : both.x) + (1 << (RATIO_BITS - 1))) >> RATIO_BITS;
      }
    }
  }
};
SHARED_LAYOUT(TokenScales, 24, AT(last, 0) && AT(ratios, 8) && AT(pitch, 16))
