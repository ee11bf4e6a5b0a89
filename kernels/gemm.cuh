// What Hopper's kernels for large batches share: persistent thread blocks, alone or in pairs, which multicast
// the operands that they have in common, and store y through the copy engine while they go on.
//
//   a pair's job, with tokens across               a block's shared memory
//     down     [ rank 0 ]   they share x             ring     [stages]: x [TOKENS][128 bytes], swizzled; weights
//              [ rank 1 ]                            chunks   [warpgroup][CHUNKS]: y [64 tokens][64 outputs], swizzled
//     across   [ rank 0 ][ rank 1 ]   or weights
//
// Each warpgroup but the last owns a band of four strips. The last one's warps take turns to fill a stage, since
// one alone is slower at that than the tensor cores.
#pragma once
#include "jobs.cuh"
#include "rounded_inputs.cuh"
#include "wgmma.cuh"

constexpr u32 FEEDERS = 4, MOST_STAGES = 16, CHUNK_TOKENS = 64, CHUNK_BYTES = CHUNK_TOKENS * 128;
constexpr u16 BOTH_RANKS = 0b11;

struct Schedule {
  Jobs jobs;  // of whole clusters
  u32 down, across;  // one of them may be 2
  u32 stages;        // at least FEEDERS, or a wait could mistake its phase
  const uint4* steps;  // of gemm_blocks.cu
  TokenScales scales;  // of x in bytes
};
SHARED_LAYOUT(Schedule, 72, AT(jobs, 0) && AT(down, 24) && AT(across, 28) && AT(stages, 32) && AT(steps, 40) && AT(scales, 48))

// src/cuda/plan/gemm.rs lists the shapes that are compiled.
template <int GROUPS_, int TOKENS_, int CHUNKS_, int LEVELS_> struct Shape {
  static constexpr int GROUPS = GROUPS_, TOKENS = TOKENS_, CHUNKS = CHUNKS_;
  // A stage has so many pieces of x, each with its weights. With few tokens, one would take less time than a stage's waits.
  static constexpr int LEVELS = LEVELS_;
  static constexpr u32 STRIPS = 4 * GROUPS, X_BYTES = TOKENS * 128;
  // Sums this many need registers from the warpgroup that feeds.
  static constexpr bool TRADES_REGISTERS = TOKENS >= 192;
};

template <class S> struct Block : Turns {
  u32 down, across, size, row, column;  // the cluster's sides, and this block's place in it
  u32 base, level_bytes;
  u32 queued = MOST_STAGES;  // the stage that the tensor cores may still read

  INLINE Block(const Schedule& s, u32 base, u32 barriers, u32 weight_bytes)
      : Turns{barriers, s.stages}, down(s.down), across(s.across), size(down * across), row(blockIdx.x % down),
        column(blockIdx.x % size / down), base(base), level_bytes(S::X_BYTES + weight_bytes) {}

  INLINE u32 x(u32 of_stage, u32 level = 0) const { return base + (of_stage * S::LEVELS + level) * level_bytes; }
  INLINE u32 weights(u32 level = 0) const { return x(stage, level) + S::X_BYTES; }
  INLINE u32 chunks(u32 group) const { return x(stages) + group * S::CHUNKS * CHUNK_BYTES; }

  // Calls visit(the cluster's job row, this block's first strip, its first token).
  template <class Visit> INLINE void each_job(const Schedule& s, const Operands& io, Visit visit) const {
    for (u32 index = blockIdx.x / size; index < s.jobs.rows * s.jobs.columns; index += gridDim.x / size) {
      const uint2 job = s.jobs.row_and_first_token(index, io.tokens);
      visit(job.x, (job.x * down + row) * S::STRIPS, job.y + column * S::TOKENS);
    }
  }

  // This block's share of a stage's x. `first_column` counts the map's elements.
  INLINE void fetch_x(const TensorMap& map, u32 first_token, u32 first_column, u32 level = 0) const {
    const u32 skipped = row * (S::TOKENS / 2);
    if (down == 1) copy_box(x(stage, level), map, first_token, first_column, full(stage));
    else multicast_box(x(stage, level) + skipped * 128, map, first_token + skipped, first_column, full(stage), BOTH_RANKS);
  }

  // A stage is refilled by every block of the cluster, so a warp gives it back to each. It must do so in the
  // ring's order, from which a feeder knows that the stages before its last one are free.
  INLINE void give_back(u32 of_stage) const {
    if (lane_id() < size) barrier_arrive_in(empty(of_stage), lane_id());
  }

  // Follows the instructions for this stage: gives back the one before when that is done, and moves on.
  INLINE void queue_stage() {
    wgmma_commit(), wgmma_await<1>();
    if (queued < MOST_STAGES) give_back(queued);
    queued = stage, advance();
  }

  INLINE void finish_stages() {
    wgmma_await();
    if (queued < MOST_STAGES) give_back(queued);
    queued = MOST_STAGES;
  }
};

