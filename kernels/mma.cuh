// The warp-level tensor core instructions of sm_80 and later: 16 outputs x 8 tokens.
#pragma once
#include "tiles/tile.cuh"

#define DENSE_MMA(TYPE)                                                                                    \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}," \
      "{%0,%1,%2,%3};"                                                                                     \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                                     \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

#define SPARSE_MMA(TYPE)                                                                                   \
  asm("mma.sp::ordered_metadata.sync.aligned.m16n8k32.row.col.f32." TYPE "." TYPE ".f32 {%0,%1,%2,%3},"    \
      "{%4,%5,%6,%7}, {%8,%9,%10,%11}, {%0,%1,%2,%3}, %12, %13;"                                           \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                                     \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(b[2]), "r"(b[3]), "r"(places), \
        "n"(HALF))

template <class T> INLINE void dense_mma(float* c, const u32* a, const u32* b) {
  if constexpr (is_bf16<T>) DENSE_MMA("bf16");
  else DENSE_MMA("f16");
}

template <class T, int HALF> INLINE void sparse_mma(float* c, const u32* a, const u32* b, u32 places) {
  if constexpr (is_bf16<T>) SPARSE_MMA("bf16");
  else SPARSE_MMA("f16");
}

// Multiplies 32 columns of a tile with all tokens of x.
template <class Format, class T, int GROUPS, int HALF>
INLINE void multiply_half(float (&sums)[GROUPS][4], const typename Format::Fragment& f, u32 note, u32 x) {
  const u32 lane = lane_id();
  auto address = [&](u32 token, u32 piece) { return x + token * 128 + (piece ^ lane % 8) * 16; };
  if constexpr (Format::HALF_EMPTY || GROUPS == 1) {
    if (!Format::has_step(note, 2 * HALF) && !Format::has_step(note, 2 * HALF + 1)) return;
#pragma unroll
    for (int group = 0; group < GROUPS; group++) {
      u32 b[4];
      load_matrices(b, address(8 * group + lane % 8, 4 * HALF + lane / 8));
      if constexpr (Format::HALF_EMPTY) {
        sparse_mma<T, HALF>(sums[group], f.a + 4 * HALF, b, f.places);
      } else {
        dense_mma<T>(sums[group], f.a + 8 * HALF, b);
        dense_mma<T>(sums[group], f.a + 8 * HALF + 4, b + 2);
      }
    }
  } else {
#pragma unroll
    for (int step = 2 * HALF; step < 2 * HALF + 2; step++) {
      if (!Format::has_step(note, step)) continue;
#pragma unroll
      for (int group = 0; group < GROUPS; group += 2) {
        u32 b[4];
        load_matrices(b, address(8 * (group + lane / 16) + lane % 8, 2 * step + lane / 8 % 2));
        dense_mma<T>(sums[group], f.a + 4 * step, b);
        dense_mma<T>(sums[group + 1], f.a + 4 * step, b + 2);
      }
    }
  }
}

// Adds up, in order, the sums of the `slices` warps that split a strip's inputs, and stores them.
// `partial` has 512 bytes for each of their groups. All of the block's warps call this.
template <int GROUPS, class Out>
INLINE void join_slices(const float (&sums)[GROUPS][4], const Out& output, u32 first_token, u32 partial, u32 slice, u32 slices) {
  auto address = [&](u32 of_slice, u32 group) { return partial + (of_slice * GROUPS + group) * 512 + 16 * lane_id(); };
#pragma unroll
  for (int group = 0; group < GROUPS; group++) store_shared_floats(address(slice, group), sums[group]);
  __syncthreads();
  for (u32 group = slice; group < GROUPS; group += slices) {
    float total[4] = {};
#pragma unroll 4
    for (u32 other = 0; other < slices; other++) {
      u32 part[4];
      load_shared_quad(part, address(other, group));
      for (int i = 0; i < 4; i++) total[i] += __uint_as_float(part[i]);
    }
    output.store(total, first_token + 8 * group);
  }
}
