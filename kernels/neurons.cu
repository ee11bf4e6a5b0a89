// Experts that skip neurons, for few pairs. Gate and up lie as by_output.cuh has them, and down as quantized_inputs.cu does.
//
//   a block   64 neurons of one pair:   gate, all 64 rows -> up, the rows that stay -> down, the inputs that stay
//   parts     [block of neurons][pairs][hidden], which routes.cu adds up
//
// The token and the neurons are rounded to bytes, with a scale for each 64.
#include "by_output.cuh"
#include "bytes.cuh"
#include "experts.cuh"

constexpr u32 NEURONS = 64, ROW_LANES = 8;

// The token in shared memory. For int4, the inputs of the low halves of the bytes come first, and then the others.
template <class T, int BITS> struct Token {
  u8* levels;
  float* scales;
  u32 tiles;

  INLINE void fill(const T* x, const T* input_scales, u32 hidden) const {
    for (u32 piece = threadIdx.x; piece < div_ceil(tiles, 4) * 32; piece += blockDim.x) {
      float values[8] = {};
      u32 peak = 0;
      if (8 * piece < hidden) {
        const Pack<T, 8> own = reinterpret_cast<const Pack<T, 8>*>(x)[piece];
        Pack<T, 8> factors;
        if (input_scales) factors = reinterpret_cast<const Pack<T, 8>*>(input_scales)[piece];
        for (int i = 0; i < 8; i++) values[i] = float(own.at[i]) * (input_scales ? float(factors.at[i]) : 1);
      }
      // As whole numbers the magnitudes keep their order, with NaN last, which then spoils the scale.
      for (float value : values) peak = max(peak, __float_as_uint(fabsf(value)));
      for (int distance = 4; distance > 0; distance /= 2) peak = max(peak, __shfl_xor_sync(ALL_LANES, peak, distance));
      if (piece >= 8 * tiles) continue;
      if (piece % 8 == 0) scales[piece / 8] = __uint_as_float(peak) * (BITS == 4 ? 1.f / (127 * 16) : 1.f / 127);
      const float factor = peak ? 127 / __uint_as_float(peak) : 0;
#pragma unroll
      for (int i = 0; i < 8; i++) {
        const u32 place = piece / 8 * 64 + place_by_output<BITS>(piece % 8 * 8 + i);
        levels[BITS == 4 ? place % 2 * 32 * tiles + place / 2 : place] = __float2int_rn(values[i] * factor);
      }
    }
  }

  // Its product with a row, in each of the eight lanes that share that.
  INLINE float times(const Matrix& w, u32 rows, u32 row, bool is_wanted) const {
    constexpr u32 TOGETHER = 4, PIECES = BITS / 2;
    const u32 pieces = is_wanted ? tiles * PIECES : 0;
    const uint4* own = reinterpret_cast<const uint4*>(w.levels) + size_t(row) * pieces;
    const int4* inputs = reinterpret_cast<const int4*>(levels);
    float total = 0;
    for (u32 first = threadIdx.x % ROW_LANES; first < pieces; first += TOGETHER * ROW_LANES) {
      uint4 words[TOGETHER];
      T of_weights[TOGETHER];
#pragma unroll
      for (u32 i = 0; i < TOGETHER; i++) {
        const u32 piece = min(first + i * ROW_LANES, pieces - 1);
        words[i] = __ldcs(own + piece);
        if (BITS == 4) of_weights[i] = __ldg(static_cast<const T*>(w.scales) + size_t(piece / PIECES) * rows + row);
      }
#pragma unroll
      for (u32 i = 0; i < TOGETHER; i++) {
        // Behind a branch, each load would wait for the sum before it.
        const u32 piece = min(first + i * ROW_LANES, pieces - 1);
        // A level of four bits counts sixteen times, in the high half of a signed byte.
        auto dot = [&](int4 x, u32 shift, int sum) {
          auto part = [&](u32 word) { return int(BITS == 4 ? word << shift & 0xf0f0f0f0 : word); };
          return __dp4a(part(words[i].x), x.x, __dp4a(part(words[i].y), x.y, __dp4a(part(words[i].z), x.z, __dp4a(part(words[i].w), x.w, sum))));
        };
        const int sum = dot(inputs[piece], 4, BITS == 4 ? dot(inputs[pieces + piece], 0, 0) : 0);
        total += float(first + i * ROW_LANES < pieces ? sum : 0) * scales[piece / PIECES] * (BITS == 4 ? float(of_weights[i]) : 1);
      }
    }
    return warp_sum(total, ROW_LANES) * (BITS == 8 && is_wanted ? __ldg(static_cast<const float*>(w.scales) + row) : 1);
  }
};

