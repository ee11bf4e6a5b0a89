// The products of all a layer's experts in one launch, over pairs that routes.cu has sorted.
//
//   a block   one job's pairs x STRIPS strips, a warp each     shared memory   x        [slots][TOKENS][128 bytes], swizzled
//             first product: half of gate, half of up                          weights  [slots][the operand's bytes]
//             second product: all of down                      and at the end  results  [TOKENS][16 x STRIPS rows, padded]
//
// The first product ends in the activation, and writes what down takes. The second may split its inputs among blocks.
#include "expert_operands.cuh"
#include "mma.cuh"
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "hopper.cuh"
#include "wgmma.cuh"
constexpr bool HAS_WARPGROUPS = true;
#else
constexpr bool HAS_WARPGROUPS = false;
#endif

struct Product {
  const Job* jobs;
  const void* x;         // [pairs][cols]
  const float* weights;  // [pairs] for the first product, and null for the second
  void* y;               // [split][pairs][rows]
  u32 pairs, most_jobs;
};
SHARED_LAYOUT(Product, 40, AT(jobs, 0) && AT(x, 8) && AT(weights, 16) && AT(y, 24) && AT(pairs, 32) && AT(most_jobs, 36))

// src/cuda/experts.rs has the same strips and bytes.
template <int TOKENS_> struct Shape {
  static constexpr int TOKENS = TOKENS_;
  static constexpr bool IN_WARPGROUPS = HAS_WARPGROUPS && TOKENS == 128;
  static constexpr int STRIPS = TOKENS == 8 ? 4 : IN_WARPGROUPS ? 16 : 8;
  static constexpr u32 SHARED_BYTES = (TOKENS == 8 ? 36 : TOKENS == 32 ? 72 : IN_WARPGROUPS ? 208 : 96) << 10;
};

// Blocks go through so many jobs for all rows, which keeps those jobs' inputs and weights in L2.
constexpr u32 SWEEP = 8;

