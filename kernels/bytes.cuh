// Sums in whole numbers, over levels that lie by input as quantized_inputs.cu has them.
#pragma once
#include "common.cuh"

// The outputs of one word of each input's levels.
template <int BITS> struct ByteSums {
  // For int4, the sums of whole bytes and of their low halves give those of both.
  int of_bytes[4] = {}, of_low[4] = {};

  static INLINE int dot(u32 levels, u32 inputs, int sum) {
    asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(levels), "r"(inputs));
    return sum;
  }

  // The words of four inputs, and those inputs as signed bytes.
  INLINE void add(const u32* rows, u32 inputs) {
    const u32 low[2] = {__byte_perm(rows[0], rows[1], 0x5140), __byte_perm(rows[2], rows[3], 0x5140)};
    const u32 high[2] = {__byte_perm(rows[0], rows[1], 0x7362), __byte_perm(rows[2], rows[3], 0x7362)};
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const u32 column = i < 2 ? __byte_perm(low[0], low[1], i % 2 ? 0x7632 : 0x5410) : __byte_perm(high[0], high[1], i % 2 ? 0x7632 : 0x5410);
      of_bytes[i] = dot(column, inputs, of_bytes[i]);
      if (BITS == 4) of_low[i] = dot(column & 0x0f0f0f0f, inputs, of_low[i]);
    }
  }

  // The sum of the inputs takes the levels' offset out.
  INLINE float of_output(int i, int input_sum) const {
    const int sum = BITS == 8 ? of_bytes[i % 4] : i % 2 ? (of_bytes[i / 2] - of_low[i / 2]) >> 4 : of_low[i / 2];
    return float(sum - input_sum * (1 << (BITS - 1)));
  }
};
