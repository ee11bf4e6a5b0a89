// y = x W' for every tile format on Hopper: a few warps take turns to feed a ring of stages through
// the copy engine, and each of the others decodes one strip, four of them to a warpgroup instruction.
//
//   a stage   x      [depth][TOKENS][128 bytes]    swizzled by the copy engine
//             tiles  [strips][depth x capacity]    a strip's tiles arrive in one copy, without gaps
//             notes  [strips][depth]               each tile's offset there, and its format's note
//
// A job is `strips` strips x `height` tokens, at most TOKENS. A warpgroup passes over the tiles in which
// none of its strips has a weight, so that block rows can share a job's x.
#pragma once
#include "jobs.cuh"
#include "tiles/bitmap.cuh"
#include "wgmma.cuh"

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

template <class Format, int TOKENS> struct Ring {
  static constexpr u32 X_BYTES = TOKENS * 128;
  u32 base, barriers, scratch, tiles, notes, stages, depth, strips, strip_bytes;
  u32 stage = 0, parity = 0;

  INLINE Ring(const Tiles& w, const Schedule& s, u32 base, u32 barriers)
      : base(base), barriers(barriers), stages(s.stages), depth(s.depth), strips(s.jobs.strips), strip_bytes(depth * w.capacity) {
    scratch = base + stages * depth * X_BYTES;
    tiles = scratch + strips * Format::SCRATCH_BYTES;
    notes = tiles + stages * strips * strip_bytes;
  }

  INLINE u32 full(u32 of_stage) const { return barriers + 16 * of_stage; }
  INLINE u32 empty(u32 of_stage) const { return full(of_stage) + 8; }
  INLINE u32 x(u32 of_stage, u32 level) const { return base + (of_stage * depth + level) * X_BYTES; }
  INLINE u32 strip(u32 index) const { return tiles + (stage * strips + index) * strip_bytes; }
  INLINE u32 note(u32 slot) const { return notes + stage * 128 + 4 * slot; }

  INLINE void advance(u32 count = 1) {
    if ((stage += count) >= stages) stage -= stages, parity ^= 1;
  }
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
      barrier_arrive_expecting(full, s.jobs.strips * ring.strip_bytes + levels * s.jobs.height * 128);
      copy_tile_box(ring.strip(0), tiles, job.first_strip, at, full);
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

// Decodes one strip's tiles of a job, in their order.
template <class Format, class T, bool LOOKS_AHEAD> struct Decoder {
  INLINE Decoder(const Tiles&, const Job&, u32) {}

  INLINE void operator()(typename Format::Fragment& f, u32 tile, u32 note, u32 scratch) { Format::template decode<T>(f, tile, note, scratch); }
};

// At 128 tokens, neither other warps nor the product hide a bitmap's chain of shuffles. So the next tile's
// run beside this one's product, on a mask that comes straight from global memory and need not wait for its stage.
template <class T> struct Decoder<Bitmap, T, true> {
  const uint4* data;
  const u32* table;
  u32 next, last, offset, mask;
  Bitmap::Counts counts;

  INLINE u32 next_offset() { return __ldg(table + min(next++, last)); }
  INLINE u32 mask_at(u32 start) const { return __ldg(reinterpret_cast<const u32*>(data + start) + lane_id()); }

  INLINE Decoder(const Tiles& w, const Job& job, u32 warp)
      : data(w.data), table(w.table), next(min(job.first_strip + warp, w.strips - 1) * w.per_strip + job.begin),
        last(w.strips * w.per_strip - 1), counts(mask_at(next_offset())) {
    mask = mask_at(next_offset()), offset = next_offset();
  }

  INLINE void operator()(DenseFragment& f, u32 tile, u32, u32) {
    const Bitmap::Counts own = counts;
    counts = Bitmap::Counts(mask);
    mask = mask_at(offset), offset = next_offset();
    Bitmap::gather(f, tile, own);
  }
};

template <class Format, class T, int TOKENS>
INLINE void multiply(const Tiles& w, const Operands& io, const Schedule& s, Ring<Format, TOKENS> ring, u32 warp, u32 rank) {
  const u32 scratch = ring.scratch + warp * Format::SCRATCH_BYTES;
  clear_scratch<Format>(scratch);
  await_earlier_kernels();
  for (u32 index = blockIdx.x / s.jobs.split; index < s.jobs.rows * s.jobs.columns; index += gridDim.x / s.jobs.split) {
    const Job job(w, s, io, index, rank);
    Output<T, Format::SCALED> output(w, io, job.first_strip + warp);
    output.tokens = job.first_token + s.jobs.height;
    Decoder<Format, T, TOKENS == 128> decode(w, job, warp);
    float sums[TOKENS / 2] = {};
    u32 left = job.end - job.begin, level = 0, spent = 0;
    auto give_back = [&] {
      if (ARRIVING_LANES<Format> == 1) __syncwarp();
      if (spent && lane_id() < ARRIVING_LANES<Format>) barrier_arrive(spent);
      spent = 0;
    };
    auto finish_last_tile = [&] { wgmma_await(), give_back(); };
    auto pass_tile = [&] {
      if (--left == 0 || ++level == s.depth) spent = ring.empty(ring.stage), level = 0, ring.advance();
    };
    // Decodes a tile while the tensor cores still work on the one before, from the other fragment.
    auto take_tile = [&](typename Format::Fragment& f) {
      // Blocks take no time to decode, and gain more from a stage that is refilled sooner.
      if (Format::HAS_GAPS && spent) finish_last_tile();
      if (level == 0) barrier_wait(ring.full(ring.stage), ring.parity);
      // A stage's first bitmap needs nothing from its note.
      const bool has_note = !Format::FIXED_BYTES && (!std::is_same_v<Format, Bitmap> || level > 0);
      const u32 note = has_note ? load_shared_u32(ring.note(warp * s.depth + level)) : level * Format::FIXED_BYTES << 16;
      if (Format::HAS_GAPS && __any_sync(ALL_LANES, note & IDLE)) return finish_last_tile(), pass_tile(), give_back();
      decode(f, ring.strip(warp) + (note >> 16), note & 0xffff, scratch);
      const u64 x = describe_x(ring.x(ring.stage, level));
      finish_last_tile();
      wgmma_begin();
      if constexpr (Format::HALF_EMPTY) {
        sparse_wgmma<T, TOKENS>(sums, f.a, f.places, x);
      } else {
#pragma unroll
        for (int step = 0; step < 4; step++) dense_wgmma<T, TOKENS>(sums, f.a + 4 * step, x + 2 * step);
      }
      wgmma_commit();
      pass_tile();
    };
    typename Format::Fragment even, odd;
    pin(sums);
    while (left > 0) {
      take_tile(even);
      if (left == 0) break;
      take_tile(odd);
    }
    finish_last_tile();
    pin(sums);
    if (s.jobs.split > 1) return join_parts<T, TOKENS / 8>(sums, s.jobs, warp, 0, 1, output, job.first_token, ring.base);
#pragma unroll
    for (int group = 0; group < TOKENS / 8; group++) output.store(sums + 4 * group, job.first_token + 8 * group);
  }
}

template <class Format, class T, int TOKENS>
INLINE void product(const Tiles& w, const Operands& io, const Schedule& s, const TensorMap& x, const TensorMap& tiles) {
  // The widest jobs need more registers than an even share, and take them from a whole feeding warpgroup.
  constexpr bool TRADE_REGISTERS = TOKENS == 256;
  extern __shared__ u8 memory[];
  __shared__ u64 barriers[2 * MAX_STAGES];
  const u32 warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), rank = blockIdx.x % s.jobs.split;
  Ring<Format, TOKENS> ring(w, s, held((shared_address(memory) + 1023) & ~1023u), held(shared_address(barriers)));
  admit_next_kernel();
  if (threadIdx.x < s.stages) {
    barrier_init(ring.full(threadIdx.x), ARRIVING_LANES<Format>);
    barrier_init(ring.empty(threadIdx.x), ARRIVING_LANES<Format> * s.jobs.strips);
    publish_barriers();
  }
  __syncthreads();

  if (warp >= s.jobs.strips) {
    if (TRADE_REGISTERS) asm volatile("setmaxnreg.dec.sync.aligned.u32 72;");
    if (warp < s.jobs.strips + s.feeders) {
      ring.advance(warp - s.jobs.strips);
      if constexpr (Format::FIXED_BYTES) feed_boxes(w, io, s, x, tiles, ring, rank);
      else feed(w, io, s, x, ring, rank);
      __syncwarp();
    }
    if (s.jobs.split > 1) sync_cluster(), meet_cluster();
  } else {
    if (TRADE_REGISTERS) asm volatile("setmaxnreg.inc.sync.aligned.u32 216;");
    multiply<Format, T, TOKENS>(w, io, s, ring, warp, rank);
    // No block may leave while another can still reach into its shared memory.
    if (s.jobs.split > 1) meet_cluster();
  }
}

#define MAP const __grid_constant__ TensorMap
#define DEFINE_ONE(FORMAT, T, TOKENS, THREADS, BLOCKS)                                      \
  KERNEL __launch_bounds__(THREADS, BLOCKS)                                                 \
      wgmma_##FORMAT##_##T##_##TOKENS(Tiles w, Operands io, Schedule s, MAP x, MAP tiles) { \
    product<FORMAT, T, TOKENS>(w, io, s, x, tiles);                                         \
  }
#define DEFINE_SIZES(FORMAT, T)                                                                         \
  DEFINE_ONE(FORMAT, T, 16, 288, 3) DEFINE_ONE(FORMAT, T, 32, 768, 1) DEFINE_ONE(FORMAT, T, 64, 640, 1) \
  DEFINE_ONE(FORMAT, T, 128, 512, 1) DEFINE_ONE(FORMAT, T, 192, 384, 1) DEFINE_ONE(FORMAT, T, 256, 384, 1)
#define DEFINE(FORMAT) DEFINE_SIZES(FORMAT, f16) DEFINE_SIZES(FORMAT, bf16)
