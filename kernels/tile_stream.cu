// y = x W' for unstructured tiles and few tokens, where decoding binds and nothing else may cost.
//
//   a strip   [ warp 0: tile, tile, ... ][ warp 1: tile, tile, ... ] ...      one block
//   a warp    two stages of DEPTH tiles in shared memory, which it refills itself
//
// x goes from global memory straight into registers, eight adjacent columns a lane.
#include "hopper.cuh"
#include "mma.cuh"
#include "tiles/formats.cuh"

constexpr u32 MOST_WARPS = 16;

// One stage of a warp. Lane i of `offsets` says where its tile i starts, or the last one ends.
template <int DEPTH> struct Stage {
  u32 memory, barrier, offsets;

  INLINE u32 offset(u32 tile) const { return __shfl_sync(ALL_LANES, offsets, tile); }

  INLINE void prepare() const {
#if __CUDA_ARCH__ >= 900
    if (lane_id() == 0) barrier_init(barrier, 1), publish_barriers();
    __syncwarp();
#endif
  }

  INLINE void fetch(const Tiles& w) const {
#if __CUDA_ARCH__ >= 900
    const u32 bytes = 16 * (offset(DEPTH) - offsets);
    if (lane_id() == 0) {
      barrier_arrive_expecting(barrier, bytes);
      if (bytes) copy_bytes(memory, w.data + offsets, bytes, barrier);
    }
#else
    const u32 start = offset(0), size = offset(DEPTH) - start;
    for (u32 i = lane_id(); i < size; i += 32) copy_async(memory + 16 * i, w.data + start + i);
    commit_copies();
#endif
  }

  // The other stage was fetched after this one.
  INLINE void await(u32 parity) const {
#if __CUDA_ARCH__ >= 900
    barrier_wait(barrier, parity);
#else
    await_copies<1>();
    __syncwarp();
#endif
  }
};

template <class Format, class T, int TOKENS, int DEPTH> INLINE void product(const Tiles& w, const Operands& io) {
  static_assert(Format::RUN == 8);
  constexpr int GROUPS = TOKENS / 8;
  extern __shared__ __align__(16) u8 memory[];
  __shared__ u64 barriers[2 * MOST_WARPS];
  const u32 lane = threadIdx.x, warp = __shfl_sync(ALL_LANES, threadIdx.y, 0), warps = blockDim.y;
  const u32 rounds = div_ceil(w.per_strip, DEPTH), stage_bytes = DEPTH * w.capacity;
  const u32 begin = rounds * warp / warps * DEPTH, end = min(rounds * (warp + 1) / warps * DEPTH, w.per_strip);
  const u32* table = w.table + blockIdx.x * w.per_strip;
  auto offsets_from = [&](u32 tile) { return __ldg(table + min(tile + lane, end)); };
  const u32 scratch = shared_address(memory) + warp * (Format::SCRATCH_BYTES + 2 * stage_bytes);

  admit_next_kernel();
  Stage<DEPTH> stages[2];
#pragma unroll
  for (int i = 0; i < 2; i++)
    stages[i] = {scratch + Format::SCRATCH_BYTES + i * stage_bytes, shared_address(barriers + 2 * warp + i), offsets_from(begin + i * DEPTH)};
  stages[0].prepare(), stages[1].prepare();
  stages[0].fetch(w), stages[1].fetch(w);
  clear_scratch<Format>(scratch);
  const uint4* x[GROUPS];
#pragma unroll
  for (int group = 0; group < GROUPS; group++)
    x[group] = static_cast<const uint4*>(io.x) + size_t(min(8 * group + lane / 4, io.tokens - 1)) * io.stride / 8 + lane % 4;
  await_earlier_kernels();

  float sums[GROUPS][4] = {};
  auto multiply = [&](u32 tile, u32 address, u32 size, bool may_overhang) {
    uint4 inputs[GROUPS][2];
#pragma unroll
    for (int i = 0; i < 2 * GROUPS; i++) {
      const u32 piece = 8 * tile + 4 * (i % 2);
      inputs[i / 2][i % 2] = may_overhang && 8 * (piece + lane % 4) >= io.stride ? uint4{} : x[i / 2][piece];
    }
    DenseFragment f;
    Format::decode(f, address, size, scratch);
#pragma unroll
    for (int i = 0; i < 4 * GROUPS; i++) {
      const uint4 v = inputs[i % GROUPS][i / GROUPS / 2];
      const u32 step = i / GROUPS, b[2] = {step % 2 ? v.z : v.x, step % 2 ? v.w : v.y};
      dense_mma<T>(sums[i % GROUPS], f.a + 4 * step, b);
    }
  };
  // A whole stage is one run of code without branches, in which the tiles' latencies overlap.
  const u32 whole_end = min(end, io.stride / TILE_COLS);
  u32 turn = 0;
  for (u32 first = begin; first < end; first += DEPTH, turn++) {
    const Stage<DEPTH> stage = stages[0];
    const u32 later = offsets_from(first + 2 * DEPTH), start = stage.offset(0);
    stage.await(turn / 2 % 2);
    if (first + DEPTH <= whole_end) {
      u32 at = start;
#pragma unroll
      for (int i = 0; i < DEPTH; i++) {
        const u32 next = stage.offset(i + 1);
        multiply(first + i, stage.memory + 16 * (at - start), next - at, false);
        at = next;
      }
    } else {
#pragma unroll 1
      for (u32 i = 0; first + i < end; i++)
        multiply(first + i, stage.memory + 16 * (stage.offset(i) - start), stage.offset(i + 1) - stage.offset(i), true);
    }
    __syncwarp();
    stages[0] = stages[1], stages[1] = {stage.memory, stage.barrier, later};
    stages[1].fetch(w);
  }
  __syncthreads();
  join_slices(sums, Output<T>(w, io, blockIdx.x), 0, shared_address(memory), warp, warps);
}

#define DEFINE_ONE(FORMAT, T, TOKENS, DEPTH)                                                               \
  KERNEL __launch_bounds__(32 * MOST_WARPS, 2) stream_##FORMAT##_##T##_##TOKENS(Tiles w, Operands io) { \
    product<FORMAT, T, TOKENS, DEPTH>(w, io);                                                              \
  }
#define DEFINE(FORMAT, DEPTH)                                            \
  DEFINE_ONE(FORMAT, f16, 8, DEPTH) DEFINE_ONE(FORMAT, bf16, 8, DEPTH) \
  DEFINE_ONE(FORMAT, f16, 16, DEPTH) DEFINE_ONE(FORMAT, bf16, 16, DEPTH)
DEFINE(Bitmap, 2)
DEFINE(Scatter, 4)
