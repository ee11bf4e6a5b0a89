// Attention on the tensor cores, in tiles of keys with a running softmax (Dao, 2023).
//
//   a block's rows   [token 0: each head of the group][token 1: ...] ...    so that a group shares its keys
//   shared memory    queries [ROWS][SIZE]   keys [KEYS][SIZE]   values [KEYS][SIZE]   rows padded by 16 bytes
//
// Values load while the scores are computed, and the next keys while the values are added. Where rows are
// few, several blocks divide the keys, and `join` adds their parts.
#include "attention.cuh"

// Heads of contiguous values. The address and the strides are multiples of 16 bytes.
struct Heads {
  const void* at;
  u64 of_text, of_head, of_token;
};
SHARED_LAYOUT(Heads, 32, AT(at, 0) && AT(of_text, 8) && AT(of_head, 16) && AT(of_token, 24))

struct Attention {
  Heads queries, keys, values;
  void* y;              // [all queries][heads][size]
  float* parts;         // [all queries][heads][splits][size + 2]: sums, the highest score, the total
  const u32* starts;    // or null: of the texts' queries and the end, then the same of their keys
  const u32* position;  // or null: that of the first query, which then says how many keys there are
  const float* bias;    // or null
  long long bias_strides[4];
  u32 texts, heads, key_heads, size, query_count, key_count, before, after, splits;
  float scale;
};
SHARED_LAYOUT(Attention, 208, AT(queries, 0) && AT(y, 96) && AT(parts, 104) && AT(starts, 112) && AT(position, 120) && AT(bias, 128) &&
                                  AT(bias_strides, 136) && AT(texts, 168) && AT(splits, 200) && AT(scale, 204))

