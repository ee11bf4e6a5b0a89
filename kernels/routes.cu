// Chooses each token's experts, sorts the pairs by expert, and adds their results up again.
//
//   x [tokens][hidden] -> sorted [pairs][hidden] -> the products -> parts [split][pairs][hidden] -> y [tokens][hidden]
//
// The order of one expert's pairs changes from run to run. No result does, since a product treats its tokens alike.
#include "experts.cuh"

// In the order of the values, with NaN at either end.
INLINE u32 key_of(float value) { return __float_as_uint(value) ^ (__float_as_int(value) < 0 ? ~0u : 1u << 31); }

// One warp a token. Of equal logits the lower expert wins.
template <class T> INLINE void choose(const T* all, u32 tokens, u32 count, u32 each, u32 renormalizes, u32* experts, float* weights) {
  const size_t token = thread_index() / 32;
  admit_next_kernel(), await_earlier_kernels();
  if (token >= tokens) return;
  const T* logits = all + token * count;
  experts += token * each, weights += token * each;
  u64 last = ~0ull;
  float highest = 0, total = 0;
  for (u32 slot = 0; slot < each; slot++) {
    u64 best = 0;
    for (u32 expert = lane_id(); expert < count; expert += 32) {
      const u64 rank = u64(key_of(logits[expert])) << 32 | (count - 1 - expert);
      if (rank < last) best = max(best, rank);
    }
    const u32 key = __reduce_max_sync(ALL_LANES, u32(best >> 32)), index = __reduce_max_sync(ALL_LANES, best >> 32 == key ? u32(best) : 0);
    last = u64(key) << 32 | index;
    const float logit = logits[count - 1 - index];
    if (slot == 0) highest = logit;
    total += expf(logit - highest);
    if (lane_id() == slot % 32) experts[slot] = count - 1 - index;
  }
  if (!renormalizes) {
    total = 0;
    for (u32 expert = lane_id(); expert < count; expert += 32) total += expf(float(logits[expert]) - highest);
    total = warp_sum(total);
  }
  for (u32 slot = lane_id(); slot < each; slot += 32) weights[slot] = expf(float(logits[experts[slot]]) - highest) / total;
}

#define DEFINE_CHOOSE(T)                                                                                                 \
  KERNEL choose_##T(const T* logits, u32 tokens, u32 count, u32 each, u32 renormalizes, u32* experts, float* weights) { \
    choose(logits, tokens, count, each, renormalizes, experts, weights);                                                 \
  }
EACH_FLOAT(DEFINE_CHOOSE)

// One block, with three words of shared memory for each expert. Jobs have at most `height` pairs, and those that are
// left over have none.
KERNEL __launch_bounds__(1024) sort_pairs(Choices choices, u32 count, u32 height, u32* places, Job* jobs, u32 most_jobs) {
  extern __shared__ u32 sizes[];
  __shared__ u32 used_jobs;
  u32 *starts = sizes + count, *first_jobs = starts + count;
  for (u32 expert = threadIdx.x; expert < count; expert += blockDim.x) sizes[expert] = 0;
  admit_next_kernel(), await_earlier_kernels();
  __syncthreads();
#pragma unroll 4
  for (u32 pair = threadIdx.x; pair < choices.pairs; pair += blockDim.x)
    if (const u32 expert = __ldg(choices.experts + pair); expert < count) atomicAdd(sizes + expert, 1);
  __syncthreads();
  if (threadIdx.x < 32) {
    u32 rows = 0, earlier = 0;
    for (u32 expert = lane_id(); expert < div_ceil(count, 32) * 32; expert += 32) {
      const u32 size = expert < count ? sizes[expert] : 0, own = div_ceil(size, height);
      rows += warp_prefix_sum(size), earlier += warp_prefix_sum(own);
      if (expert < count) starts[expert] = rows - size, first_jobs[expert] = earlier - own;
      rows = __shfl_sync(ALL_LANES, rows, 31), earlier = __shfl_sync(ALL_LANES, earlier, 31);
    }
    if (threadIdx.x == 0) used_jobs = earlier;
  }
  __syncthreads();
  for (u32 expert = threadIdx.x; expert < count; expert += blockDim.x)
    for (u32 done = 0, job = first_jobs[expert]; done < sizes[expert]; done += height)
      jobs[job++] = {expert, starts[expert] + done, min(height, sizes[expert] - done)};
  for (u32 job = used_jobs + threadIdx.x; job < most_jobs; job += blockDim.x) jobs[job] = {};
  __syncthreads();
#pragma unroll 4
  for (u32 pair = threadIdx.x; pair < choices.pairs; pair += blockDim.x)
    if (const u32 expert = __ldg(choices.experts + pair); expert < count) places[pair] = atomicAdd(starts + expert, 1);
}

