// The ring of stages in tile_wgmma.cuh, which a few warps take turns to fill through the copy engine.
//
//   a stage   x      [depth][TOKENS][128 bytes]    swizzled by the copy engine
//             tiles  [strips][depth x capacity]    a strip's tiles arrive in one copy, without gaps
//             notes  [strips][depth]               each tile's offset there, and its format's note
#pragma once
#include "jobs.cuh"

constexpr u32 MAX_STAGES = 16;
constexpr u32 IDLE = 1 << 15;  // in a note: the whole warpgroup has nothing in this tile

// How many of a warp's lanes arrive at a barrier. Where every lane feeds the ring, each arrives for
// itself: racecheck does not accept one lane's arrival for the accesses of the others.
template <class Format> constexpr u32 ARRIVING_LANES = Format::FIXED_BYTES ? 1 : 32;

struct Schedule {
  Jobs jobs;
  // If not null, job row i visits only the tiles listed from lists[lists[i]] to lists[lists[i + 1]].
  const u32* lists;
  u32 depth, stages;
  u32 feeders;  // no more than the stages, or a wait could mistake its phase
};
SHARED_LAYOUT(Schedule, 48, AT(jobs, 0) && AT(lists, 24) && AT(depth, 32) && AT(stages, 36) && AT(feeders, 40))

struct Job {
  u32 first_strip, first_token, begin, end;

  INLINE Job(const Tiles& w, const Schedule& s, const Operands& io, u32 index, u32 rank) {
    const uint2 place = s.jobs.row_and_first_token(index, io.tokens);
    const u32 row = place.x;
    first_strip = row * s.jobs.strips, first_token = place.y;
    begin = s.lists ? __ldg(s.lists + row) : 0, end = s.lists ? __ldg(s.lists + row + 1) : w.per_strip;
    if (s.jobs.split > 1) {
      const u32 first = begin, length = end - begin;
      begin = first + length * rank / s.jobs.split, end = first + length * (rank + 1) / s.jobs.split;
    }
  }
};

template <class Format, int TOKENS> struct Ring : Turns {
  static constexpr u32 X_BYTES = TOKENS * 128;
  u32 base, scratch, tiles, notes, depth, strips, strip_bytes;

  INLINE Ring(const Tiles& w, const Schedule& s, u32 base, u32 barriers)
      : Turns{barriers, s.stages}, base(base), depth(s.depth), strips(s.jobs.strips), strip_bytes(depth * w.capacity) {
    scratch = base + stages * depth * X_BYTES;
    tiles = scratch + strips * Format::SCRATCH_BYTES;
    notes = tiles + stages * strips * strip_bytes;
  }

  INLINE u32 x(u32 of_stage, u32 level) const { return base + (of_stage * depth + level) * X_BYTES; }
  INLINE u32 strip(u32 index) const { return tiles + (stage * strips + index) * strip_bytes; }
  INLINE u32 note(u32 slot) const { return notes + stage * 128 + 4 * slot; }
};

// Tiles of one size arrive as one box. A copy for each strip keeps the feeding warp too busy.
template <class Format, int TOKENS>
INLINE void feed_boxes(const Tiles& w, const Operands& io, const Schedule& s, const TensorMap& x, const TensorMap& tiles, Ring<Format, TOKENS> ring, u32 rank) {
  if (!is_elected()) return;
  prefetch_map(tiles), prefetch_map(x);
  const u32 first_stage = ring.stage, stride = s.feeders * s.depth;
  u32 skipped = first_stage * s.depth;
  bool x_is_ready = false;
  for (u32 index = blockIdx.x / s.jobs.split; index < s.jobs.rows * s.jobs.columns; index += gridDim.x / s.jobs.split) {
    const Job job(w, s, io, index, rank);
    auto fetch_x = [&](u32 stage, u32 at) {
#pragma unroll 1
      for (u32 level = 0; level < min(s.depth, job.end - at); level++)
        copy_box(ring.x(stage, level), x, job.first_token, (at + level) * TILE_COLS, ring.full(stage));
    };
    u32 at = job.begin + skipped;
    for (; at < job.end; at += stride, ring.advance(s.feeders)) {
      const u32 levels = min(s.depth, job.end - at), full = ring.full(ring.stage);
      barrier_wait(ring.empty(ring.stage), ring.parity ^ 1);
      if constexpr (Format::UNIT) {
        barrier_arrive_expecting(full, Format::arriving(ring.strips, s.depth, levels) + levels * s.jobs.height * 128);
        Format::fetch(ring.strip(0), w, tiles, {job.first_strip, at}, {ring.strips, s.depth}, levels, full);
      } else {
        barrier_arrive_expecting(full, s.jobs.strips * ring.strip_bytes + levels * s.jobs.height * 128);
        copy_tile_box(ring.strip(0), tiles, job.first_strip, at, full);
      }
      if (x_is_ready) {
        fetch_x(ring.stage, at);
      } else if (ring.stage + s.feeders >= s.stages || at + stride >= job.end) {
        // The first weights are on their way while the kernel that writes x may still run.
        await_earlier_kernels();
        for (u32 stage = first_stage, from = job.begin + skipped; stage <= ring.stage; stage += s.feeders, from += stride) fetch_x(stage, from);
        x_is_ready = true;
      }
    }
    skipped = (at - job.end) & -s.depth;
  }
}