// Each of four warps has STRIPS times 16 rows. Heads smaller than SIZE are padded with zeros.
template <class T, int SIZE, int STRIPS> INLINE void attend(const Attention& a) {
  constexpr u32 ROWS = 64 * STRIPS, KEYS = SIZE > 128 ? 32 : 64, PITCH = 2 * SIZE + 16, PIECES = SIZE / 8;
  extern __shared__ __align__(16) u8 memory[];
  const u32 query_tile = shared_address(memory), key_tile = query_tile + ROWS * PITCH, value_tile = key_tile + KEYS * PITCH;
  const u32 lane = lane_id(), warp = threadIdx.x / 32, group = a.heads / a.key_heads, tiles = div_ceil(a.query_count * group, ROWS);
  const u32 split = blockIdx.x % a.splits, key_head = blockIdx.x / a.splits % a.key_heads, job = blockIdx.x / a.splits / a.key_heads;
  // The last queries see the most keys, so they go first.
  const u32 text = job / tiles, first_row = (tiles - 1 - job % tiles) * ROWS;
  admit_next_kernel(), await_earlier_kernels();

  const u32* key_starts = a.starts + a.texts + 1;
  const u32 first_query = a.starts ? a.starts[text] : 0, first_key = a.starts ? key_starts[text] : 0;
  const int queries = a.starts ? a.starts[text + 1] - first_query : a.query_count, rows = queries * group;
  const int keys = a.starts ? key_starts[text + 1] - first_key : a.position ? min(*a.position + queries, a.key_count) : a.key_count;
  if (first_row >= rows) return;
  // The positions of the block's first and last query.
  const int earliest = first_row / group + keys - queries, latest = (min(first_row + ROWS, u32(rows)) - 1) / group + keys - queries;
  const int seen_end = max(min(latest + int(a.after) + 1, keys), 0), seen_begin = min(max(earliest - int(a.before), 0), seen_end);
  const int share = div_ceil(div_ceil(seen_end - seen_begin, KEYS), a.splits) * KEYS;
  const int begin = seen_begin + split * share, end = min(begin + share, seen_end);

  const u32 piece = threadIdx.x % PIECES, own_line = threadIdx.x / PIECES;
  const bool in_head = 8 * piece < a.size;
  auto head_of = [&](const Heads& heads, u32 head, u32 token) {
    return static_cast<const T*>(heads.at) + text * heads.of_text + head * heads.of_head + token * heads.of_token + (in_head ? 8 * piece : 0);
  };
  auto fetch = [&](const Heads& heads, u32 tile, int first) {
    const T* from = head_of(heads, key_head, first_key + first);
#pragma unroll
    for (u32 i = 0; i < KEYS; i += 128 / PIECES) {
      const bool present = in_head && first + int(i + own_line) < end;
      copy_async_or_zero(tile + (i + own_line) * PITCH + 16 * piece, from + (present ? (i + own_line) * heads.of_token : 0), present);
    }
    commit_copies();
  };
  if (begin < end) {
    for (u32 line = own_line; line < ROWS; line += 128 / PIECES) {
      const u32 row = min(first_row + line, rows - 1);
      if (first_row + line / (16 * STRIPS) * 16 * STRIPS < rows)
        copy_async_or_zero(query_tile + line * PITCH + 16 * piece, head_of(a.queries, key_head * group + row % group, first_query + row / group), in_head);
    }
    fetch(a.keys, key_tile, begin);
  }

  const u32 own_row = first_row + warp * 16 * STRIPS;
  const bool has_rows = own_row < rows;
  float sums[STRIPS][SIZE / 8][4] = {}, totals[STRIPS][2] = {}, highest[STRIPS][2];
#pragma unroll
  for (int i = 0; i < 2 * STRIPS; i++) highest[i / 2][i % 2] = LOWEST;
  for (int first = begin; first < end; first += KEYS) {
    await_copies<0>();
    __syncthreads();
    fetch(a.values, value_tile, first);
    float scores[STRIPS][KEYS / 8][4] = {};
    if (has_rows) {
#pragma unroll
      for (int step = 0; step < SIZE / 16; step++) {
        u32 q[STRIPS][4];
#pragma unroll
        for (int s = 0; s < STRIPS; s++) load_matrices(q[s], query_tile + ((warp * STRIPS + s) * 16 + lane % 16) * PITCH + 32 * step + lane / 16 * 16);
#pragma unroll
        for (int n = 0; n < KEYS / 8; n += 2) {
          u32 k[4];
          load_matrices(k, key_tile + (8 * n + lane / 16 * 8 + lane % 8) * PITCH + 32 * step + lane / 8 % 2 * 16);
#pragma unroll
          for (int s = 0; s < STRIPS; s++) dense_mma<T>(scores[s][n], q[s], k), dense_mma<T>(scores[s][n + 1], q[s], k + 2);
        }
      }
    }
    await_copies<0>();
    __syncthreads();
    if (first + int(KEYS) < end) fetch(a.keys, key_tile, first + KEYS);
    if (!has_rows) continue;

    const bool is_plain = !a.bias && first + int(KEYS) <= min(end, earliest + int(a.after) + 1) && first >= latest - int(a.before);
#pragma unroll
    for (int i = 0; i < 2 * STRIPS; i++) {
      const int s = i / 2, half = i % 2;
      auto score = [&](int j) -> float& { return scores[s][j / 2][2 * half + j % 2]; };
#pragma unroll
      for (int j = 0; j < KEYS / 4; j++) score(j) *= a.scale * LOG2_E;
      if (!is_plain) {
        const u32 row = min(own_row + 8 * i + lane / 4, rows - 1);
        const int position = row / group + keys - queries, low = position - int(a.before), high = min(position + int(a.after) + 1, end);
        const float* bias = a.bias + text * a.bias_strides[0] + (key_head * group + row % group) * a.bias_strides[1] + row / group * a.bias_strides[2];
#pragma unroll
        for (int j = 0; j < KEYS / 4; j++) {
          const int key = first + j / 2 * 8 + lane % 4 * 2 + j % 2;
          if (key < low || key >= high) score(j) = -INFINITY;
          else if (a.bias) score(j) += LOG2_E * bias[key * a.bias_strides[3]];
        }
      }
      float top = highest[s][half];
#pragma unroll
      for (int j = 0; j < KEYS / 4; j++) top = fmaxf(top, score(j));
      top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 1)), top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 2));
      const float fading = exp2_fast(highest[s][half] - top);
      highest[s][half] = top, totals[s][half] *= fading;
#pragma unroll
      for (int j = 0; j < KEYS / 4; j++) totals[s][half] += score(j) = exp2_fast(score(j) - top);
#pragma unroll
      for (int j = 0; j < SIZE / 4; j++) sums[s][j / 2][2 * half + j % 2] *= fading;
    }
