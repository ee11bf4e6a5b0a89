// Sparse activations: selection, expansion, and products that read only the rows they need.
//
//   values, indices  [tokens][k]          indices rise, and have 16 bits up to a width of 65,536
//   weights          [width][outputs]     so that an input that is left out skips a whole row
#include "select.cuh"

struct Indices {
  void* data;
  u32 is_wide;

  INLINE u32 at(size_t i) const { return is_wide ? static_cast<const u32*>(data)[i] : static_cast<const u16*>(data)[i]; }

  INLINE void set(size_t i, u32 index) const {
    if (is_wide) static_cast<u32*>(data)[i] = index;
    else static_cast<u16*>(data)[i] = index;
  }
};
SHARED_LAYOUT(Indices, 16, AT(data, 0) && AT(is_wide, 8))

// One block a token.
template <class T> INLINE void top_k(const T* x, u32 width, Rule rule, Indices indices, T* values) {
  const size_t first = size_t(blockIdx.x) * rule.k;
  Token<T>{x + size_t(blockIdx.x) * width, width, rule}.select([&](u32 index, T value, bool stays, u32 slot) {
    if (stays) indices.set(first + slot, index), values[first + slot] = value;
  });
}

// Copies `source` where the entry of x stays, and writes zero elsewhere.
template <class T> INLINE void mask(const T* x, u32 width, Rule rule, const T* source, T* masked) {
  const size_t first = size_t(blockIdx.x) * width;
  Token<T>{x + first, width, rule}.select(
      [&](u32 index, T, bool stays, u32) { masked[first + index] = stays ? source[first + index] : T(0.f); });
}

// One thread an entry, into zeroed memory.
template <class T> INLINE void scatter(Indices indices, const T* values, u64 count, u32 k, u32 width, T* dense) {
  const size_t at = thread_index();
  if (at < count) dense[at / k * width + indices.at(at)] = values[at];
}

template <class T, int N>
using Words = std::conditional_t<is_bf16<T> && N == 8, Pack<u32, 4>, Pack<T, N>>;

template <class T, class Word> INLINE float widen(const Word* words, int i) {
  if constexpr (std::is_same_v<T, Word>) return words[i];
  else return __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000 : words[i / 2] << 16);
}

template <class T> struct Weights {
  const T *rows, *bias;
  T* y;
  u32 outputs;
  u32 lanes;  // how many threads lie across a row, N outputs each: a power of two up to 32
};
SHARED_LAYOUT(Weights<f32>, 32, AT(rows, 0) && AT(bias, 8) && AT(y, 16) && AT(outputs, 24) && AT(lanes, 28))

// Sums `count` scaled rows for token blockIdx.x. The block's groups of lanes take the rows in turn.
template <class T, int N, class IndexOf, class ValueOf>
INLINE void add_rows(const Weights<T>& w, u32 count, IndexOf index_of, ValueOf value_of, float* partial) {
  constexpr int IN_FLIGHT = 8;
  const u32 groups = blockDim.x / w.lanes, span = w.lanes * N;
  for (u32 first_column = blockIdx.y * span; first_column < w.outputs; first_column += gridDim.y * span) {
    const T* column = w.rows + min(first_column + threadIdx.x % w.lanes * N, w.outputs - N);
    float sums[N] = {};
    for (u32 first = threadIdx.x / w.lanes; first < count; first += groups * IN_FLIGHT) {
      // Held as words: left to itself, the compiler widens bf16 at once and runs out of registers.
      Words<T, N> rows[IN_FLIGHT];
      float scales[IN_FLIGHT];
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; i++) {
        rows[i] = {}, scales[i] = 0;
        if (const u32 entry = first + i * groups; entry < count) {
          const u32 index = index_of(entry);
          rows[i] = *reinterpret_cast<const Words<T, N>*>(column + size_t(index) * w.outputs), scales[i] = value_of(entry, index);
        }
      }
#pragma unroll
      for (int i = 0; i < IN_FLIGHT * N; i++) sums[i % N] += scales[i / N] * widen<T>(rows[i / N].at, i % N);
    }
#pragma unroll
    for (int j = 0; j < N; j++) {
      for (u32 distance = 16; distance >= w.lanes; distance /= 2) sums[j] += __shfl_xor_sync(ALL_LANES, sums[j], distance);
      if (lane_id() < w.lanes) partial[threadIdx.x / 32 * span + lane_id() * N + j] = sums[j];
    }
    __syncthreads();
    for (u32 i = threadIdx.x; i < span && first_column + i < w.outputs; i += blockDim.x) {
      float sum = w.bias ? float(w.bias[first_column + i]) : 0;
#pragma unroll 8
      for (u32 warp = 0; warp < blockDim.x / 32; warp++) sum += partial[warp * span + i];
      w.y[size_t(blockIdx.x) * w.outputs + first_column + i] = T(sum);
    }
    __syncthreads();
  }
}

// Dynamic shared memory holds a sum for each thread and output, then the list of a fused product.
extern __shared__ float partial[];

template <class T, int N> INLINE void product(Indices indices, const T* values, u32 k, const Weights<T>& w) {
  admit_next_kernel(), await_earlier_kernels();
  const size_t first = size_t(blockIdx.x) * k;
  add_rows<T, N>(
      w, k, [&](u32 entry) { return indices.at(first + entry); }, [&](u32 entry, u32) { return float(values[first + entry]); }, partial);
}

// Every block selects for itself: that takes less time than a second launch would.
template <class T, int N> INLINE void fused_product(const T* all_x, u32 width, Rule rule, const Weights<T>& w) {
  admit_next_kernel(), await_earlier_kernels();
  u16* list = reinterpret_cast<u16*>(partial + blockDim.x * N);
  const T* x = all_x + size_t(blockIdx.x) * width;
  const u32 count = Token<T>{x, width, rule}.select([&](u32 index, T, bool stays, u32 slot) {
    if (stays) list[slot] = index;
  });
  __syncthreads();
  add_rows<T, N>(
      w, count, [&](u32 entry) { return u32(list[entry]); }, [&](u32, u32 index) { return float(x[index]); }, partial);
}

#define BLOCK_KERNEL KERNEL __launch_bounds__(1024)
#define DEFINE_PRODUCTS(T, NAME, N)                                                                  \
  BLOCK_KERNEL product_##NAME##_##T(Indices indices, const T* values, u32 k, Weights<T> w) {         \
    product<T, N>(indices, values, k, w);                                                            \
  }                                                                                                  \
  BLOCK_KERNEL fused_##NAME##_##T(const T* x, u32 width, Rule rule, Weights<T> w) { fused_product<T, N>(x, width, rule, w); }
#define DEFINE(T)                                                                                    \
  BLOCK_KERNEL top_k_##T(const T* x, u32 width, Rule rule, Indices indices, T* values) {             \
    top_k(x, width, rule, indices, values);                                                          \
  }                                                                                                  \
  BLOCK_KERNEL mask_##T(const T* x, u32 width, Rule rule, const T* source, T* masked) {              \
    mask(x, width, rule, source, masked);                                                            \
  }                                                                                                  \
  KERNEL scatter_##T(Indices indices, const T* values, u64 count, u32 k, u32 width, T* dense) {      \
    scatter(indices, values, count, k, width, dense);                                                \
  }                                                                                                  \
  DEFINE_PRODUCTS(T, aligned, 16 / sizeof(T)) DEFINE_PRODUCTS(T, ragged, 1)
EACH_FLOAT(DEFINE)