// Lane `strip x depth + level` looks after one tile of each stage.
template <class Format, int TOKENS>
INLINE void feed(const Tiles& w, const Operands& io, const Schedule& s, const TensorMap& x, Ring<Format, TOKENS> ring, u32 rank) {
  const u32 lane = lane_id(), level = lane & (s.depth - 1), strip = lane / s.depth;
  const u32 own_warpgroup = (1 | 1 << s.depth | 1 << 2 * s.depth | 1 << 3 * s.depth) << (strip / 4 * 4 * s.depth + level);
  const u32 first_stage = ring.stage, stride = s.feeders * s.depth;
  u32 skipped = first_stage * s.depth;
  bool x_is_ready = false;
  if (lane == 0) prefetch_map(x);
  for (u32 index = blockIdx.x / s.jobs.split; index < s.jobs.rows * s.jobs.columns; index += gridDim.x / s.jobs.split) {
    const Job job(w, s, io, index, rank);
    const u32 first_tile = min(job.first_strip + strip, w.strips - 1) * w.per_strip;
    auto tile_at = [&](u32 at) { return s.lists && at + level < job.end ? __ldg(s.lists + at + level) : at + level; };
    auto entries_at = [&](u32 at, u32 tile) { return strip < s.jobs.strips && at + level < job.end ? table_entries(w, first_tile + tile) : uint2{}; };
    auto fetch_x = [&](u32 stage, u32 at, u32 tile) {
      if (strip == 0 && at + level < job.end) copy_box(ring.x(stage, level), x, job.first_token, tile * TILE_COLS, ring.full(stage));
    };
    // The lists are read two stages ahead and the table one, so that no turn waits for its own loads.
    u32 at = job.begin + skipped, next_tile = tile_at(at), later_tile = tile_at(at + stride);
    uint2 next_entries = entries_at(at, next_tile);
    if (strip < s.jobs.strips && first_stage == 0)
      for (u32 tile = (s.lists ? 0 : job.begin) + 16 * level; tile < (s.lists ? w.per_strip : job.end); tile += 16 * s.depth)
        prefetch_line(w.table + first_tile + tile);

    for (; at < job.end; at += stride, ring.advance(s.feeders)) {
      const Extent own = Format::extent(next_entries);
      const u32 tile = next_tile;
      next_tile = later_tile, next_entries = entries_at(at + stride, next_tile), later_tile = tile_at(at + 2 * stride);
      const u32 levels = min(s.depth, job.end - at), start = __shfl_sync(ALL_LANES, own.start, lane - level);
      const u32 size = __shfl_sync(ALL_LANES, own.start + own.size, lane - level + levels - 1) - start;
      const u32 bytes = 16 * __reduce_add_sync(ALL_LANES, own.size) + levels * s.jobs.height * 128;
      const bool is_idle = Format::HAS_GAPS && (__ballot_sync(ALL_LANES, own.size > 0) & own_warpgroup) == 0;
      barrier_wait(ring.empty(ring.stage), ring.parity ^ 1);
      store_shared_u32(ring.note(lane), (own.start - start) << 20 | own.note | (is_idle ? IDLE : 0));
      if (lane == 0) barrier_arrive_expecting(ring.full(ring.stage), bytes);
      else barrier_arrive(ring.full(ring.stage));
      __syncwarp();
      if (level == 0 && size > 0) copy_bytes(ring.strip(strip), w.data + start, 16 * size, ring.full(ring.stage));
      if (x_is_ready) {
        fetch_x(ring.stage, at, tile);
      } else if (ring.stage + s.feeders >= s.stages || at + stride >= job.end) {
        // The first weights are on their way while the kernel that writes x may still run.
        await_earlier_kernels();
        for (u32 stage = first_stage, from = job.begin + skipped; stage <= ring.stage; stage += s.feeders, from += stride)
          fetch_x(stage, from, tile_at(from));
        x_is_ready = true;
      }
    }
    skipped = (at - job.end) & -s.depth;
  }
}
