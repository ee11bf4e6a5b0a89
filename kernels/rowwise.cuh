// What the operators on rows share with their gradients.
#pragma once
#include "common.cuh"

struct Rows {
  const void* at;  // or null
  u64 stride;

  template <class T, int N> INLINE Pack<T, N> load(size_t row, u32 column) const {
    return *reinterpret_cast<const Pack<T, N>*>(static_cast<const T*>(at) + row * stride + column);
  }
};
SHARED_LAYOUT(Rows, 16, AT(at, 0) && AT(stride, 8))

INLINE float block_sum(float value, float* partial) {
  value = warp_sum(value);
  if (lane_id() == 0) partial[threadIdx.x / 32] = value;
  __syncthreads();
  return warp_sum(lane_id() < blockDim.x / 32 ? partial[lane_id()] : 0);
}

enum Curve : u32 { GELU, TANH_GELU, SILU, RELU };

INLINE float curve_at(Curve curve, float x) {
  if (curve == GELU) return 0.5f * x * (1 + erff(0.70710678f * x));
  if (curve == RELU) return x < 0 ? 0 : x;
  return __fdividef(x, 1 + __expf(curve == SILU ? -x : -1.5957692f * x * (1 + 0.044715f * x * x)));
}
