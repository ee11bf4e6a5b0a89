// Builds, expands and multiplies the row bitmap that row_bitmap.cuh pictures.
//
//   dense [rows][cols]  --mark-->  masks, counts  --(host: running sum)-->  ranks  --gather-->  values
#include "row_bitmap.cuh"

// One warp a span. `keep` may be null.
template <class T> INLINE void mark(RowBitmap m, const T* dense, const u8* keep, u32* masks, u32* counts) {
  const size_t span = thread_index() / 32;
  if (span >= size_t(m.rows) * m.spans) return;
  u32 count = 0;
  for (u32 word = 0; word < 4; word++) {
    const u32 column = span % m.spans * SPAN + word * 32 + lane_id();
    const size_t at = span / m.spans * m.cols + column;
    const u32 bits = __ballot_sync(ALL_LANES, column < m.cols && float(dense[at]) != 0 && (!keep || keep[at]));
    if (lane_id() == 0) masks[span * 4 + word] = bits;
    count += __popc(bits);
  }
  if (lane_id() == 0) counts[span] = count;
}

template <class T> INLINE void gather(RowBitmap m, const T* dense, T* values) {
  const size_t at = thread_index();
  const u32 column = at % m.cols;
  const Span span = m.span(at / m.cols, column / SPAN);
  if (span.bits_from(column % SPAN) & 1) values[span.rank_of(column % SPAN)] = dense[at];
}

#define DEFINE(T)                                                                        \
  KERNEL mark_##T(RowBitmap m, const T* dense, const u8* keep, u32* masks, u32* counts) { \
    mark(m, dense, keep, masks, counts);                                                 \
  }                                                                                      \
  KERNEL gather_##T(RowBitmap m, const T* dense, T* values) { gather(m, dense, values); }
EACH_FLOAT(DEFINE)

// A warp reads a span as four columns a lane.
INLINE Pack<float, 4> lane_weights(const RowBitmap& m, const Span& span) {
  const u32 bits = span.bits_from(4 * lane_id());
  const float* next = static_cast<const float*>(m.values) + span.rank_of(4 * lane_id());
  Pack<float, 4> w;
#pragma unroll
  for (int i = 0; i < 4; i++) w.at[i] = bits >> i & 1 ? __ldg(next++) : 0;
  return w;
}

// One warp a span. `stride` is a multiple of 4.
KERNEL expand_f32(RowBitmap m, float* dense, u32 stride) {
  const size_t span = thread_index() / 32;
  const u32 row = span / m.spans, index = span % m.spans, column = index * SPAN + 4 * lane_id();
  if (row < m.rows && column < stride)
    *reinterpret_cast<Pack<float, 4>*>(dense + size_t(row) * stride + column) = lane_weights(m, m.span(row, index));
}

// One warp a row, and one block row for every TOKENS tokens. Rows of x are padded with zeros to `stride`.
template <int TOKENS>
INLINE void product(RowBitmap m, const float* x, u32 stride, u32 tokens, const float* bias, float* y) {
  constexpr int IN_FLIGHT = 4;
  const u32 row = thread_index() / 32, first_token = blockIdx.y * TOKENS;
  if (row >= m.rows) return;
  float sums[TOKENS] = {};
  for (u32 first = 0; first < m.spans; first += IN_FLIGHT) {
    Pack<float, 4> w[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++) w[i] = lane_weights(m, m.span(row, first + i));
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++) {
      const u32 column = (first + i) * SPAN + 4 * lane_id();
      if (column >= stride) continue;
#pragma unroll
      for (int t = 0; t < TOKENS; t++) {
        const size_t token = min(first_token + t, tokens - 1);
        const float4 v = __ldg(reinterpret_cast<const float4*>(x + token * stride + column));
        sums[t] += w[i].at[0] * v.x + w[i].at[1] * v.y + w[i].at[2] * v.z + w[i].at[3] * v.w;
      }
    }
  }
#pragma unroll
  for (int t = 0; t < TOKENS; t++) {
    const float sum = warp_sum(sums[t]) + (bias ? bias[row] : 0);
    if (lane_id() == 0 && first_token + t < tokens) y[size_t(first_token + t) * m.rows + row] = sum;
  }
}

#define DEFINE_PRODUCT(TOKENS)                                                                               \
  KERNEL product_##TOKENS(RowBitmap m, const float* x, u32 stride, u32 tokens, const float* bias, float* y) { \
    product<TOKENS>(m, x, stride, tokens, bias, y);                                                          \
  }
DEFINE_PRODUCT(1)
DEFINE_PRODUCT(4)
