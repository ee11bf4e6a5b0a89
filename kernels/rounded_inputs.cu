// Rounds x to FP8 or int8 for the tensor cores, after its inputs' scales. Each row of a block takes a token.
//
//   2:4     32 columns, in groups of four   0 1 2 3 4 5 6 7   -->   0 4 1 5 | 2 6 3 7
//   dense   16 columns, in pairs            0 1 2 3 4 5 6 7   -->   0 4 1 5 2 6 3 7
//
// A thread makes one piece of 16 bytes from two. Both strides count such pieces, and `to_stride` is even.
#include <cuda_fp8.h>

#include "rounded_inputs.cuh"

constexpr float LEAST_PEAK = 1e-30f;
// As on the CPU, a token is even if its peak is at most so many of its mean magnitudes. A Gaussian one has 5.
constexpr float EVEN_PEAK = 10;
// A chunk's scale is at least this share of the token's, so that a ratio of two fits in its word.
constexpr float QUIETEST = 1.f / 64;
constexpr u32 CHUNK_PIECES = CHUNK_COLS / 16, MOST_CHUNKS = 512;

template <class T> struct Sixteen {
  u32 pairs[8];

  INLINE float2 at(int pair) const { return {widened<T>(pairs[pair] & 0xffff), widened<T>(pairs[pair] >> 16)}; }

  // As whole numbers the magnitudes keep their order, with NaN last, which then spoils the scale.
  INLINE u32 peak() const {
    u32 largest = 0;
#pragma unroll
    for (u32 pair : pairs) largest = __vmaxu2(largest, pair & 0x7fff7fff);
    return max(largest >> 16, largest & 0xffff);
  }

  INLINE float magnitudes() const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 8; i++) sum += fabsf(at(i).x) + fabsf(at(i).y);
    return sum;
  }

  template <bool SPARSE, bool INTEGER> INLINE uint4 rounded(float inverse) const {
    // A sum with this has the nearest whole number in its low bits.
    constexpr float ROUNDER = 12582912;
    u32 two[8];
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const float2 v = at(SPARSE ? i / 4 * 2 + i / 2 % 2 * 4 + i % 2 : i / 2 + i % 2 * 4);
      if constexpr (INTEGER) two[i] = __byte_perm(__float_as_uint(fmaf(v.x, inverse, ROUNDER)), __float_as_uint(fmaf(v.y, inverse, ROUNDER)), 0x40);
      else two[i] = __nv_cvt_float2_to_fp8x2({v.x * inverse, v.y * inverse}, __NV_SATFINITE, __NV_E4M3);
    }
    auto word = [&](int i) { return __byte_perm(two[2 * i], two[2 * i + 1], 0x5410); };
    return {word(0), word(1), word(2), word(3)};
  }
};

