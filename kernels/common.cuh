// Number types and the warp-level helpers that every kernel shares.
#pragma once
#include <cstddef>
#include <type_traits>

#include <cuda_bf16.h>
#include <cuda_fp16.h>

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using f32 = float;
using f16 = __half;
using bf16 = __nv_bfloat16;

#define INLINE __device__ __forceinline__
#define KERNEL extern "C" __global__ void
#define EACH_FLOAT(DEFINE) DEFINE(f32) DEFINE(f16) DEFINE(bf16)

// For a struct that the host fills: its twin in src/cuda/ asserts the same numbers.
#define SHARED_LAYOUT(TYPE, SIZE, ...)                   \
  namespace {                                            \
  template <class Shared> struct Layout;                 \
  template <> struct Layout<TYPE> {                      \
    using Shared = TYPE;                                 \
    static_assert(sizeof(TYPE) == SIZE && __VA_ARGS__);  \
  };                                                     \
  }
#define AT(FIELD, OFFSET) offsetof(Shared, FIELD) == OFFSET

constexpr u32 ALL_LANES = ~0u;

template <class T> constexpr bool is_bf16 = false;
template <> constexpr bool is_bf16<bf16> = true;

// The 16-bit number in a word's lower half.
template <class T> INLINE float widened(u32 bits) {
  if constexpr (is_bf16<T>) return __uint_as_float(bits << 16);
  else return __half2float(__ushort_as_half(bits));
}

// N values that are loaded or stored by one instruction.
template <class T, int N> struct alignas(sizeof(T) * N) Pack {
  T at[N];
};

template <class T> using Pair = std::conditional_t<is_bf16<T>, __nv_bfloat162, __half2>;
template <class T> INLINE Pair<T> as_pair(u32 bits) { return reinterpret_cast<Pair<T>&>(bits); }
template <class P> INLINE u32 as_word(P pair) { return reinterpret_cast<u32&>(pair); }

// Multiplies eight 16-bit inputs by their scales.
template <class T> INLINE uint4 scaled(uint4 inputs, uint4 scales) {
  auto product = [](u32 a, u32 b) { return as_word(__hmul2(as_pair<T>(a), as_pair<T>(b))); };
  return {product(inputs.x, scales.x), product(inputs.y, scales.y), product(inputs.z, scales.z), product(inputs.w, scales.w)};
}

INLINE u32 lane_id() { return threadIdx.x % 32; }
INLINE size_t thread_index() { return size_t(blockIdx.x) * blockDim.x + threadIdx.x; }
INLINE size_t thread_count() { return size_t(gridDim.x) * blockDim.x; }
INLINE u32 div_ceil(u32 a, u32 b) { return (a + b - 1) / b; }
INLINE u32 bits_below(u32 bit) { return (1u << bit) - 1; }

// Lanes with none that far below keep their value. The shuffle's own predicate saves a comparison.
INLINE u32 plus_lower_lane(u32 value, int distance) {
  asm volatile("{.reg .pred p; .reg .u32 v; shfl.sync.up.b32 v|p, %0, %1, 0, -1; @p add.u32 %0, %0, v;}" : "+r"(value) : "r"(distance));
  return value;
}

// The sum over this lane and all lower ones.
INLINE u32 warp_prefix_sum(u32 value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) value = plus_lower_lane(value, distance);
  return value;
}

// The sum over each aligned group of `width` lanes, in all of them.
INLINE float warp_sum(float value, u32 width = 32) {
  for (u32 distance = width / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(ALL_LANES, value, distance);
  return value;
}

INLINE void prefetch_line(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// On Hopper a kernel may start while the one before it still runs. Until `await_earlier_kernels`
// it may read weights, which never change, and must touch no other global memory.
INLINE void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

INLINE void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
