// How Hopper's kernels deal out jobs of some strips x some tokens, and add up the parts of one.
#pragma once
#include "hopper.cuh"
#include "tiles/tile.cuh"

constexpr u32 SWEEP_STRIPS = 128;  // jobs run through this many strips for all tokens, which keeps them in L2

// The copy engine is slow to fill a box that overhangs x, so the last job across starts early and
// repeats a few tokens. Shared rows past `height` stay stale: they reach only sums that are not stored.
struct Jobs {
  u32 strips, height, rows, columns;
  u32 split;  // the blocks of a cluster, which divide one job's inputs

  INLINE uint2 row_and_first_token(u32 index, u32 tokens) const {
    if (columns == 1) return {index, 0};
    const u32 sweep = SWEEP_STRIPS / strips, first = index / (sweep * columns) * sweep;
    const u32 down = min(sweep, rows - first), within = index - first * columns;
    return {first + within % down, min(within / down * height, tokens - height)};
  }
};
SHARED_LAYOUT(Jobs, 20, AT(strips, 0) && AT(height, 4) && AT(rows, 8) && AT(columns, 12) && AT(split, 16))

// Adds up, in order, the sums of the `slices` warps in each block of the cluster that share a strip,
// and stores them. The block's first `strips` x `slices` warps call this, and it overwrites `memory`.
template <class T, int GROUPS, class Out>
INLINE void join_parts(const float* sums, const Jobs& jobs, u32 strip, u32 slice, u32 slices, const Out& output, u32 first_token, u32 memory) {
  auto address = [&](u32 of_slice, u32 group) { return memory + ((strip * slices + of_slice) * GROUPS + group) * 512 + 16 * lane_id(); };
  const u32 parts = slices * jobs.split;
  sync_warps(jobs.strips * slices);
#pragma unroll
  for (int group = 0; group < GROUPS; group++) store_shared_floats(address(slice, group), sums + 4 * group);
  if (jobs.split > 1) sync_cluster();
  else sync_warps(jobs.strips * slices);
#pragma unroll 2
  for (u32 group = (strip + blockIdx.x % jobs.split * slices + slice) % parts; group < GROUPS; group += parts) {
    float total[4] = {};
#pragma unroll 4
    for (u32 part = 0, rank = 0, other = 0; part < parts; part++) {
      const float4 more = load_floats_in(address(other, group), rank);
      total[0] += more.x, total[1] += more.y, total[2] += more.z, total[3] += more.w;
      if (++other == slices) other = 0, rank++;
    }
    output.store(total, first_token + 8 * group);
  }
}
