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
  // The loads of a few groups are in flight together, since another block's memory is slow to answer.
  constexpr int BATCH = GROUPS >= 16 ? 4 : GROUPS >= 4 ? 2 : 1;
  for (u32 first = (strip + blockIdx.x % jobs.split * slices + slice) % parts; first < GROUPS; first += BATCH * parts) {
    float totals[BATCH][4] = {};
#pragma unroll 4
    for (u32 part = 0, rank = 0, other = 0; part < parts; part++) {
#pragma unroll
      for (int i = 0; i < BATCH; i++) {
        const float4 more = first + i * parts < GROUPS ? load_floats_in(address(other, first + i * parts), rank) : float4{};
        totals[i][0] += more.x, totals[i][1] += more.y, totals[i][2] += more.z, totals[i][3] += more.w;
      }
      if (++other == slices) other = 0, rank++;
    }
#pragma unroll
    for (int i = 0; i < BATCH; i++)
      if (first + i * parts < GROUPS) output.store(totals[i], first_token + 8 * (first + i * parts));
  }
}
