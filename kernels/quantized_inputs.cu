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

// Dynamic shared memory holds each warp's sums, then for a top-k rule whether each input stays.
template <class T, int BITS> INLINE void gather(const ByInput& w, const T* all_x, const T* input_scales, Rule rule, const T* bias, T* y) {
  constexpr u32 OUTPUTS = 32 / BITS, BAND = 32 * OUTPUTS;
  extern __shared__ __align__(16) float partial[];
  __shared__ __align__(16) u32 offsets[32][32];
  __shared__ __align__(16) u8 rounded[32][32];
  const u32 lane = lane_id(), warp = threadIdx.x / 32, warps = blockDim.x / 32;
  const u32 split = gridDim.x / w.bands, band = blockIdx.x / split, rank = blockIdx.x % split;
  const u32 spans = div_ceil(w.inputs, 32), row_words = 32 * w.bands;
  const T* x = all_x + size_t(blockIdx.y) * w.inputs;
  u8* stays = reinterpret_cast<u8*>(partial + warps * BAND);
  admit_next_kernel(), await_earlier_kernels();
  auto input = [&](u32 span) { return 32 * span + lane < w.inputs ? x[32 * span + lane] : T(0.f); };
  auto scale_of = [&](u32 span) { return input_scales && 32 * span + lane < w.inputs ? input_scales[32 * span + lane] : T(1.f); };
  T next = input(rank * warps + warp), next_scale = scale_of(rank * warps + warp);
  if (rule.ranking != BY_THRESHOLD) {
    Token<T>{x, w.inputs, rule}.select([&](u32 index, T, bool is_kept, u32) { stays[index] = is_kept; });
    __syncthreads();
  } else {
    rule.threshold = Token<T>{x, w.inputs, rule}.threshold();
  }

  float totals[OUTPUTS] = {};
  for (u32 span = rank * warps + warp; span < spans; span += split * warps) {
    float value = next;
    const float input_scale = next_scale;
    next = input(span + split * warps), next_scale = scale_of(span + split * warps);
    const bool is_kept = rule.ranking == BY_THRESHOLD ? !(fabsf(value) <= rule.threshold) : value != 0 && stays[32 * span + lane];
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
  for (u32 i = threadIdx.x; i < BAND; i += blockDim.x) {
    float sum = 0;
#pragma unroll 8
    for (u32 other = 0; other < warps; other++) sum += partial[other * BAND + i];
    partial[i] = sum;
  }
#if __CUDA_ARCH__ >= 900
  sync_cluster();
#else
  __syncthreads();
#endif
  for (u32 i = 4 * (threadIdx.x * split + rank); i < BAND; i += 4 * blockDim.x * split) {
    float sums[4] = {};
#if __CUDA_ARCH__ >= 900
#pragma unroll 8
    for (u32 other = 0; other < split; other++) {
      const float4 more = load_floats_in(shared_address(partial + i), other);
      sums[0] += more.x, sums[1] += more.y, sums[2] += more.z, sums[3] += more.w;
    }
#else
    for (int j = 0; j < 4; j++) sums[j] = partial[i + j];
#endif
#pragma unroll
    for (u32 j = 0, output = band * BAND + i; j < 4; j++, output++) {
      if (output >= w.outputs) break;
      const float scale = BITS == 8 ? static_cast<const float*>(w.scales)[output] : 1;
      y[size_t(blockIdx.y) * w.outputs + output] = T(sums[j] * scale + (bias ? float(bias[output]) : 0));
    }
  }
#if __CUDA_ARCH__ >= 900
  // No block may leave while another can still reach into its shared memory.
  meet_cluster();
#endif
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
  KERNEL __launch_bounds__(1024) gather_##T##_##BITS(ByInput w, const T* x, const T* scales, Rule rule, const T* bias, T* y) { \
    gather<T, BITS>(w, x, scales, rule, bias, y);                                                                    \
  }                                                                                                          \
  KERNEL expand_##T##_##BITS(ByInput w, T* dense) { expand<T, BITS>(w, dense); }
DEFINE_INPUTS(f16, 8) DEFINE_INPUTS(f16, 4) DEFINE_INPUTS(bf16, 8) DEFINE_INPUTS(bf16, 4)
