// y = x W' for every tile format on Hopper: a few warps feed the ring of tile_ring.cuh, and each of the
// others decodes one strip, four of them to a warpgroup instruction.
//
// A job is `strips` strips x `height` tokens, at most TOKENS. A warpgroup passes over the tiles in which
// none of its strips has a weight, so that block rows can share a job's x.
#pragma once
#include "tile_ring.cuh"
#include "tiles/bitmap.cuh"
#include "wgmma.cuh"

// Decodes each of a job's tiles while the tensor cores still work on the one before, from the other fragment.
template <class Format, class T, int TOKENS> INLINE void add_tiles(float* sums, Ring<Format, TOKENS>& ring, u32 left, u32 warp, u32 scratch) {
  u32 level = 0, spent = 0;
  auto give_back = [&] {
    if (ARRIVING_LANES<Format> == 1) __syncwarp();
    if (spent && lane_id() < ARRIVING_LANES<Format>) barrier_arrive(spent);
    spent = 0;
  };
  auto finish_last_tile = [&] { wgmma_await(), give_back(); };
  auto pass_tile = [&] {
    if (--left == 0 || ++level == ring.depth) spent = ring.empty(ring.stage), level = 0, ring.advance();
  };
  auto take_tile = [&](typename Format::Fragment& f) {
    // Blocks take no time to decode, and gain more from a stage that is refilled sooner.
    if (Format::HAS_GAPS && spent) finish_last_tile();
    if (level == 0) barrier_wait(ring.full(ring.stage), ring.parity);
    // A stage's first bitmap needs nothing from its note.
    const bool has_note = !Format::FIXED_BYTES && (!std::is_same_v<Format, Bitmap> || level > 0);
    const u32 note = has_note ? load_shared_u32(ring.note(warp * ring.depth + level)) : level * Format::FIXED_BYTES << 16;
    if (Format::HAS_GAPS && __any_sync(ALL_LANES, note & IDLE)) return finish_last_tile(), pass_tile(), give_back();
    if constexpr (Format::UNIT) Format::template decode<T>(f, ring.strip(0), {ring.strips, ring.depth}, warp, level);
    else Format::template decode<T>(f, ring.strip(warp) + (note >> 16), note & 0xffff, scratch);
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
  while (left > 0) {
    take_tile(even);
    if (left == 0) break;
    take_tile(odd);
  }
  finish_last_tile();
}

// The counts of a strip's bitmaps, in their order. Three later tiles each take a few links of their chain of
// shuffles at once, on masks that come from global memory and need not wait for a stage.
struct CountsAhead {
  const u32 *masks, *table;
  u32 next, last, offset, waiting[2];
  Bitmap::Counts of_two, of_eight, of_all;  // by the lanes that they reach

  CountsAhead() = default;

  INLINE u32 next_mask() {
    const u32 mask = __ldg(masks + 4 * size_t(offset));
    offset = __ldg(table + min(++next, last));
    return mask;
  }

  INLINE CountsAhead(const Tiles& w, u32 first_tile)
      : masks(reinterpret_cast<const u32*>(w.data) + lane_id()), table(w.table), next(first_tile), last(w.strips * w.per_strip - 1),
        offset(__ldg(table + min(next, last))) {
    const u32 first[3] = {next_mask(), next_mask(), next_mask()};
    for (u32& mask : waiting) mask = next_mask();
    of_all = Bitmap::Counts(first[0]).reach<2, 32>(), of_eight = Bitmap::Counts(first[1]).reach<2, 8>(), of_two = first[2];
  }

  // `turn` alternates.
  INLINE void advance(int turn) {
    of_all = of_eight.reach<8, 32>(), of_eight = of_two.reach<2, 8>(), of_two = waiting[turn];
    waiting[turn] = next_mask();
  }
};

// With this many tokens there are too few warps to hide any latency, so the time is that of one warp's
// instructions. A stage has one tile.
template <class T, int TOKENS> INLINE void add_wide_bitmaps(float* sums, Ring<Bitmap, TOKENS>& ring, CountsAhead counts, u32 left, u32 warp) {
  // At 128 tokens, registers are too few for two whole fragments.
  constexpr int STEPS = TOKENS == 128 ? 2 : 4;
  u32 spent = 0;
  auto take_tile = [&](DenseFragment& f, int turn) {
    const u32 tile = ring.strip(warp);
    const u64 x = describe_x(ring.x(ring.stage, 0));
    barrier_wait(ring.full(ring.stage), ring.parity);
    Bitmap::gather<STEPS>(f, tile, Bitmap::mask_of(tile), counts.of_all, [&](int filled) {
      wgmma_await();
      if (filled == STEPS && spent) barrier_arrive(spent);
      wgmma_begin();
#pragma unroll
      for (int step = filled - STEPS; step < filled; step++) dense_wgmma<T, TOKENS>(sums, f.a + 4 * step, x + 2 * step);
      wgmma_commit();
      if (filled == STEPS) counts.advance(turn);
    });
    spent = ring.empty(ring.stage), ring.advance();
  };
  DenseFragment even, odd;
  while (left-- > 0) {
    take_tile(even, 0);
    if (left-- == 0) break;
    take_tile(odd, 1);
  }
  wgmma_await();
  if (spent) barrier_arrive(spent);
}

template <class Format, class T, int TOKENS>
INLINE void multiply(const Tiles& w, const Operands& io, const Schedule& s, Ring<Format, TOKENS> ring, u32 warp, u32 rank) {
  const u32 scratch = ring.scratch + warp * Format::SCRATCH_BYTES;
  clear_scratch<Format>(scratch);
  for (u32 index = blockIdx.x / s.jobs.split; index < s.jobs.rows * s.jobs.columns; index += gridDim.x / s.jobs.split) {
    const Job job(w, s, io, index, rank);
    const u32 strip = job.first_strip + warp;
    constexpr bool IS_WIDE_BITMAP = std::is_same_v<Format, Bitmap> && TOKENS >= 128;
    CountsAhead counts;
    if constexpr (IS_WIDE_BITMAP) counts = CountsAhead(w, min(strip, w.strips - 1) * w.per_strip + job.begin);
    await_earlier_kernels();
    Output<T, Format::SCALED, Format::UNIT> output(w, io, strip);
    output.tokens = job.first_token + s.jobs.height;
    float sums[TOKENS / 2] = {};
    pin(sums);
    if constexpr (IS_WIDE_BITMAP) add_wide_bitmaps<T>(sums, ring, counts, job.end - job.begin, warp);
    else add_tiles<Format, T>(sums, ring, job.end - job.begin, warp, scratch);
    pin(sums);
    if (s.jobs.split > 1) return join_parts<TOKENS / 8>(sums, s.jobs, warp, 0, 1, output, job.first_token, ring.base);
    output.template store_groups<TOKENS / 8>(sums, job.first_token);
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
    if (s.jobs.split > 1) pass_join();
  } else {
    if (TRADE_REGISTERS) asm volatile("setmaxnreg.inc.sync.aligned.u32 216;");
    multiply<Format, T, TOKENS>(w, io, s, ring, warp, rank);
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
