// y = x W' for large batches and whole blocks of 64 x 64, on the skeleton of gemm.cuh. The L2 cache binds. So a job
// has two bands with many inputs in common, which share that x, and a cluster's blocks share their weights.
//
//   a stage's weights   [2 slots][4 strips][2048 bytes]
//   steps               for each job row where its steps begin and end, and its two bands; then all steps
//   a step              the tile along the inputs, with a bit from 24 for each band that has it;
//                       where each slot's first strip has it; and in 16 bits each, how many tiles their strips hold
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "gemm.cuh"
#include "tiles/blocks.cuh"

constexpr u32 TILE_BYTES = 2048, SLOT_BYTES = 4 * TILE_BYTES;

template <class Format, int TOKENS> constexpr int LEVELS_OF = 1;

template <class Format, class T, class S>
INLINE void product(const Tiles& w, const Operands& io, const Schedule& s, const TensorMap& x, const TensorMap& y, const TensorMap&) {
  __shared__ u32 bands_of_stage[MOST_STAGES];
  const u32 notes = shared_address(bands_of_stage);

  auto feed = [&](Block<S> block, u32 own) {
    prefetch_map(x), prefetch_map(y);
    const u32 own_strips = block.across == 1 ? 4 : 2;
    block.each_job(s, io, [&](u32 row, u32, u32 first_token) {
      const uint4 range = __ldg(s.steps + row);
      for (; own < range.y - range.x; own += FEEDERS, block.advance(FEEDERS)) {
        const uint4 step = __ldg(s.steps + range.x + own);
        const u32 full = block.full(block.stage), slots = __popc(step.x >> 24);
        barrier_wait(block.empty(block.stage), block.parity ^ 1);
        store_shared_u32(notes + 4 * block.stage, step.x >> 24);
        barrier_arrive_expecting(full, S::X_BYTES + slots * SLOT_BYTES);
        auto fetch = [&](u32 slot, u32 start, u32 length) {
#pragma unroll 2
          for (u32 strip = block.column * own_strips; strip < (block.column + 1) * own_strips; strip++) {
            const u32 to = block.weights() + slot * SLOT_BYTES + strip * TILE_BYTES;
            const uint4* from = w.data + start + strip * length * (TILE_BYTES / 16);
            if (block.across == 1) copy_bytes(to, from, TILE_BYTES, full);
            else multicast_bytes(to, from, TILE_BYTES, full, BOTH_RANKS);
          }
        };
        fetch(0, step.y, step.w & 0xffff);
        if (slots == 2) fetch(1, step.z, step.w >> 16);
        // The first weights are on their way while the kernel that writes x may still run.
        await_earlier_kernels();
        block.fetch_x(x, first_token, (step.x & 0xffffff) * TILE_COLS);
      }
      own -= range.y - range.x;
    });
  };

  auto multiply = [&](Block<S> block, u32 group) {
    u32 turn = 0;
    block.each_job(s, io, [&](u32 row, u32, u32 first_token) {
      const uint4 range = __ldg(s.steps + row);
      const Output<T> output(w, io, 4 * (group ? range.w : range.z) + threadIdx.x / 32 % 4);
      float sums[S::TOKENS / 2] = {};
      u32 left = range.y - range.x;
      // Goes to the band's next block, if there is one, and queues its product.
      auto take = [&](DenseFragment& f) {
        u32 bands;
        for (;; left--, block.advance()) {
          if (left == 0) return false;
          barrier_wait(block.full(block.stage), block.parity);
          bands = __shfl_sync(ALL_LANES, load_shared_u32(notes + 4 * block.stage), 0);
          if (bands >> group & 1) break;
          block.finish_stages(), block.give_back(block.stage);
        }
        Blocks::decode(f, block.weights() + (bands & group) * SLOT_BYTES + threadIdx.x / 32 % 4 * TILE_BYTES, 15, 0);
        wgmma_begin();
#pragma unroll
        for (int step = 0; step < 4; step++) dense_wgmma<T, S::TOKENS>(sums, f.a + 4 * step, describe_x(block.x(block.stage)) + 2 * step);
        block.queue_stage(), left--;
        return true;
      };
      DenseFragment even, odd;
      pin(sums);
      while (take(even) && take(odd)) continue;
      block.finish_stages();
      pin(sums);
      store_band<S, false>(sums, output, s, y, block.chunks(group), turn, first_token);
    });
  };
  run_roles<S>(s, 2 * SLOT_BYTES, feed, multiply);
}

#define DEFINE(T) \
  DEFINE_GEMM(Blocks, T, 2, 64, 1) DEFINE_GEMM(Blocks, T, 2, 128, 2) DEFINE_GEMM(Blocks, T, 2, 192, 1) DEFINE_GEMM(Blocks, T, 2, 256, 2)
DEFINE(f16) DEFINE(bf16)
#endif