template <class Operand, class T, class S> struct Block {
  static constexpr u32 X_BYTES = S::TOKENS * 128, ROOM = S::SHARED_BYTES / (X_BYTES + Operand::BYTES);
  // A stage has DEPTH tiles. Warpgroups still read the stage before the present one.
  static constexpr u32 DEPTH = !S::IN_WARPGROUPS && ROOM >= 6 ? 2 : 1, STAGES = ROOM / DEPTH < 8 ? ROOM / DEPTH : 8;
  static constexpr u32 AHEAD = STAGES - 1 - S::IN_WARPGROUPS, PITCH = 32 * S::STRIPS + 16;
  static_assert(AHEAD >= 2 && S::TOKENS * PITCH <= S::SHARED_BYTES);
  using Fragment = typename Operand::Format::Fragment;

  Operand operand;
  const T* x;
  u32 base, tokens, fetched, end, free = 0;

  INLINE u32 inputs(u32 slot) const { return base + slot * X_BYTES; }
  INLINE u32 weights(u32 slot) const { return inputs(STAGES * DEPTH) + slot * Operand::BYTES; }
  static INLINE u32 after(u32 slot) { return slot + DEPTH == STAGES * DEPTH ? 0 : slot + DEPTH; }

  // Rows past the last token are never written: what they hold reaches only sums that are not stored.
  INLINE void fetch_stage() {
#pragma unroll
    for (u32 level = 0; level < DEPTH; level++) {
      if (fetched + level >= end) break;
      operand.fetch(weights(free + level), fetched + level);
      const u32 piece = threadIdx.x % 8, column = (fetched + level) * TILE_COLS + 8 * piece, cols = operand.cols;
#pragma unroll
      for (u32 first = 0; first < S::TOKENS; first += 4 * S::STRIPS)
        if (const u32 token = first + threadIdx.x / 8; token < tokens)
          copy_async_or_zero(inputs(free + level) + token * 128 + (piece ^ token % 8) * 16, x + token * cols + min(column, cols - 8), column < cols);
    }
    commit_copies();
    fetched += DEPTH, free = after(free);
  }

  template <int GROUPS> INLINE void multiply(float (&sums)[GROUPS][4]) {
    int left = end - fetched;
#pragma unroll 1
    for (u32 stage = 0; stage < AHEAD; stage++) fetch_stage();
    u32 slot = 0;
    if constexpr (S::IN_WARPGROUPS) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
      // One fragment is decoded while the tensor cores work on the other.
      auto take = [&](Fragment& f) {
        await_copies<AHEAD - 1>(), publish_shared();
        __syncthreads();
        operand.template decode<T>(f, weights(slot));
        const u64 described = describe_x(inputs(slot));
        wgmma_begin();
        if constexpr (Operand::Format::HALF_EMPTY) {
          sparse_wgmma<T, 8 * GROUPS>(sums[0], f.a, f.places, described);
        } else {
#pragma unroll
          for (int step = 0; step < 4; step++) dense_wgmma<T, 8 * GROUPS>(sums[0], f.a + 4 * step, described + 2 * step);
        }
        wgmma_commit();
        fetch_stage();
        wgmma_await<1>();
        slot = after(slot);
      };
      auto& flat = reinterpret_cast<float (&)[4 * GROUPS]>(sums);
      Fragment even, odd;
      pin(flat);
      for (; left > 1; left -= 2) take(even), take(odd);
      if (left == 1) take(even);
      wgmma_await(), pin(flat);
#endif
    } else {
      for (; left > 0; left -= DEPTH, slot = after(slot)) {
        await_copies<AHEAD - 1>();
        __syncthreads();
        fetch_stage();
#pragma unroll
        for (int level = 0; level < DEPTH; level++) {
          if (level >= left) break;
          Fragment f;
          operand.template decode<T>(f, weights(slot + level));
          multiply_half<typename Operand::Format, T, GROUPS, 0>(sums, f, 0, inputs(slot + level));
          multiply_half<typename Operand::Format, T, GROUPS, 1>(sums, f, 0, inputs(slot + level));
        }
      }
    }
  }

  // Leaves the results of so many groups of eight tokens in shared memory.
  template <int GROUPS> INLINE void run() {
    const float2 scales = operand.row_scales();
    float sums[GROUPS][4] = {};
    multiply(sums);
    __syncthreads();
    const u32 own = base + lane_id() % 4 * 2 * PITCH + 2 * operand.row_in_block();
#pragma unroll
    for (int at = 0; at < 2 * GROUPS; at++) {
      const Pair<T> pair{T(sums[at / 2][at % 2] * scales.x), T(sums[at / 2][2 + at % 2] * scales.y)};
      store_shared_u32(own + (at / 2 * 8 + at % 2) * PITCH, as_word(pair));
    }
    __syncthreads();
  }

  INLINE Pack<T, 8> results(u32 token, u32 piece) const {
    u32 w[4];
    load_shared_quad(w, base + token * PITCH + 16 * piece);
    uint4 words{w[0], w[1], w[2], w[3]};
    if (Operand::SHUFFLED) words = {__byte_perm(w[0], w[1], 0x5410), __byte_perm(w[0], w[1], 0x7632), __byte_perm(w[2], w[3], 0x5410), __byte_perm(w[2], w[3], 0x7632)};
    return reinterpret_cast<Pack<T, 8>&>(words);
  }
};

