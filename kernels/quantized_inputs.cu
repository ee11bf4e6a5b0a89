// A quantised layer that skips its small inputs, and so reads only the weights of the others.
//
//   levels  [input][band][32 lanes]   a word: 4 outputs of int8 plus 128, or 8 of int4 plus 8, lowest first
//   scales  int4: [group][outputs, padded to whole bands] in 16 bits;  int8: [outputs] in f32
//
// A block has one band of one token, and a cluster divides its inputs. A warp takes 32 inputs at a time,
// rounds those that stay to bytes, and multiplies four of them at once.
#include "bytes.cuh"
#include "hopper.cuh"
#include "select.cuh"

struct ByInput {
  const u32* levels;
  const void* scales;
  u32 inputs, outputs, bands;
  u32 group_spans;  // how many times 32 inputs share a scale
};
SHARED_LAYOUT(ByInput, 32, AT(levels, 0) && AT(scales, 8) && AT(inputs, 16) && AT(outputs, 20) && AT(bands, 24) && AT(group_spans, 28))

// The rule is a threshold. Dynamic shared memory holds each warp's sums, and then those of the cluster's blocks for this one's outputs.
template <class T, int BITS> INLINE void gather(const ByInput& w, const T* all_x, u32 stride, const T* input_scales, Rule rule, const T* bias, T* y) {
  constexpr u32 OUTPUTS = 32 / BITS, BAND = 32 * OUTPUTS;
  extern __shared__ __align__(16) float partial[];
  __shared__ __align__(16) u32 offsets[32][32];
  __shared__ __align__(16) u8 rounded[32][32];
  const u32 lane = lane_id(), warp = threadIdx.x / 32, warps = blockDim.x / 32;
  const u32 split = gridDim.x / w.bands, band = blockIdx.x / split, rank = blockIdx.x % split;
  const u32 spans = div_ceil(w.inputs, 32), row_words = 32 * w.bands;
  const T* x = all_x + size_t(blockIdx.y) * stride;
  float* of_ranks = partial + warps * BAND;
  admit_next_kernel();
  for (u32 output = band * BAND + 8 * threadIdx.x; output < min((band + 1) * BAND, w.outputs); output += 8 * blockDim.x) {
    if (BITS == 8) prefetch_line(static_cast<const float*>(w.scales) + output);
    if (bias) prefetch_line(bias + output);
  }
#if __CUDA_ARCH__ >= 900
  // A block's shared memory may be written only once it runs.
  if (split > 1) arrive_at_cluster();
#endif
  await_earlier_kernels();
  auto input = [&](u32 span) { return 32 * span + lane < w.inputs ? x[32 * span + lane] : T(0.f); };
  auto scale_of = [&](u32 span) { return input_scales && 32 * span + lane < w.inputs ? input_scales[32 * span + lane] : T(1.f); };
  T next = input(rank * warps + warp), next_scale = scale_of(rank * warps + warp);
  const float threshold = Token<T>{x, w.inputs, rule}.threshold();

  float totals[OUTPUTS] = {};
  for (u32 span = rank * warps + warp; span < spans; span += split * warps) {
    float value = next;
    const float input_scale = next_scale;
    next = input(span + split * warps), next_scale = scale_of(span + split * warps);
    const bool is_kept = !(fabsf(value) <= threshold);
    const u32 kept = __ballot_sync(ALL_LANES, is_kept), count = __popc(kept);
    if (count == 0) continue;
    value *= input_scale;
    // As whole numbers the magnitudes keep their order, with NaN last, which then spoils the scale.
    const float peak = __uint_as_float(__reduce_max_sync(ALL_LANES, is_kept ? __float_as_uint(fabsf(value)) : 0));
    const int level = is_kept ? __float2int_rn(value / peak * 127) : 0;
    // The inputs that go come last, where they fill the last four: with zero, and a row that is read anyway.
    const u32 slot = is_kept ? __popc(kept & bits_below(lane)) : count + __popc(~kept & bits_below(lane));
    __syncwarp();
    offsets[warp][slot] = (is_kept ? lane : 31 - __clz(kept)) * row_words, rounded[warp][slot] = level;
    __syncwarp();
    const u32* first = w.levels + size_t(32 * span) * row_words + 32 * band + lane;
    Pack<T, OUTPUTS> scales;
    if (BITS == 4) scales = static_cast<const Pack<T, OUTPUTS>*>(w.scales)[size_t(span / w.group_spans) * row_words + 32 * band + lane];
    u32 rows[32];
#pragma unroll
    for (int four = 0; four < 8; four++) {
      if (4 * four >= count) break;
      const Pack<u32, 4> at = reinterpret_cast<const Pack<u32, 4>*>(offsets[warp])[four];
#pragma unroll
      for (int i = 0; i < 4; i++) rows[4 * four + i] = __ldcs(first + at.at[i]);
    }
    ByteSums<BITS> sums;
#pragma unroll
    for (int four = 0; four < 8; four++) {
      if (4 * four >= count) break;
      sums.add(rows + 4 * four, reinterpret_cast<const u32*>(rounded[warp])[four]);
    }
    const int level_sum = __reduce_add_sync(ALL_LANES, level);
    const float step = peak * (1.f / 127);
#pragma unroll
    for (int i = 0; i < OUTPUTS; i++) totals[i] += sums.of_output(i, level_sum) * (BITS == 4 ? step * float(scales.at[i]) : step);
  }

#pragma unroll
  for (int i = 0; i < OUTPUTS; i += 4) store_shared_floats(shared_address(partial + warp * BAND + lane * OUTPUTS + i), totals + i);
  __syncthreads();
  auto store = [&](u32 at, float sum) {
    const u32 output = band * BAND + at;
    if (output >= w.outputs) return;
    const float scale = BITS == 8 ? static_cast<const float*>(w.scales)[output] : 1;
    y[size_t(blockIdx.y) * w.outputs + output] = T(sum * scale + (bias ? float(bias[output]) : 0));
  };
  // Another block's memory is slow to answer a load, so each is sent the sums of its outputs.
  const u32 each = BAND / split;
#if __CUDA_ARCH__ >= 900
  if (split > 1) await_cluster();
#endif
  for (u32 i = threadIdx.x; i < BAND; i += blockDim.x) {
    float sum = 0;
#pragma unroll 8
    for (u32 other = 0; other < warps; other++) sum += partial[other * BAND + i];
    if (split == 1) store(i, sum);
#if __CUDA_ARCH__ >= 900
    else store_float_in(shared_address(of_ranks + rank * each + i % each), i / each, sum);
#endif
  }
#if __CUDA_ARCH__ >= 900
  if (split == 1) return;
  sync_cluster();
  for (u32 i = threadIdx.x; i < each; i += blockDim.x) {
    float sum = 0;
    for (u32 other = 0; other < split; other++) sum += of_ranks[other * each + i];
    store(rank * each + i, sum);
  }
#endif
}

