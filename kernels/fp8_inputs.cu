// Rounds x to FP8 for gemm_regular.cu, with one scale a token. Each row of a block takes a token.
//
//   2:4     32 columns, in groups of four   0 1 2 3 4 5 6 7   -->   0 4 1 5 | 2 6 3 7
//   dense   16 columns, in pairs            0 1 2 3 4 5 6 7   -->   0 4 1 5 2 6 3 7
//
// A thread makes one piece of 16 bytes from two. Both strides count such pieces, and `to_stride` is even.
#include <cuda_fp8.h>

#include "common.cuh"

constexpr float LARGEST = 448, LEAST_PEAK = 1e-30f;

template <class T, bool SPARSE> INLINE void round_token(const uint4* x, u32 stride, uint4* to, u32 to_stride, float* scales, u32 tokens) {
  __shared__ u32 peaks[32];
  struct Sixteen {
    u32 pairs[8];
  };
  // Rows past the last token repeat it.
  const u32 token = min(blockIdx.x * blockDim.y + threadIdx.y, tokens - 1), warps = blockDim.x / 32;
  x += size_t(token) * stride, to += size_t(token) * to_stride;
  auto load = [&](u32 piece) {
    const u32 first = SPARSE ? piece / 2 * 4 + piece % 2 : 2 * piece, second = first + 1 + SPARSE;
    const uint4 a = first < stride ? x[first] : uint4{}, b = second < stride ? x[second] : uint4{};
    return Sixteen{{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
  };
  // As whole numbers the magnitudes keep their order, with NaN last, which then spoils the scale.
  u32 largest = 0;
  auto survey = [&](const Sixteen& inputs) {
#pragma unroll
    for (int i = 0; i < 8; i++) largest = __vmaxu2(largest, inputs.pairs[i] & 0x7fff7fff);
  };
  admit_next_kernel(), await_earlier_kernels();
  const Sixteen kept[2] = {load(threadIdx.x), load(threadIdx.x + blockDim.x)};
  survey(kept[0]), survey(kept[1]);
  for (u32 piece = threadIdx.x + 2 * blockDim.x; piece < to_stride; piece += blockDim.x) survey(load(piece));
  largest = __reduce_max_sync(ALL_LANES, max(largest >> 16, largest & 0xffff));
  if (lane_id() == 0) peaks[threadIdx.y * warps + threadIdx.x / 32] = largest;
  __syncthreads();
  const u32 bits = __reduce_max_sync(ALL_LANES, lane_id() < warps ? peaks[threadIdx.y * warps + lane_id()] : 0);
  const float own = widened<T>(bits), peak = own < LEAST_PEAK ? LEAST_PEAK : own, inverse = LARGEST / peak;
  if (threadIdx.x == 0) scales[token] = peak / LARGEST;

  auto store = [&](u32 piece, const Sixteen& inputs) {
    u32 rounded[4] = {};
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const int pair = SPARSE ? i / 4 * 2 + i / 2 % 2 * 4 + i % 2 : i / 2 + i % 2 * 4;
      const float2 scaled = {widened<T>(inputs.pairs[pair] & 0xffff) * inverse, widened<T>(inputs.pairs[pair] >> 16) * inverse};
      rounded[i / 2] |= u32(__nv_cvt_float2_to_fp8x2(scaled, __NV_SATFINITE, __NV_E4M3)) << i % 2 * 16;
    }
    if (piece < to_stride) to[piece] = {rounded[0], rounded[1], rounded[2], rounded[3]};
  };
  store(threadIdx.x, kept[0]), store(threadIdx.x + blockDim.x, kept[1]);
  for (u32 piece = threadIdx.x + 2 * blockDim.x; piece < to_stride; piece += blockDim.x) store(piece, load(piece));
}

#define DEFINE(FORMAT, T, SPARSE)                                                                                      \
  KERNEL __launch_bounds__(1024) round_##FORMAT##_##T(const uint4* x, u32 stride, uint4* to, u32 to_stride, float* scales, u32 tokens) { \
    round_token<T, SPARSE>(x, stride, to, to_stride, scales, tokens);                                                          \
  }
DEFINE(TwoFourFp8, f16, true) DEFINE(TwoFourFp8, bf16, true) DEFINE(DenseFp8, f16, false) DEFINE(DenseFp8, bf16, false)
