// What only training needs: the gradients of rowwise.cu, the loss between two models' logits, and sampling.
//
//   x  [row][stride]  as in rowwise.cu. Each result is [row][width].
#include "rowwise.cuh"

template <class T, int N> INLINE void store(T* to, size_t row, u32 width, u32 at, const Pack<T, N>& values) {
  *reinterpret_cast<Pack<T, N>*>(to + row * width + at) = values;
}

#define EACH_PIECE(AT) for (u32 AT = N * threadIdx.x; AT < width; AT += N * blockDim.x)

// One block a row, which it reads again from L1.
template <class T, int N> INLINE void normalize_gradient(Rows x, Rows gradient, Rows weight, u32 width, float epsilon, u32 removes_mean, T* of_x) {
  __shared__ float partial[4][32];
  admit_next_kernel(), await_earlier_kernels();
  float total = 0, squares = 0, pull = 0, along = 0;
  if (removes_mean) {
    EACH_PIECE(at) {
      const Pack<T, N> own = x.load<T, N>(blockIdx.x, at);
      for (int i = 0; i < N; i++) total += float(own.at[i]);
    }
  }
  const float mean = removes_mean ? block_sum(total, partial[0]) / width : 0;
  EACH_PIECE(at) {
    const Pack<T, N> own = x.load<T, N>(blockIdx.x, at), g = gradient.load<T, N>(blockIdx.x, at), gains = weight.load<T, N>(0, at);
    for (int i = 0; i < N; i++) {
      const float centred = float(own.at[i]) - mean, h = float(g.at[i]) * float(gains.at[i]);
      squares += centred * centred, pull += h, along += h * centred;
    }
  }
  const float scale = rsqrtf(block_sum(squares, partial[1]) / width + epsilon);
  const float shift = removes_mean ? block_sum(pull, partial[2]) / width : 0, slope = block_sum(along, partial[3]) / width * scale * scale;
  EACH_PIECE(at) {
    Pack<T, N> own = x.load<T, N>(blockIdx.x, at), g = gradient.load<T, N>(blockIdx.x, at), gains = weight.load<T, N>(0, at);
    for (int i = 0; i < N; i++) own.at[i] = T(scale * (float(g.at[i]) * float(gains.at[i]) - shift - (float(own.at[i]) - mean) * slope));
    store(of_x, blockIdx.x, width, at, own);
  }
}

INLINE float slope_at(Curve curve, float x) {
  if (curve == GELU) return 0.5f * (1 + erff(0.70710678f * x)) + 0.39894228f * x * __expf(-0.5f * x * x);
  if (curve == RELU) return x > 0;
  const float inner = curve == SILU ? x : 1.5957692f * x * (1 + 0.044715f * x * x), rise = curve == SILU ? 1 : 1.5957692f * (1 + 0.134145f * x * x);
  const float gate = __fdividef(1, 1 + __expf(-inner));
  return gate * (1 + x * (1 - gate) * rise);
}

template <class T, int N> INLINE void activate_gradient(Rows x, Rows factors, Rows gradient, u32 width, Curve curve, T* of_x, T* of_factors) {
  admit_next_kernel(), await_earlier_kernels();
  EACH_PIECE(at) {
    Pack<T, N> own = x.load<T, N>(blockIdx.x, at), g = gradient.load<T, N>(blockIdx.x, at), other;
    if (factors.at) other = factors.load<T, N>(blockIdx.x, at);
    for (int i = 0; i < N; i++) {
      const float value = own.at[i], pull = g.at[i];
      own.at[i] = T(pull * slope_at(curve, value) * (factors.at ? float(other.at[i]) : 1));
      other.at[i] = T(pull * curve_at(curve, value));
    }
    store(of_x, blockIdx.x, width, at, own);
    if (factors.at) store(of_factors, blockIdx.x, width, at, other);
  }
}

// Rotates each head's halves by the waves of the row's token, which are [tokens][size / 2].
template <class T, int N> INLINE void turn(Rows x, const float* cosines, const float* sines, u32 tokens, u32 size, u32 row_width, T* y) {
  admit_next_kernel(), await_earlier_kernels();
  const u32 half = size / 2, width = row_width / 2, first = blockIdx.x % tokens * half;
  EACH_PIECE(at) {
    const u32 pair = at % half, column = at / half * size + pair;
    Pack<T, N> low = x.load<T, N>(blockIdx.x, column), high = x.load<T, N>(blockIdx.x, column + half);
    for (int i = 0; i < N; i++) {
      const float a = low.at[i], b = high.at[i], cosine = cosines[first + pair + i], sine = sines[first + pair + i];
      low.at[i] = T(a * cosine - b * sine), high.at[i] = T(b * cosine + a * sine);
    }
    store(y, blockIdx.x, row_width, column, low), store(y, blockIdx.x, row_width, column + half, high);
  }
}

INLINE float block_max(float value, float* partial) {
  for (u32 distance = 16; distance > 0; distance /= 2) value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, distance));
  if (lane_id() == 0) partial[threadIdx.x / 32] = value;
  __syncthreads();
  for (u32 warp = 0; warp < blockDim.x / 32; warp++) value = fmaxf(value, partial[warp]);
  return value;
}