// Dynamic shared memory has 68 bytes for each tile of the token.
template <class T, int BITS> INLINE void skipping(const Layer& layer, const Choices& choices, const T* x, T* parts) {
  constexpr u32 OUTPUTS = 32 / BITS, TOGETHER = 16;
  extern __shared__ __align__(16) u8 memory[];
  __shared__ float values[NEURONS], step;
  __shared__ __align__(16) u32 kept[NEURONS];
  __shared__ __align__(4) u8 rounded[NEURONS];
  __shared__ int level_sum;
  __shared__ u32 kept_count;
  const u32 pair = blockIdx.y, first = blockIdx.x * NEURONS, tiles = div_ceil(layer.hidden, 64), lane = lane_id();
  const u32 own_row = threadIdx.x / ROW_LANES, rows_together = blockDim.x / ROW_LANES, row_words = div_ceil(layer.hidden / OUTPUTS, 32) * 32;
  admit_next_kernel(), await_earlier_kernels();
  const u32 expert = choices.experts[pair];
  if (expert >= layer.count) return;
  const Matrix gate = layer.matrices[3 * expert], up = layer.matrices[3 * expert + 1], down = layer.matrices[3 * expert + 2];
  const u32 neurons = min(NEURONS, layer.width - first), row_bytes = 8 * BITS * tiles;
  // Each step waits for the one before, so whatever is sure to be read is asked for now.
  auto request = [](const void* start, size_t offset, u32 bytes) {
    for (u32 at = 128 * threadIdx.x; at < bytes; at += 128 * blockDim.x) prefetch_line(static_cast<const u8*>(start) + offset + at);
  };
  request(gate.levels, size_t(first) * row_bytes, min(neurons * row_bytes, 64 << 10));
  if (layer.cutoffs) request(layer.cutoffs, 4 * (size_t(expert) * layer.width + first), 4 * neurons);
  if (down.input_scales) request(down.input_scales, 2 * first, 1);
  request(down.scales, size_t(blockIdx.x / layer.group_tiles) * row_words * 16, 16 * row_words);
  for (u32 at = threadIdx.x; at < 2 * (BITS == 4 ? tiles : 1); at += blockDim.x)
    prefetch_line(static_cast<const u8*>(at % 2 ? up.scales : gate.scales) + (size_t(at / 2) * layer.width + first) * (BITS / 2));
  // The first touch of a page is slow.
  request(up.levels, size_t(first) * row_bytes, 1), request(down.levels, 4 * size_t(first) * row_words, 1);
  const Token<T, BITS> token{memory, reinterpret_cast<float*>(memory + 64 * tiles), tiles};
  token.fill(x + size_t(pair / choices.each) * layer.hidden, static_cast<const T*>(gate.input_scales), layer.hidden);
  const float weight = choices.weights[pair];
  __syncthreads();

  for (u32 row = own_row; row < NEURONS; row += rows_together) {
    const float value = curve_at(layer.curve, token.times(gate, layer.width, first + row, row < neurons));
    if (threadIdx.x % ROW_LANES == 0) values[row] = row >= neurons || layer.skips(expert, first + row, value * weight) ? 0 : value;
  }
  __syncthreads();
  if (threadIdx.x < 32) {
    const u32 low = __ballot_sync(ALL_LANES, values[lane] != 0), high = __ballot_sync(ALL_LANES, values[32 + lane] != 0);
    if (low >> lane & 1) kept[__popc(low & bits_below(lane))] = lane;
    if (high >> lane & 1) kept[__popc(low) + __popc(high & bits_below(lane))] = 32 + lane;
    const u32 count = __popc(low) + __popc(high);
    // The last loads of down are filled up with a neuron that is read anyway, and a level of zero.
    if (count + lane < NEURONS) kept[count + lane] = low ? __ffs(low) - 1 : 31 + __ffs(high);
    if (lane == 0) kept_count = count;
  }
  __syncthreads();

  const u32 count = kept_count;
  const u32* runs = reinterpret_cast<const u32*>(down.levels) + size_t(first) * row_words;
  for (u32 slot = own_row; slot < NEURONS; slot += rows_together) {
    const u32 neuron = slot < count ? kept[slot] : 0;
    if (slot < count)
      for (u32 at = threadIdx.x % ROW_LANES * 32; at < min(row_words, 256); at += ROW_LANES * 32) prefetch_line(runs + neuron * row_words + at);
    const float scale = down.input_scales ? float(static_cast<const T*>(down.input_scales)[first + neuron]) : 1;
    const float product = token.times(up, layer.width, first + neuron, slot < count);
    if (threadIdx.x % ROW_LANES == 0 && slot < count) values[neuron] *= product * scale;
  }
  __syncthreads();
  if (threadIdx.x < 32) {
    float own[2];
    for (int i = 0; i < 2; i++) own[i] = 32 * i + lane < count ? values[kept[32 * i + lane]] : 0;
    const float peak = __uint_as_float(__reduce_max_sync(ALL_LANES, max(__float_as_uint(fabsf(own[0])), __float_as_uint(fabsf(own[1])))));
    int sum = 0;
    for (int i = 0; i < 2; i++) {
      const int level = __float2int_rn(own[i] / peak * 127);
      rounded[32 * i + lane] = level, sum += level;
    }
    sum = __reduce_add_sync(ALL_LANES, sum);
    if (lane == 0) level_sum = sum, step = peak * (1.f / 127);
  }
  __syncthreads();

  for (u32 word = threadIdx.x; word < layer.hidden / OUTPUTS; word += blockDim.x) {
    using Scales = Pack<std::conditional_t<BITS == 8, float, T>, OUTPUTS>;
    const Scales scales = static_cast<const Scales*>(down.scales)[size_t(blockIdx.x / layer.group_tiles) * row_words + word];
    ByteSums<BITS> sums;
    for (u32 slot = 0; slot < count; slot += TOGETHER) {
      u32 rows[TOGETHER];
#pragma unroll
      for (u32 four = 0; four < TOGETHER; four += 4) {
        const Pack<u32, 4> at = *reinterpret_cast<const Pack<u32, 4>*>(kept + slot + four);
#pragma unroll
        for (int i = 0; i < 4; i++) rows[four + i] = __ldcs(runs + at.at[i] * row_words + word);
      }
#pragma unroll
      for (u32 four = 0; four < TOGETHER; four += 4) sums.add(rows + four, *reinterpret_cast<const u32*>(rounded + slot + four));
    }
    Pack<T, OUTPUTS> outputs;
#pragma unroll
    for (int i = 0; i < OUTPUTS; i++) outputs.at[i] = T(sums.of_output(i, level_sum) * step * float(scales.at[i]));
    reinterpret_cast<Pack<T, OUTPUTS>*>(parts + (size_t(blockIdx.x) * choices.pairs + pair) * layer.hidden)[word] = outputs;
  }
}

