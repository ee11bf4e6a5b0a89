// Attention's gradients, with the scores computed again in tiles and no atomic sum (Dao, 2023).
//
//                      a block's own 64 rows     the tiles that pass      it writes
//   first, by query    queries, gradient         keys, values             of_queries, and each query's softmax
//   then, by key       keys, values              queries, gradient        of_keys, of_values
//
// Every tensor is [all tokens][heads][size]. Rows in shared memory are padded by 16 bytes.
#include "attention.cuh"

struct Gradient {
  const void *queries, *keys, *values, *y, *of_y;
  void *of_queries, *of_keys, *of_values;
  float4* softmaxes;  // [all queries][heads]: the highest score, one over the total, and y . of_y
  const u32* starts;  // or null, as in attention.cu
  const float* bias;  // or null
  long long bias_strides[4];
  u32 texts, heads, key_heads, size, query_count, key_count, before, after;
  float scale;
};
SHARED_LAYOUT(Gradient, 160, AT(queries, 0) && AT(of_queries, 40) && AT(softmaxes, 64) && AT(starts, 72) && AT(bias, 80) &&
                                 AT(bias_strides, 88) && AT(texts, 120) && AT(scale, 152))

// Sets `sums` to a warp's 16 rows of `own` times the transpose of the LINES of `other`.
template <class T, int SIZE, int LINES> INLINE void times_transpose(float (&sums)[LINES / 8][4], u32 own, u32 other) {
  constexpr u32 PITCH = 2 * SIZE + 16;
  const u32 lane = lane_id();
#pragma unroll
  for (int i = 0; i < LINES / 2; i++) sums[i / 4][i % 4] = 0;
#pragma unroll
  for (int step = 0; step < SIZE / 16; step++) {
    u32 a[4], b[4];
    load_matrices(a, own + lane % 16 * PITCH + 32 * step + lane / 16 * 16);
#pragma unroll
    for (int n = 0; n < LINES / 8; n += 2) {
      load_matrices(b, other + (8 * n + lane / 16 * 8 + lane % 8) * PITCH + 32 * step + lane / 8 % 2 * 16);
      dense_mma<T>(sums[n], a, b), dense_mma<T>(sums[n + 1], a, b + 2);
    }
  }
}

// Adds `weights` times the LINES of `other`.
template <class T, int SIZE, int LINES> INLINE void add_lines(float (&sums)[SIZE / 8][4], const float (&weights)[LINES / 8][4], u32 other) {
#pragma unroll
  for (int step = 0; step < LINES / 16; step++) {
    u32 a[4], b[4];
#pragma unroll
    for (int i = 0; i < 4; i++) a[i] = pack_pair<T>(weights[2 * step + i / 2][i % 2 * 2], weights[2 * step + i / 2][i % 2 * 2 + 1]);
#pragma unroll
    for (int n = 0; n < SIZE / 8; n += 2) {
      load_transposed_matrices(b, other + (16 * step + lane_id() % 16) * (2 * SIZE + 16) + 16 * n + lane_id() / 16 * 16);
      dense_mma<T>(sums[n], a, b), dense_mma<T>(sums[n + 1], a, b + 2);
    }
  }
}

// One head of a text's queries or of its keys.
struct Side {
  size_t start;
  int count;
  u32 heads, head;
  INLINE size_t row(int token) const { return (start + token) * heads + head; }
};

