// How Hopper's kernels deal out jobs of some strips x some tokens, and add up the parts of one.
#pragma once
#include "hopper.cuh"
#include "tiles/tile.cuh"

// The copy engine is slow to fill a box that overhangs x, so the last job across starts early and
// repeats a few tokens. Shared rows past `height` stay stale: they reach only sums that are not stored.
struct Jobs {
  u32 strips, height, rows, columns;
  u32 split;  // the blocks of a cluster, which divide one job's inputs
  u32 sweep;  // jobs run through this many rows for all tokens, which keeps their weights in L2

  INLINE uint2 row_and_first_token(u32 index, u32 tokens) const {
    if (columns == 1) return {index, 0};
    const u32 first = index / (sweep * columns) * sweep;
    const u32 down = min(sweep, rows - first), within = index - first * columns;
    return {first + within % down, min(within / down * height, tokens - height)};
  }
};
SHARED_LAYOUT(Jobs, 24, AT(strips, 0) && AT(height, 4) && AT(rows, 8) && AT(columns, 12) && AT(split, 16) && AT(sweep, 20))

// Adds up, in order, the sums of the `slices` warps in each block of the cluster that share a strip, and stores
// them. The block's first `strips` x `slices` warps call this, and it overwrites `memory`. Another block's memory
// is slow to answer a load, so groups of eight tokens are dealt out among the blocks, and sent to them.
//
//   memory   [strips][parts][the block's groups][a float4 a lane]
template <int GROUPS, class Out>
INLINE void join_parts(const float* sums, const Jobs& jobs, u32 strip, u32 slice, u32 slices, const Out& output, u32 first_token, u32 memory) {
  const u32 rank = blockIdx.x % jobs.split, parts = slices * jobs.split, each = div_ceil(GROUPS, jobs.split);
  auto address = [&](u32 part, u32 group) { return memory + ((strip * parts + part) * each + group) * 512 + 16 * lane_id(); };
  auto sync = [&] { jobs.split > 1 ? sync_cluster() : sync_warps(jobs.strips * slices); };
  sync();
  u32 owner = 0, place = 0;
#pragma unroll
  for (int group = 0; group < GROUPS; group++) {
    const u32 to = address(rank * slices + slice, place);
    if (owner == rank) store_shared_floats(to, sums + 4 * group);
    else store_floats_in(to, owner, sums + 4 * group);
    if (++place == each) place = 0, owner++;
  }
  sync();
  constexpr int BATCH = GROUPS >= 16 ? 4 : GROUPS >= 4 ? 2 : 1;
  const u32 own_groups = min(each, GROUPS - min(GROUPS, rank * each));
  for (u32 first = (strip + slice) % slices * BATCH; first < own_groups; first += slices * BATCH) {
    float totals[BATCH][4] = {};
#pragma unroll 2
    for (u32 part = 0; part < parts; part++) {
#pragma unroll
      for (int i = 0; i < BATCH; i++) {
        u32 more[4];
        load_shared_quad(more, address(part, min(first + i, own_groups - 1)));
        for (int j = 0; j < 4; j++) totals[i][j] += __uint_as_float(more[j]);
      }
    }
    output.template store_groups<BATCH>(totals[0], first_token + 8 * (rank * each + first), own_groups - first);
  }
}

// What a cluster's other warps do meanwhile.
INLINE void pass_join() { sync_cluster(), sync_cluster(); }
