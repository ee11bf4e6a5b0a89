// What lies between a transformer's products: norms with their residual, activations, and rotary positions.
//
//   x  [row][stride]  of which `width` values count. A thread takes N neighbours: 16 bytes, where all is aligned.
#include "rowwise.cuh"

// One block a row, which waits in dynamic shared memory. `sums`, if not null, gets x + residual.
template <class T, int N>
INLINE void normalize(Rows x, Rows residual, Rows weight, Rows bias, u32 width, float epsilon, u32 removes_mean, T* y, T* sums) {
  extern __shared__ __align__(16) u8 memory[];
  __shared__ float partial[2][32];
  Pack<T, N>* row = reinterpret_cast<Pack<T, N>*>(memory);
  admit_next_kernel(), await_earlier_kernels();
  const size_t first = size_t(blockIdx.x) * width;
  float total = 0, squares = 0;
  for (u32 at = N * threadIdx.x; at < width; at += N * blockDim.x) {
    Pack<T, N> own = x.load<T, N>(blockIdx.x, at);
    if (residual.at) {
      const Pack<T, N> other = residual.load<T, N>(blockIdx.x, at);
      for (int i = 0; i < N; i++) own.at[i] = T(float(own.at[i]) + float(other.at[i]));
    }
    for (int i = 0; i < N; i++) total += float(own.at[i]);
    row[at / N] = own;
    if (sums) *reinterpret_cast<Pack<T, N>*>(sums + first + at) = own;
  }
  const float mean = removes_mean ? block_sum(total, partial[0]) / width : 0;
  for (u32 at = N * threadIdx.x; at < width; at += N * blockDim.x) {
    const Pack<T, N> own = row[at / N];
    for (int i = 0; i < N; i++) squares += (float(own.at[i]) - mean) * (float(own.at[i]) - mean);
  }
  const float scale = rsqrtf(block_sum(squares, partial[1]) / width + epsilon);
  for (u32 at = N * threadIdx.x; at < width; at += N * blockDim.x) {
    Pack<T, N> own = row[at / N], gains = weight.load<T, N>(0, at), shifts = {};
    if (bias.at) shifts = bias.load<T, N>(0, at);
    for (int i = 0; i < N; i++) own.at[i] = T((float(own.at[i]) - mean) * scale * float(gains.at[i]) + float(shifts.at[i]));
    *reinterpret_cast<Pack<T, N>*>(y + first + at) = own;
  }
}

// The curve of x, times the factors if there are any. A row is blockIdx.x.
template <class T, int N> INLINE void activate(Rows x, Rows factors, u32 width, Curve curve, T* y) {
  admit_next_kernel(), await_earlier_kernels();
  for (u32 at = N * (blockIdx.y * blockDim.x + threadIdx.x); at < width; at += N * blockDim.x * gridDim.y) {
    Pack<T, N> own = x.load<T, N>(blockIdx.x, at), other;
    if (factors.at) other = factors.load<T, N>(blockIdx.x, at);
    for (int i = 0; i < N; i++) own.at[i] = T(curve_at(curve, own.at[i]) * (factors.at ? float(other.at[i]) : 1));
    *reinterpret_cast<Pack<T, N>*>(y + size_t(blockIdx.x) * width + at) = own;
  }
}

struct Rotary {
  Rows queries, keys, values;
  void* rotated;        // [row][heads][size]
  void* cache;          // [keys, values][text][key head][capacity][size]
  const double* turns;  // of each pair, for each position
  const u32* position;  // of each text's first token, or null for `start`
  u32 tokens, heads, key_heads, size, capacity, start;
  float gain;
};
SHARED_LAYOUT(Rotary, 112, AT(queries, 0) && AT(rotated, 48) && AT(cache, 56) && AT(turns, 64) && AT(position, 72) && AT(tokens, 80) && AT(gain, 104))

// Rotates a token's queries and keys, whose pairs are a head's halves, and stores its keys and values.
// One block a token, whose waves wait in dynamic shared memory.
template <class T, int N> INLINE void rotate(const Rotary& r) {
  extern __shared__ float2 waves[];
  admit_next_kernel(), await_earlier_kernels();
  const u32 half = r.size / 2, text = blockIdx.x / r.tokens, position = (r.position ? *r.position : r.start) + blockIdx.x % r.tokens;
  if (position >= r.capacity) return;
  for (u32 pair = threadIdx.x; pair < half; pair += blockDim.x) {
    const double turns = position * r.turns[pair];
    float sine, cosine;
    sincospif(float(2 * (turns - rint(turns))), &sine, &cosine);
    waves[pair] = {r.gain * cosine, r.gain * sine};
  }
  __syncthreads();
  for (u32 at = N * threadIdx.x; at < (r.heads + 2 * r.key_heads) * half; at += N * blockDim.x) {
    const u32 pair = at % half, index = at / half, kind = index < r.heads ? 0 : 1 + (index - r.heads) / r.key_heads;
    const u32 head = kind == 0 ? index : (index - r.heads) % r.key_heads;
    const Rows& from = kind == 0 ? r.queries : kind == 1 ? r.keys : r.values;
    Pack<T, N> low = from.load<T, N>(blockIdx.x, head * r.size + pair), high = from.load<T, N>(blockIdx.x, head * r.size + half + pair);
    for (int i = 0; i < N; i++) {
      const float2 wave = waves[pair + i];
      const float a = low.at[i], b = high.at[i];
      if (kind < 2) low.at[i] = T(a * wave.x - b * wave.y), high.at[i] = T(b * wave.x + a * wave.y);
    }
    const size_t cached = (size_t((kind - 1) * (gridDim.x / r.tokens) + text) * r.key_heads + head) * r.capacity + position;
    T* to = kind == 0 ? static_cast<T*>(r.rotated) + (size_t(blockIdx.x) * r.heads + head) * r.size : static_cast<T*>(r.cache) + cached * r.size;
    *reinterpret_cast<Pack<T, N>*>(to + pair) = low, *reinterpret_cast<Pack<T, N>*>(to + half + pair) = high;
  }
}

#define DEFINE_KERNELS(T, NAME, N)                                                                                                     \
  KERNEL normalize_##NAME##_##T(Rows x, Rows residual, Rows weight, Rows bias, u32 width, float epsilon, u32 removes_mean, T* y, T* sums) { \
    normalize<T, N>(x, residual, weight, bias, width, epsilon, removes_mean, y, sums);                                                 \
  }                                                                                                                                    \
  KERNEL activate_##NAME##_##T(Rows x, Rows factors, u32 width, Curve curve, T* y) { activate<T, N>(x, factors, width, curve, y); }    \
  KERNEL rotate_##NAME##_##T(const __grid_constant__ Rotary r) { rotate<T, N>(r); }
#define DEFINE(T) DEFINE_KERNELS(T, aligned, 16 / sizeof(T)) DEFINE_KERNELS(T, ragged, 1)
EACH_FLOAT(DEFINE)