template <class T, int SIZE, bool BY_KEY> INLINE void gradient(const Gradient& a) {
  constexpr int OWN = 64, LINES = SIZE > 64 ? 32 : 64, PITCH = 2 * SIZE + 16, PIECES = SIZE / 8;
  extern __shared__ __align__(16) u8 memory[];
  __shared__ float4 passing[LINES];
  const u32 own_tiles = shared_address(memory), other_tiles = own_tiles + 2 * OWN * PITCH;
  const u32 lane = lane_id(), warp = threadIdx.x / 32, group = a.heads / a.key_heads;
  const u32 own_heads = BY_KEY ? a.key_heads : a.heads, tiles = div_ceil(BY_KEY ? a.key_count : a.query_count, OWN);
  const u32 own_head = blockIdx.x % own_heads, text = blockIdx.x / own_heads / tiles;
  auto side = [&](const u32* starts, u32 count, u32 heads, u32 head) {
    return a.starts ? Side{starts[text], int(starts[text + 1] - starts[text]), heads, head} : Side{size_t(text) * count, int(count), heads, head};
  };
  Side queries = side(a.starts, a.query_count, a.heads, BY_KEY ? own_head * group : own_head);
  const Side keys = side(a.starts + a.texts + 1, a.key_count, a.key_heads, BY_KEY ? own_head : own_head / group);
  const Side own = BY_KEY ? keys : queries;
  const int first_own = blockIdx.x / own_heads % tiles * OWN, shift = keys.count - queries.count, before = a.before, after = a.after;
  if (first_own >= own.count) return;
  const int begin = max(BY_KEY ? first_own - after - shift : first_own + shift - before, 0);
  const int end = BY_KEY ? min(first_own + OWN + before - shift, queries.count) : min(first_own + OWN + shift + after, keys.count);

  auto fetch = [&](u32 to, int lines, const Side& from, int first, bool are_keys) {
    const u32 piece = threadIdx.x % PIECES;
    for (int line = threadIdx.x / PIECES; line < lines; line += 128 / PIECES) {
      const bool present = 8 * piece < a.size && first + line < from.count;
      const size_t at = present ? from.row(first + line) * a.size + 8 * piece : 0;
      copy_async_or_zero(to + line * PITCH + 16 * piece, static_cast<const T*>(are_keys ? a.keys : a.queries) + at, present);
      copy_async_or_zero(to + (lines + line) * PITCH + 16 * piece, static_cast<const T*>(are_keys ? a.values : a.of_y) + at, present);
    }
    commit_copies();
  };
  fetch(own_tiles, OWN, own, first_own, BY_KEY);

  const int own_row = first_own + 16 * warp + lane / 4;
  float sums[SIZE / 8][4] = {}, of_values[SIZE / 8][4] = {}, highest[2] = {LOWEST, LOWEST}, totals[2] = {}, dots[2] = {};
  if constexpr (!BY_KEY) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const size_t first = queries.row(min(own_row + 8 * half, queries.count - 1)) * a.size;
      for (u32 at = lane % 4 * 8; at < a.size; at += 32) {
        const auto y = *reinterpret_cast<const Pack<T, 8>*>(static_cast<const T*>(a.y) + first + at);
        const auto of_y = *reinterpret_cast<const Pack<T, 8>*>(static_cast<const T*>(a.of_y) + first + at);
        for (int i = 0; i < 8; i++) dots[half] += float(y.at[i]) * float(of_y.at[i]);
      }
      dots[half] = warp_sum(dots[half], 4);
    }
  }

  for (u32 member = 0; member < (BY_KEY ? group : 1); member++, queries.head += BY_KEY) {
    for (int first = begin; first < end; first += LINES) {
      __syncthreads();
      fetch(other_tiles, LINES, BY_KEY ? queries : keys, first, !BY_KEY);
      if (BY_KEY && threadIdx.x < LINES) passing[threadIdx.x] = a.softmaxes[queries.row(min(first + int(threadIdx.x), queries.count - 1))];
      await_copies<0>();
      __syncthreads();
      float scores[LINES / 8][4], pulls[LINES / 8][4];
      times_transpose<T, SIZE, LINES>(scores, own_tiles + 16 * warp * PITCH, other_tiles);
      times_transpose<T, SIZE, LINES>(pulls, own_tiles + (OWN + 16 * warp) * PITCH, other_tiles + LINES * PITCH);
#pragma unroll
      for (int half = 0; half < 2; half++) {
        auto line = [&](int j) { return j / 2 * 8 + int(lane) % 4 * 2 + j % 2; };
        auto of = [&](float(&all)[LINES / 8][4], int j) -> float& { return all[j / 2][2 * half + j % 2]; };
        float top = highest[half];
#pragma unroll
        for (int j = 0; j < LINES / 4; j++) {
          const int query = BY_KEY ? first + line(j) : own_row + 8 * half, key = BY_KEY ? own_row + 8 * half : first + line(j);
          const bool is_seen = query < queries.count && key < keys.count && key >= query + shift - before && key <= query + shift + after;
          of(scores, j) = is_seen ? of(scores, j) * (a.scale * LOG2_E) : -INFINITY;
          if (a.bias && is_seen)
            of(scores, j) += LOG2_E * a.bias[text * a.bias_strides[0] + queries.head * a.bias_strides[1] + query * a.bias_strides[2] + key * a.bias_strides[3]];
          top = fmaxf(top, of(scores, j));
        }
        if constexpr (!BY_KEY) {
          top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 1)), top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 2));
          const float fading = exp2_fast(highest[half] - top);
          highest[half] = top, totals[half] *= fading;
#pragma unroll
          for (int j = 0; j < SIZE / 4; j++) sums[j / 2][2 * half + j % 2] *= fading;
        }
#pragma unroll
        for (int j = 0; j < LINES / 4; j++) {
          const float4 softmax = BY_KEY ? passing[line(j)] : float4{top, 1, dots[half]};
          totals[half] += of(scores, j) = exp2_fast(of(scores, j) - softmax.x) * softmax.y;
          of(pulls, j) = of(scores, j) * (of(pulls, j) - softmax.z);
        }
      }
      add_lines<T, SIZE, LINES>(sums, pulls, other_tiles);
      if constexpr (BY_KEY) add_lines<T, SIZE, LINES>(of_values, scores, other_tiles + LINES * PITCH);
    }
  }
  await_copies<0>();

#pragma unroll
  for (int half = 0; half < 2; half++) {
    const float total = warp_sum(totals[half], 4), share = BY_KEY ? 1 : total == 0 ? 0 : 1 / total;
    if (own_row + 8 * half >= own.count) continue;
    const size_t row = own.row(own_row + 8 * half);
    if (!BY_KEY && lane % 4 == 0) a.softmaxes[row] = {highest[half], share, dots[half]};
#pragma unroll
    for (int n = 0; n < SIZE / 8; n++) {
      if (8 * n >= a.size) break;
      auto put = [&](void* to, const float* pair, float factor) {
        *reinterpret_cast<u32*>(static_cast<T*>(to) + row * a.size + 8 * n + lane % 4 * 2) = pack_pair<T>(pair[0] * factor, pair[1] * factor);
      };
      put(BY_KEY ? a.of_keys : a.of_queries, sums[n] + 2 * half, share * a.scale);
      if constexpr (BY_KEY) put(a.of_values, of_values[n] + 2 * half, 1);
    }
  }
}

#define DEFINE_ONE(T, SIZE)                                                                                                   \
  KERNEL __launch_bounds__(128, 2) by_query_##T##_##SIZE(const __grid_constant__ Gradient a) { gradient<T, SIZE, false>(a); } \
  KERNEL __launch_bounds__(128, 2) by_key_##T##_##SIZE(const __grid_constant__ Gradient a) { gradient<T, SIZE, true>(a); }
#define DEFINE(T) DEFINE_ONE(T, 32) DEFINE_ONE(T, 64) DEFINE_ONE(T, 128)
DEFINE(f16) DEFINE(bf16)