// Writes a warpgroup's sums. `turn` counts its chunks.
template <class S, bool BY_TOKEN, class Sum, class Out>
INLINE void store_band(const Sum* sums, const Out& output, const Schedule& s, const TensorMap& y, u32 chunks, u32& turn, u32 first_token) {
  const u32 lane = lane_id(), warp = threadIdx.x / 32 % 4, group = threadIdx.x / 128;
  const u32 own = lane / 4 * 128 + ((2 * warp + lane % 4 / 2) ^ lane / 4) * 16 + lane % 2 * 8;
  const bool leads = threadIdx.x % 128 == 0;
#pragma unroll
  for (int first = 0; first < S::TOKENS; first += CHUNK_TOKENS) {
    uint2 outputs[CHUNK_TOKENS / 8];
#pragma unroll
    for (int i = 0; i < CHUNK_TOKENS / 8; i++) {
      const Sum* own = sums + first / 2 + 4 * i;
      const float four[4] = {float(own[0]), float(own[1]), float(own[2]), float(own[3])};
      outputs[i] = output.transposed(four, BY_TOKEN ? s.scales.of_lane(first_token + first + 8 * i) : float2{1, 1});
    }
    const u32 chunk = chunks + turn * CHUNK_BYTES;
    turn = turn + 1 == S::CHUNKS ? 0 : turn + 1;
    // With several chunks, the wait for the next one shares this one's barrier.
    if constexpr (S::CHUNKS == 1) {
      if (leads) await_stores_read<0>();
      sync_warpgroup(group);
    }
#pragma unroll
    for (int i = 0; i < CHUNK_TOKENS / 8; i++) store_shared_pair(chunk + 1024 * i + own, outputs[i]);
    publish_shared();
    if constexpr (S::CHUNKS > 1)
      if (leads) await_stores_read<S::CHUNKS - 2>();
    sync_warpgroup(group);
    if (leads) store_box(y, first_token + first, output.first_row, chunk);
  }
}

// Runs `feed` on one thread of each feeding warp, and `multiply` on the other warpgroups.
template <class S, class Feed, class Multiply> INLINE void run_roles(const Schedule& s, u32 weight_bytes, Feed feed, Multiply multiply) {
  extern __shared__ __align__(1024) u8 memory[];
  __shared__ u64 barriers[2 * MOST_STAGES];
  const u32 warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), group = warp / 4;
  Block<S> block(s, held(shared_address(memory)), held(shared_address(barriers)), weight_bytes);
  admit_next_kernel();
  if (threadIdx.x < s.stages) {
    barrier_init(block.full(threadIdx.x), 1), barrier_init(block.empty(threadIdx.x), 4 * S::GROUPS * block.size);
    publish_barriers();
  }
  __syncthreads();
  if (block.size > 1) meet_cluster();

  if (group == S::GROUPS) {
    if (S::TRADES_REGISTERS) asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
    block.advance(warp % FEEDERS);
    if (is_elected()) feed(block, warp % FEEDERS);
    __syncwarp();
    // No block may leave while another can still reach into its shared memory.
    if (block.size > 1) meet_cluster();
  } else {
    if (S::TRADES_REGISTERS) asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
    await_earlier_kernels();
    multiply(block, group);
    await_stores_read<0>();
    if (block.size > 1) meet_cluster();
  }
}

#define MAP const __grid_constant__ TensorMap
#define DEFINE_GEMM(FORMAT, T, GROUPS, TOKENS, CHUNKS)                                                     \
  KERNEL __launch_bounds__(128 * (GROUPS + 1), GROUPS == 1 ? 2 : 1)                                        \
      gemm_##FORMAT##_##T##_##TOKENS##_##GROUPS(Tiles w, Operands io, Schedule s, MAP x, MAP y, MAP tiles) { \
    product<FORMAT, T, Shape<GROUPS, TOKENS, (CHUNKS), LEVELS_OF<FORMAT, TOKENS>>>(w, io, s, x, y, tiles); \
  }