// The logarithm of the sum of a row's exponentials. `partial` has room for 64.
template <class T, int N> INLINE float log_total(Rows x, u32 width, float* partial) {
  float highest = -3e38f, total = 0;
  EACH_PIECE(at) {
    const Pack<T, N> own = x.load<T, N>(blockIdx.x, at);
    float top = highest;
    for (int i = 0; i < N; i++) top = fmaxf(top, own.at[i]);
    total *= __expf(highest - top), highest = top;
    for (int i = 0; i < N; i++) total += __expf(float(own.at[i]) - top);
  }
  const float top = block_max(highest, partial);
  return top + __logf(block_sum(total * __expf(highest - top), partial + 32));
}

// Each row's Kullback-Leibler divergence from the teacher's likelihoods, and its gradient.
template <class T, int N> INLINE void diverge(Rows student, Rows teacher, u32 width, T* gradient, float* losses) {
  __shared__ float partial[5 * 32];
  admit_next_kernel(), await_earlier_kernels();
  const float own_total = log_total<T, N>(student, width, partial), wanted_total = log_total<T, N>(teacher, width, partial + 64);
  float loss = 0;
  EACH_PIECE(at) {
    Pack<T, N> own = student.load<T, N>(blockIdx.x, at), wanted = teacher.load<T, N>(blockIdx.x, at);
    for (int i = 0; i < N; i++) {
      const float own_log = float(own.at[i]) - own_total, wanted_log = float(wanted.at[i]) - wanted_total, likelihood = __expf(wanted_log);
      if (likelihood != 0) loss += likelihood * (wanted_log - own_log);
      own.at[i] = T(__expf(own_log) - likelihood);
    }
    store(gradient, blockIdx.x, width, at, own);
  }
  loss = block_sum(loss, partial + 128);
  if (threadIdx.x == 0) losses[blockIdx.x] = loss;
}

// Draws a token from each row of logits: the one that is highest with Gumbel's noise added.
KERNEL draw(const float* logits, u32 width, u64 seed, u32* tokens) {
  __shared__ float partial[32];
  float best = -INFINITY;
  u32 token = 0;
  for (u32 at = threadIdx.x; at < width; at += blockDim.x) {
    // SplitMix64.
    u64 bits = seed + (size_t(blockIdx.x) * width + at + 1) * 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9, bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    // Winners are those whose wait is short, where this has all its digits.
    const float wait = -log1pf(-(float(u32(bits >> 32)) + 0.5f) * 0x1.fffffep-33f);
    const float noisy = logits[size_t(blockIdx.x) * width + at] - __logf(wait);
    if (noisy > best) best = noisy, token = at;
  }
  __shared__ u32 winner;
  if (threadIdx.x == 0) winner = width - 1;
  if (block_max(best, partial) == best) atomicMin(&winner, token);
  __syncthreads();
  if (threadIdx.x == 0) tokens[blockIdx.x] = winner;
}

#define DEFINE_KERNELS(T, NAME, N)                                                                                               \
  KERNEL normalize_gradient_##NAME##_##T(Rows x, Rows gradient, Rows weight, u32 width, float epsilon, u32 removes_mean, T* of_x) { \
    normalize_gradient<T, N>(x, gradient, weight, width, epsilon, removes_mean, of_x);                                           \
  }                                                                                                                              \
  KERNEL activate_gradient_##NAME##_##T(Rows x, Rows factors, Rows gradient, u32 width, Curve curve, T* of_x, T* of_factors) {   \
    activate_gradient<T, N>(x, factors, gradient, width, curve, of_x, of_factors);                                               \
  }                                                                                                                              \
  KERNEL turn_##NAME##_##T(Rows x, const float* cosines, const float* sines, u32 tokens, u32 size, u32 width, T* y) {            \
    turn<T, N>(x, cosines, sines, tokens, size, width, y);                                                                       \
  }                                                                                                                              \
  KERNEL __launch_bounds__(1024) diverge_##NAME##_##T(Rows student, Rows teacher, u32 width, T* gradient, float* losses) {       \
    diverge<T, N>(student, teacher, width, gradient, losses);                                                                    \
  }
// Between the kept values and their row-major places in a dense matrix.
#define DEFINE_PLACES(T)                                                        \
  KERNEL spread_##T(const T* values, const u32* places, u64 count, T* dense) {  \
    if (thread_index() < count) dense[places[thread_index()]] = values[thread_index()]; \
  }                                                                             \
  KERNEL collect_##T(const T* dense, const u32* places, u64 count, T* values) { \
    if (thread_index() < count) values[thread_index()] = dense[places[thread_index()]]; \
  }
#define DEFINE(T) DEFINE_KERNELS(T, aligned, 16 / sizeof(T)) DEFINE_KERNELS(T, ragged, 1) DEFINE_PLACES(T)
EACH_FLOAT(DEFINE)