#pragma unroll
    for (int step = 0; step < KEYS / 16; step++) {
      u32 p[STRIPS][4];
#pragma unroll
      for (int i = 0; i < 4 * STRIPS; i++) {
        const float* pair = scores[i / 4][2 * step + i % 4 / 2] + i % 2 * 2;
        p[i / 4][i % 4] = pack_pair<T>(pair[0], pair[1]);
      }
#pragma unroll
      for (int n = 0; n < SIZE / 8; n += 2) {
        u32 v[4];
        load_transposed_matrices(v, value_tile + (16 * step + lane % 16) * PITCH + 16 * n + lane / 16 * 16);
#pragma unroll
        for (int s = 0; s < STRIPS; s++) dense_mma<T>(sums[s][n], p[s], v), dense_mma<T>(sums[s][n + 1], p[s], v + 2);
      }
    }
  }

#pragma unroll
  for (int i = 0; i < 2 * STRIPS; i++) {
    const int s = i / 2, half = i % 2;
    const u32 row = own_row + 8 * i + lane / 4;
    const float total = warp_sum(totals[s][half], 4), scale = total == 0 ? 0 : 1 / total;
    if (row >= rows) continue;
    const size_t head = (size_t(a.starts ? first_query : text * queries) + row / group) * a.heads + key_head * group + row % group;
    float* part = a.parts + (head * a.splits + split) * (a.size + 2);
    if (a.splits > 1 && lane % 4 == 0) *reinterpret_cast<float2*>(part + a.size) = {highest[s][half], total};
#pragma unroll
    for (int n = 0; n < SIZE / 8; n++) {
      const u32 column = 8 * n + lane % 4 * 2;
      const float* pair = sums[s][n] + 2 * half;
      if (column >= a.size) break;
      if (a.splits > 1) *reinterpret_cast<float2*>(part + column) = {pair[0], pair[1]};
      else *reinterpret_cast<u32*>(static_cast<T*>(a.y) + head * a.size + column) = pack_pair<T>(pair[0] * scale, pair[1] * scale);
    }
  }
}

// One block for each head of each query. There are at most 64 splits.
template <class T> INLINE void join(const Attention& a) {
  __shared__ float shares[64];
  admit_next_kernel(), await_earlier_kernels();
  const u32 pitch = a.size + 2;
  const float* parts = a.parts + size_t(blockIdx.x) * a.splits * pitch;
  if (threadIdx.x < 32) {
    float2 own[2];
    for (u32 i = 0, split = lane_id(); i < 2; i++, split += 32)
      own[i] = split < a.splits ? *reinterpret_cast<const float2*>(parts + split * pitch + a.size) : float2{LOWEST, 0};
    float top = fmaxf(own[0].x, own[1].x);
    for (u32 distance = 16; distance > 0; distance /= 2) top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, distance));
    const float fading[2] = {exp2_fast(own[0].x - top), exp2_fast(own[1].x - top)};
    const float total = warp_sum(fading[0] * own[0].y + fading[1] * own[1].y);
    for (u32 i = 0; i < 2; i++) shares[lane_id() + 32 * i] = total == 0 ? 0 : fading[i] / total;
  }
  __syncthreads();
  if (threadIdx.x >= a.size) return;
  float sum = 0;
#pragma unroll 16
  for (u32 split = 0; split < a.splits; split++) sum += shares[split] * parts[split * pitch + threadIdx.x];
  static_cast<T*>(a.y)[size_t(blockIdx.x) * a.size + threadIdx.x] = T(sum);
}

#define DEFINE_ONE(T, SIZE, STRIPS) \
  KERNEL __launch_bounds__(128, 2) attend_##T##_##SIZE##_##STRIPS(const __grid_constant__ Attention a) { attend<T, SIZE, STRIPS>(a); }
#define DEFINE(T)                                                                          \
  DEFINE_ONE(T, 32, 1) DEFINE_ONE(T, 64, 1) DEFINE_ONE(T, 128, 1) DEFINE_ONE(T, 256, 1)    \
  DEFINE_ONE(T, 32, 2) DEFINE_ONE(T, 64, 2) DEFINE_ONE(T, 128, 2)                          \
  KERNEL join_##T(const __grid_constant__ Attention a) { join<T>(a); }
DEFINE(f16) DEFINE(bf16)