template <class T, bool SPARSE, bool INTEGER> INLINE void round_token(const Operands& io, uint4* to, u32 to_stride, const TokenScales& out) {
  constexpr float LARGEST = INTEGER ? 127 : 448;
  __shared__ u32 peaks[32];
  __shared__ float sums[32], all_chunk_peaks[INTEGER ? MOST_CHUNKS : 1];
  // Rows past the last token repeat it.
  const u32 token = min(blockIdx.x * blockDim.y + threadIdx.y, io.tokens - 1), warps = blockDim.x / 32, stride = io.stride / 8;
  const uint4 *x = static_cast<const uint4*>(io.x) + size_t(token) * stride, *scales = static_cast<const uint4*>(io.input_scales);
  to += size_t(token) * to_stride;
  auto eight = [&](u32 at) { return at >= stride ? uint4{} : scales ? scaled<T>(x[at], __ldg(scales + at)) : x[at]; };
  auto load = [&](u32 piece) {
    const u32 first = SPARSE ? piece / 2 * 4 + piece % 2 : 2 * piece;
    const uint4 a = eight(first), b = eight(first + 1 + SPARSE);
    return Sixteen<T>{{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
  };
  admit_next_kernel(), await_earlier_kernels();
  const Sixteen<T> kept[2] = {load(threadIdx.x), load(threadIdx.x + blockDim.x)};
  auto each_piece = [&](auto visit) {
    visit(threadIdx.x, kept[0]);
    if (blockDim.x < to_stride) visit(threadIdx.x + blockDim.x, kept[1]);
    for (u32 first = 2 * blockDim.x; first < to_stride; first += blockDim.x) visit(first + threadIdx.x, load(first + threadIdx.x));
  };

  u32 largest = 0;
  float total = 0;
  each_piece([&](u32, const Sixteen<T>& inputs) { largest = max(largest, inputs.peak()), total += INTEGER ? inputs.magnitudes() : 0; });
  largest = __reduce_max_sync(ALL_LANES, largest);
  if (INTEGER) total = warp_sum(total);
  if (lane_id() == 0) peaks[threadIdx.y * warps + threadIdx.x / 32] = largest, sums[threadIdx.y * warps + threadIdx.x / 32] = total;
  __syncthreads();
  const float own = widened<T>(__reduce_max_sync(ALL_LANES, lane_id() < warps ? peaks[threadIdx.y * warps + lane_id()] : 0));
  const float peak = own < LEAST_PEAK ? LEAST_PEAK : own;
  if constexpr (!INTEGER) {
    if (threadIdx.x == 0) out.last[token] = peak / LARGEST;
    each_piece([&](u32 piece, const Sixteen<T>& inputs) {
      if (piece < to_stride) to[piece] = inputs.template rounded<SPARSE, false>(LARGEST / peak);
    });
  } else {
    total = warp_sum(lane_id() < warps ? sums[threadIdx.y * warps + lane_id()] : 0);
    const bool is_uneven = own * io.stride > EVEN_PEAK * total && own < INFINITY;
    // No sum of levels times weights may reach 2^31, and rounding at most doubles a level.
    const float safe = total * (LARGEST / (1 << 23)), wanted = is_uneven ? peak * QUIETEST : peak, least = wanted < safe ? safe : wanted;
    const u32 chunks = div_ceil(to_stride, CHUNK_PIECES);
    float* chunk_peaks = all_chunk_peaks + threadIdx.y * chunks;
    each_piece([&](u32 piece, const Sixteen<T>& inputs) {
      float span = least;
      if (is_uneven) span = fmaxf(span, widened<T>(__reduce_max_sync(0xffff << (lane_id() & CHUNK_PIECES), inputs.peak())));
      if (piece >= to_stride) return;
      to[piece] = inputs.template rounded<SPARSE, true>(__fdividef(LARGEST, span));
      if (piece % CHUNK_PIECES == 0) chunk_peaks[piece / CHUNK_PIECES] = span;
    });
    __syncthreads();
    if (threadIdx.x == 0) out.last[token] = chunk_peaks[chunks - 1] / (is_uneven ? -LARGEST : LARGEST);
    for (u32 chunk = threadIdx.x; chunk + 1 < chunks; chunk += blockDim.x)
      out.ratios[size_t(chunk) * out.pitch + token] = __float2int_rn(chunk_peaks[chunk] / chunk_peaks[chunk + 1] * (1 << RATIO_BITS));
  }
}

#define DEFINE_ONE(FORMAT, T, SPARSE, INTEGER)                                                                  \
  KERNEL __launch_bounds__(1024) round_##FORMAT##_##T(Operands io, uint4* to, u32 to_stride, TokenScales out) { \
    round_token<T, SPARSE, INTEGER>(io, to, to_stride, out);                                                    \
  }
#define DEFINE(T)                                                                  \
  DEFINE_ONE(TwoFourFp8, T, true, false) DEFINE_ONE(DenseFp8, T, false, false)     \
  DEFINE_ONE(TwoFourInt8, T, true, true) DEFINE_ONE(DenseInt8, T, false, true)
DEFINE(f16) DEFINE(bf16)