// Each pair's token, times its expert's input scales, and its weight. Pairs that stay in order become a job each.
template <class T> INLINE void gather(const Layer& layer, const Choices& choices, const uint4* x, uint4* sorted, float* weights, Job* jobs) {
  const u32 pieces = layer.hidden / 8, pair = blockIdx.x;
  admit_next_kernel(), await_earlier_kernels();
  const u32 expert = choices.experts[pair], exists = expert < layer.count;
  if (!choices.places && threadIdx.x == 0) jobs[pair] = {expert, pair, exists};
  if (!exists) return;
  const u32 place = choices.place(pair);
  if (threadIdx.x == 0) weights[place] = choices.weights[pair];
  const uint4* scales = static_cast<const uint4*>(layer.matrices[3 * expert].input_scales);
#pragma unroll 4
  for (u32 piece = threadIdx.x; piece < pieces; piece += blockDim.x) {
    const uint4 values = __ldg(x + size_t(pair / choices.each) * pieces + piece);
    sorted[size_t(place) * pieces + piece] = scales ? scaled<T>(values, __ldg(scales + piece)) : values;
  }
}

// A block has 256 outputs of one token, and its warps divide the terms. An expert that does not exist gives NaN.
template <class T> INLINE void add_up(const Layer& layer, const Choices& choices, const Pack<T, 8>* parts, u32 split, Pack<T, 8>* y) {
  extern __shared__ float partial[];
  const u32 pieces = layer.hidden / 8, piece = min(32 * blockIdx.y + threadIdx.x, pieces - 1), token = blockIdx.x;
  admit_next_kernel(), await_earlier_kernels();
  float sums[8] = {};
#pragma unroll 4
  for (u32 term = threadIdx.y; term < choices.each * split; term += blockDim.y) {
    const u32 pair = token * choices.each + term % choices.each;
    const bool exists = choices.experts[pair] < layer.count;
    // The place of a pair whose expert does not exist is stale.
    const u32 place = min(choices.place(pair), choices.pairs - 1);
    const Pack<T, 8> values = parts[(size_t(term / choices.each) * choices.pairs + place) * pieces + piece];
    const float weight = choices.weights[pair] * (exists ? 1 : NAN);
#pragma unroll
    for (int i = 0; i < 8; i++) sums[i] += weight * float(values.at[i]);
  }
  Pack<T, 8> result;
  for (int i = 0; i < 8; i++) result.at[i] = T(sums[i]);
  if (blockDim.y == 1) {
    if (32 * blockIdx.y + threadIdx.x < pieces) y[size_t(token) * pieces + piece] = result;
    return;
  }
  for (int i = 0; i < 8; i++) partial[(threadIdx.y * 8 + i) * 32 + threadIdx.x] = sums[i];
  __syncthreads();
  for (u32 i = threadIdx.y; i < 8; i += blockDim.y) {
    float total = 0;
#pragma unroll 8
    for (u32 warp = 0; warp < blockDim.y; warp++) total += partial[(warp * 8 + i) * 32 + threadIdx.x];
    if (32 * blockIdx.y + threadIdx.x < pieces) y[size_t(token) * pieces + piece].at[i] = T(total);
  }
}

#define DEFINE(T)                                                                                                  \
  KERNEL gather_##T(Layer layer, Choices choices, const uint4* x, uint4* sorted, float* weights, Job* jobs) {      \
    gather<T>(layer, choices, x, sorted, weights, jobs);                                                           \
  }                                                                                                                \
  KERNEL __launch_bounds__(1024) add_up_##T(Layer layer, Choices choices, const Pack<T, 8>* parts, u32 split, Pack<T, 8>* y) { \
    add_up<T>(layer, choices, parts, split, y);                                                                    \
  }
DEFINE(f16) DEFINE(bf16)
