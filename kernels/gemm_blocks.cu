// y = x W' for large batches and whole blocks of 64 x 64, on the skeleton of gemm.cuh. The L2 cache binds,
// so as many bands as the registers hold share their x, and a cluster's blocks share their weights.
//
//   a stage's weights   [2 slots][4 strips][2048 bytes]
//   steps               for each job row where its steps begin and end, and then all steps
//   a step              the tile along the inputs, with a bit from 24 for each of the one or two bands that have it;
//                       where each slot's first strip has it; and in 16 bits each, how many tiles their strips hold
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "gemm.cuh"
#include "tiles/blocks.cuh"

constexpr u32 TILE_BYTES = 2048, SLOT_BYTES = 4 * TILE_BYTES;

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
        await_earlier_kernels();
        block.fetch_x(x, first_token, (step.x & 0xffffff) * TILE_COLS);
        auto fetch = [&](u32 slot, u32 start, u32 length) {
#pragma unroll 2
          for (u32 strip = block.column * own_strips; strip < (block.column + 1) * own_strips; strip++) {
            const u32 to = block.weights() + slot * SLOT_BYTES + strip * TILE_BYTES;
            const uint4* from = w.data + start + strip * length * (TILE_BYTES / 16);
            if (block.across == 1) copy_bytes(to, from, TILE_BYTES, full);
            else multicast_bytes(to, from, TILE_BYTES, full, block.own_row());
          }
        };
        fetch(0, step.y, step.w & 0xffff);
        if (slots == 2) fetch(1, step.z, step.w >> 16);
      }
      own -= range.y - range.x;
    });
  };

  auto multiply = [&](Block<S> block, u32 group) {
    const u32 warp = threadIdx.x / 32 % 4, first_band = S::BANDS * group;
    u32 turn = 0;
    block.each_job(s, io, [&](u32 row, u32 first_strip, u32 first_token) {
      const uint4 range = __ldg(s.steps + row);
      float sums[S::BANDS][S::TOKENS / 2] = {};
      for (auto& band : sums) pin(band);
      for (u32 at = range.x; at < range.y; at++, block.advance()) {
        barrier_wait(block.full(block.stage), block.parity);
        const u32 bands = __shfl_sync(ALL_LANES, load_shared_u32(notes + 4 * block.stage), 0);
#pragma unroll
        for (int band = 0; band < S::BANDS; band++) {
          if (!(bands >> (first_band + band) & 1)) continue;
          const u32 tile = block.weights() + (bands & bits_below(first_band + band) ? SLOT_BYTES : 0) + warp * TILE_BYTES + Blocks::first_pair();
          // The sums leave room for the weights of two steps.
#pragma unroll
          for (int step = 0; step < 4; step++) {
            const uint2 left = load_shared_pair(tile + 512 * step), right = load_shared_pair(tile + 512 * step + 32);
            const u32 a[4] = {left.x, left.y, right.x, right.y};
            wgmma_begin();
            dense_wgmma<T, S::TOKENS>(sums[band], a, describe_x(block.x(block.stage)) + 2 * step);
            wgmma_commit();
            if (S::IS_TIGHT) wgmma_await<1>();
          }
          wgmma_await();
          pin(sums[band]);
        }
        block.give_back(block.stage);
      }
#pragma unroll
      for (int band = 0; band < S::BANDS; band++)
        store_band<S, false>(sums[band], Output<T>(w, io, first_strip + 4 * (first_band + band) + warp), s, y, block.chunks(group), turn, first_token);
    });
  };
  run_roles<S>(s, 2 * SLOT_BYTES, feed, multiply);
}

#define DEFINE(T) DEFINE_GEMM(Blocks, T, 2, 1, 128, 2) DEFINE_GEMM(Blocks, T, 2, 1, 256, 1) DEFINE_GEMM(Blocks, T, 2, 1, 256, 3)
DEFINE(f16) DEFINE(bf16)
#endif