// A token's inputs that stay, times their scales, among zeros up to `stride`. One block ranks a token, and by a threshold
// the blocks of a row divide it.
template <class T> INLINE void keep(const T* x, u32 width, const uint4* scales, Rule rule, uint4* kept, u32 stride) {
  const Token<T, false> token{x + size_t(blockIdx.x) * width, width, rule};
  admit_next_kernel(), await_earlier_kernels();
  token.each_piece(token.find_cut(), blockIdx.y, gridDim.y, [&](u32 first, Pack<T, EACH> values, u32 stays) {
#pragma unroll
    for (u32 i = 0; i < EACH; i++) values.at[i] = stays >> i & 1 ? values.at[i] : T(0.f);
    const uint4 words = reinterpret_cast<uint4&>(values);
    kept[(size_t(blockIdx.x) * stride + first) / EACH] = scales ? scaled<T>(words, __ldg(scales + first / EACH)) : words;
  });
}

// To [inputs][outputs] for cuBLAS. One thread a word.
template <class T, int BITS> INLINE void expand(const ByInput& w, T* dense) {
  constexpr u32 OUTPUTS = 32 / BITS;
  const u32 row_words = 32 * w.bands, input = thread_index() / row_words, word = thread_index() % row_words;
  if (input >= w.inputs || word * OUTPUTS >= w.outputs) return;
  const u32 levels = w.levels[thread_index()];
  using Scales = Pack<std::conditional_t<BITS == 8, float, T>, OUTPUTS>;
  const Scales scales = static_cast<const Scales*>(w.scales)[size_t(input / 32 / w.group_spans) * row_words + word];
  Pack<T, OUTPUTS> weights;
#pragma unroll
  for (int i = 0; i < OUTPUTS; i++) weights.at[i] = T((int(levels >> i * BITS & bits_below(BITS)) - (1 << (BITS - 1))) * float(scales.at[i]));
  T* to = dense + size_t(input) * w.outputs + word * OUTPUTS;
  if (w.outputs % OUTPUTS == 0) {
    *reinterpret_cast<Pack<T, OUTPUTS>*>(to) = weights;
    return;
  }
#pragma unroll
  for (int i = 0; i < OUTPUTS; i++)
    if (word * OUTPUTS + i < w.outputs) to[i] = weights.at[i];
}

#define DEFINE_INPUTS(T, BITS)                                                                                      \
  KERNEL __launch_bounds__(1024) gather_##T##_##BITS(ByInput w, const T* x, u32 stride, const T* scales, Rule rule, const T* bias, T* y) { \
    gather<T, BITS>(w, x, stride, scales, rule, bias, y);                                                            \
  }                                                                                                          \
  KERNEL expand_##T##_##BITS(ByInput w, T* dense) { expand<T, BITS>(w, dense); }
#define DEFINE_KEEP(T)                                                                                                 \
  KERNEL __launch_bounds__(1024) keep_##T(const T* x, u32 width, const uint4* scales, Rule rule, uint4* kept, u32 stride) { \
    keep(x, width, scales, rule, kept, stride);                                                                        \
  }
DEFINE_KEEP(f16) DEFINE_KEEP(bf16)
DEFINE_INPUTS(f16, 8) DEFINE_INPUTS(f16, 4) DEFINE_INPUTS(bf16, 8) DEFINE_INPUTS(bf16, 4)
