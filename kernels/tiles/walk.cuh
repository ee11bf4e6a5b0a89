// One warp's way through a run of a strip's tiles, for the formats whose table holds plain offsets.
//
//   the warp's shared memory   [ scratch ][ stage: DEPTH tiles ][ stage: DEPTH tiles ]
//
// The warp refills a stage itself as soon as it has read it, and so waits for no other warp.
#pragma once
#include "../hopper.cuh"
#include "tile.cuh"

// Lane i of `offsets` says where the stage's tile i starts, or the last one ends.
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
    const u32 start = offset(0), bytes = 16 * (offset(DEPTH) - start);
    if (is_elected()) {
      barrier_arrive_expecting(barrier, bytes);
      if (bytes) stream_bytes(memory, w.data + start, bytes, barrier);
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

// Part `part` of a strip's tiles, cut into `parts` at multiples of `grain`.
struct Run {
  u32 begin, end;

  INLINE Run(const Tiles& w, u32 grain, u32 part, u32 parts) {
    const u32 grains = div_ceil(w.per_strip, grain);
    begin = grains * part / parts * grain, end = min(grains * (part + 1) / parts * grain, w.per_strip);
  }
};

template <class Format> struct Walk {
  static constexpr u32 DEPTH = Format::STAGE_TILES;
  const u32* table;
  Run run;
  u32 scratch;
  Stage<DEPTH> stages[2];

  // Starts to fetch. `memory` and `barriers` are those of all the block's warps.
  INLINE Walk(const Tiles& w, u32 strip, Run run, u32 memory, u64* barriers, u32 warp) : table(w.table + strip * w.per_strip), run(run) {
    const u32 stage_bytes = DEPTH * w.capacity;
    scratch = memory + warp * (Format::SCRATCH_BYTES + 2 * stage_bytes);
#pragma unroll
    for (int i = 0; i < 2; i++)
      stages[i] = {scratch + Format::SCRATCH_BYTES + i * stage_bytes, shared_address(barriers + 2 * warp + i), offsets_from(run.begin + i * DEPTH)};
    stages[0].prepare(), stages[1].prepare();
    stages[0].fetch(w), stages[1].fetch(w);
      clear_scratch<Format>(scratch);
  }

  INLINE u32 offsets_from(u32 tile) const { return __ldg(table + min(tile + lane_id(), run.end)); }

  // Calls visit(the stage's first tile, index in the stage, address, size, whether it may lie past `whole_end`).
  template <class Visit> INLINE void each_tile(const Tiles& w, u32 whole_end, Visit visit) {
    whole_end = min(whole_end, run.end);
    for (u32 first = run.begin, turn = 0; first < run.end; first += DEPTH, turn++) {
      const Stage<DEPTH> stage = stages[0];
      const u32 later = offsets_from(first + 2 * DEPTH), start = stage.offset(0);
      stage.await(turn / 2 % 2);
      if (first + DEPTH <= whole_end) {
        // A whole stage is one run of code without branches, in which the tiles' latencies overlap.
        u32 at = start;
#pragma unroll
        for (int i = 0; i < DEPTH; i++) {
          const u32 next = stage.offset(i + 1);
          visit(first, i, stage.memory + 16 * (at - start), next - at, false);
          at = next;
        }
      } else {
#pragma unroll 1
        for (u32 i = 0; i < DEPTH && first + i < run.end; i++)
          visit(first, i, stage.memory + 16 * (stage.offset(i) - start), stage.offset(i + 1) - stage.offset(i), true);
      }
      __syncwarp();
      stages[0] = stages[1], stages[1] = {stage.memory, stage.barrier, later};
      stages[1].fetch(w);
    }
  }
};
