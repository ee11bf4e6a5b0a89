// What attention shares with its gradient.
#pragma once
#include "mma.cuh"

constexpr float LOG2_E = 1.44269504f, LOWEST = -3e38f;

INLINE float exp2_fast(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

template <class T> INLINE u32 pack_pair(float low, float high) {
  u32 pair;
  if constexpr (is_bf16<T>) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