template <class Operand, class T, class S> INLINE void product(const Layer& layer, const Product& p) {
  extern __shared__ __align__(1024) u8 memory[];
  const bool is_first = p.weights;
  const u32 rows = is_first ? layer.width : layer.hidden, cols = is_first ? layer.hidden : layer.width;
  const u32 strips = is_first ? S::STRIPS / 2 : S::STRIPS, row_blocks = div_ceil(rows, 16 * strips);
  const u32 first_job = blockIdx.x / (SWEEP * row_blocks) * SWEEP, within = blockIdx.x - first_job * row_blocks, across = min(SWEEP, p.most_jobs - first_job);
  const u32 warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), block_row = within / across * 16 * strips, tiles = div_ceil(cols, TILE_COLS);
  admit_next_kernel(), await_earlier_kernels();
  const Job job = p.jobs[first_job + within % across];
  if (job.count == 0) return;

  const Matrix* matrices = layer.matrices + 3 * job.expert;
  const Strip strip{matrices[is_first ? warp / strips : 2], rows, cols, layer.group_tiles, block_row, min(block_row + warp % strips * 16, rows - 16), warp};
  const T* x = static_cast<const T*>(p.x) + size_t(job.first) * cols;
  Block<Operand, T, S> block{{{strip}}, x, shared_address(memory), job.count, tiles * blockIdx.y / gridDim.y, tiles * (blockIdx.y + 1) / gridDim.y};
  // An expert's last job is often short.
  if (S::IN_WARPGROUPS && job.count <= 32) block.template run<S::IN_WARPGROUPS ? 4 : S::TOKENS / 8>();
  else block.template run<S::TOKENS / 8>();

  const u32 pieces = 2 * strips, piece = threadIdx.x % pieces, row = block_row + 8 * piece;
  if (row >= rows) return;
  Pack<T, 8> scales;
  const bool is_scaled = is_first && matrices[2].input_scales;
  if (is_scaled) scales = static_cast<const Pack<T, 8>*>(matrices[2].input_scales)[row / 8];
  for (u32 token = threadIdx.x / pieces; token < job.count; token += 32 * S::STRIPS / pieces) {
    Pack<T, 8> values = block.results(token, piece);
    if (is_first) {
      const Pack<T, 8> ups = block.results(token, pieces + piece);
      const float weight = layer.cutoffs ? p.weights[job.first + token] : 1;
#pragma unroll
      for (int i = 0; i < 8; i++) {
        const float gate = curve_at(layer.curve, values.at[i]);
        values.at[i] = T(layer.skips(job.expert, row + i, gate * weight) ? 0 : gate * float(ups.at[i]) * (is_scaled ? float(scales.at[i]) : 1));
      }
    }
    static_cast<Pack<T, 8>*>(p.y)[((size_t(blockIdx.y) * p.pairs + job.first + token) * rows + row) / 8] = values;
  }
}

#define DEFINE_ONE(NAME, T, TOKENS, ...)                                                                             \
  KERNEL __launch_bounds__(32 * Shape<TOKENS>::STRIPS) experts_##NAME##_##T##_##TOKENS(Layer layer, Product p) { \
    constexpr int STRIPS = Shape<TOKENS>::STRIPS;                                                                    \
    product<__VA_ARGS__, T, Shape<TOKENS>>(layer, p);                                                                \
  }
#define DEFINE_SIZES(NAME, T, ...) DEFINE_ONE(NAME, T, 8, __VA_ARGS__) DEFINE_ONE(NAME, T, 32, __VA_ARGS__) DEFINE_ONE(NAME, T, 128, __VA_ARGS__)
#define DEFINE(NAME, ...) DEFINE_SIZES(NAME, f16, __VA_ARGS__) DEFINE_SIZES(NAME, bf16, __VA_ARGS__)
#define DEFINE_TILED(FORMAT) DEFINE(FORMAT, Tiled<FORMAT, STRIPS>)
DEFINE(Plain, Plain<STRIPS>)
DEFINE_TILED(TwoFour)
EACH_REGULAR_FORMAT(DEFINE_TILED)
DEFINE(ByOutput4, ByOutputs<Int4, STRIPS>) DEFINE(ByOutput8, ByOutputs<Int8, STRIPS>)
DEFINE(ByInput4, ByInputs<Int4, STRIPS>) DEFINE(ByInput8, ByInputs<Int8, STRIPS>)