// To [rows][stride] for cuBLAS. One thread a weight.
template <class T, int BITS> INLINE void expand(const Matrix& w, u32 rows, u32 cols, u32 stride, T* dense) {
  const u32 row = thread_index() / stride, column = thread_index() % stride;
  if (row >= rows) return;
  const size_t bit = ((size_t(row) * div_ceil(cols, 64) + column / 64) * 64 + place_by_output<BITS>(column % 64)) * BITS;
  const int level = int(u32(w.levels[bit / 8]) << (32 - BITS - bit % 8)) >> (32 - BITS);
  const float scale = BITS == 4 ? float(static_cast<const T*>(w.scales)[size_t(column / 64) * rows + row]) : static_cast<const float*>(w.scales)[row];
  dense[thread_index()] = T(level * scale);
}

#define DEFINE(T, BITS)                                                                                         \
  KERNEL __launch_bounds__(256, 4) skipping_##T##_##BITS(Layer layer, Choices choices, const T* x, T* parts) { \
    skipping<T, BITS>(layer, choices, x, parts);                                                                \
  }                                                                                                             \
  KERNEL expand_##T##_##BITS(Matrix w, u32 rows, u32 cols, u32 stride, T* dense) { expand<T, BITS>(w, rows, cols, stride, dense); }
DEFINE(f16, 8) DEFINE(f16, 4) DEFINE(bf16, 8) DEFINE(bf16, 4)
