// y = x W' on Hopper where the warps must not keep in step: unstructured tiles at middle batches, and
// 16 x 16 blocks, of which an absent one costs nothing.
//
//               slice 0         slice 1
//   strip 0   [ one warp ... ][ one warp ... ]      each warp fetches its own weights
//   strip 1   [ one warp ... ][ one warp ... ]
//   x         [ a ring       ][ a ring       ]      a last warp fills these through the copy engine
//
//   a ring    [stages][depth][TOKENS][128 bytes], swizzled; the warps' walks follow the last ring
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "jobs.cuh"
#include "mma.cuh"
#include "tiles/formats.cuh"
#include "tiles/walk.cuh"

constexpr u32 MOST_WARPS = 31, MOST_STAGES = 32;  // the stages of all rings together

struct Schedule {
  Jobs jobs;
  u32 slices, stages, depth;
  const u32* block_columns;
};
SHARED_LAYOUT(Schedule, 48, AT(jobs, 0) && AT(slices, 24) && AT(stages, 28) && AT(depth, 32) && AT(block_columns, 40))

template <int TOKENS> struct Ring {
  static constexpr u32 X_BYTES = TOKENS * 128;
  u32 base, barriers, first_tile, stage = 0, parity = 0;

  INLINE Ring(const Schedule& s, u32 memory, u32 all_barriers, u32 slice, Run run)
      : base(memory + slice * s.stages * s.depth * X_BYTES), barriers(all_barriers + 16 * slice * s.stages), first_tile(run.begin) {}

  INLINE u32 full() const { return barriers + 16 * stage; }
  INLINE u32 empty() const { return full() + 8; }
  INLINE u32 x(const Schedule& s, u32 tile) const { return base + (stage * s.depth + tile - first_tile) * X_BYTES; }

  INLINE void advance(const Schedule& s) {
    first_tile += s.depth;
    if (++stage == s.stages) stage = 0, parity ^= 1;
  }

  INLINE void feed(const Schedule& s, const TensorMap& map, u32 first_token, u32 end) {
    for (; first_tile < end; advance(s)) {
      const u32 last = min(first_tile + s.depth, end);
      barrier_wait(empty(), parity ^ 1);
      barrier_arrive_expecting(full(), (last - first_tile) * s.jobs.height * 128);
#pragma unroll 1
      for (u32 tile = first_tile; tile < last; tile++) copy_box(x(s, tile), map, first_token, tile * TILE_COLS, full());
    }
  }

  INLINE void await(Run run) const {
    if (run.begin < run.end) barrier_wait(full(), parity);
  }

  // Gives back the stages before this tile's, and says where its x lies.
  INLINE u32 reach(const Schedule& s, u32 tile) {
    while (tile >= first_tile + s.depth) {
      __syncwarp();
      if (lane_id() == 0) barrier_arrive(empty());
      advance(s);
      barrier_wait(full(), parity);
    }
    return x(s, tile);
  }
};

// Multiplies one step of 16 columns with all tokens.
template <class T, int GROUPS> INLINE void multiply_step(float (&sums)[GROUPS][4], const u32* a, u32 x, u32 step) {
  const u32 lane = lane_id(), first = x + (lane / 16 * 8 + lane % 8) * 128 + ((2 * step + lane / 8 % 2) ^ lane % 8) * 16;
#pragma unroll
  for (int group = 0; group < GROUPS; group += 2) {
    u32 b[4];
    load_matrices(b, first + 1024 * group);
    dense_mma<T>(sums[group], a, b), dense_mma<T>(sums[group + 1], a, b + 2);
  }
}

// Which of eight tokens a lane holds. Where lanes load runs of x, neighbours must be four apart to
// fall into different banks.
template <class Format> INLINE u32 own_token() { return Format::RUN == 8 ? lane_id() / 4 % 2 * 4 + lane_id() / 8 : lane_id() / 4; }

template <class Format, class T, int GROUPS> INLINE void multiply_tile(float (&sums)[GROUPS][4], const DenseFragment& f, u32 x) {
  if constexpr (Format::RUN == 8 || GROUPS == 1) {
    const u32 lane = lane_id(), token = Format::RUN == 8 ? own_token<Format>() : lane % 8;
#pragma unroll
    for (int i = 0; i < 2 * GROUPS; i++) {
      const u32 half = i / GROUPS, group = i % GROUPS, row = x + (8 * group + token) * 128;
      u32 b[4];
      if constexpr (Format::RUN == 8) load_shared_quad(b, row + ((4 * half + lane % 4) ^ token) * 16);
      else load_matrices(b, row + ((4 * half + lane / 8) ^ token) * 16);
      dense_mma<T>(sums[group], f.a + 8 * half, b), dense_mma<T>(sums[group], f.a + 8 * half + 4, b + 2);
    }
  } else {
#pragma unroll
    for (int step = 0; step < 4; step++) multiply_step<T>(sums, f.a + 4 * step, x, step);
  }
}

// A ring's depth is even, so that tiles reach their x in pairs.
template <class Format, class T, int TOKENS>
INLINE void walk_tiles(float (&sums)[TOKENS / 8][4], const Tiles& w, const Schedule& s, Walk<Format> walk, Ring<TOKENS>& ring) {
  ring.await(walk.run);
  u32 x = 0;
  walk.each_tile(w, w.per_strip, [&](u32 first, u32 index, u32 address, u32 size, bool) {
    x = index % 2 ? x + ring.X_BYTES : ring.reach(s, first + index);
    DenseFragment f;
    Format::decode(f, address, size, walk.scratch);
    multiply_tile<Format, T>(sums, f, x);
  });
}

// Blocks go from global memory straight into registers, one batch ahead of the tensor cores.
template <class T, int TOKENS>
INLINE void walk_blocks(float (&sums)[TOKENS / 8][4], const Tiles& w, const Schedule& s, u32 strip, Run run, Ring<TOKENS>& ring) {
  constexpr int BATCH = TOKENS <= 32 ? 6 : 4;
  const u32* table = w.table + strip * w.per_strip;
  const u32 begin = __ldg(table + run.begin) / 32, end = __ldg(table + run.end) / 32;
  struct Batch {
    uint2 halves[BATCH][2];
    u32 columns;
  };
  auto fetch = [&](u32 first) {
    Batch batch = {};
    const uint2* from = reinterpret_cast<const uint2*>(w.data + size_t(first) * 32) + Blocks::first_pair() / 8;
    if (lane_id() < BATCH && first + lane_id() < end) batch.columns = __ldg(s.block_columns + first + lane_id());
#pragma unroll
    for (int i = 0; i < BATCH; i++)
      if (first + i < end) batch.halves[i][0] = __ldg(from + 64 * i), batch.halves[i][1] = __ldg(from + 64 * i + 4);
    return batch;
  };
  Batch next = fetch(begin);
  ring.await(run);
  for (u32 first = begin; first < end; first += BATCH) {
    const Batch own = next;
    next = fetch(first + BATCH);
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      if (first + i >= end) break;
      const u32 column = __shfl_sync(ALL_LANES, own.columns, i);
      const u32 a[4] = {own.halves[i][0].x, own.halves[i][0].y, own.halves[i][1].x, own.halves[i][1].y};
      multiply_step<T>(sums, a, ring.reach(s, column / TILE_COLS), column / 16 % 4);
    }
  }
  if (run.begin < run.end) ring.reach(s, run.end - 1);
}

template <class Format, class T, int TOKENS> INLINE void product(const Tiles& w, const Operands& io, const Schedule& s, const TensorMap& x) {
  extern __shared__ u8 memory[];
  __shared__ u64 ring_barriers[2 * MOST_STAGES], walk_barriers[2 * MOST_WARPS];
  const u32 warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), base = (shared_address(memory) + 1023) & ~1023u;
  const bool feeds = warp == s.jobs.strips * s.slices;
  admit_next_kernel();
  if (threadIdx.x < s.slices * s.stages) {
    barrier_init(shared_address(ring_barriers + 2 * threadIdx.x), 1);
    barrier_init(shared_address(ring_barriers + 2 * threadIdx.x + 1), s.jobs.strips);
    publish_barriers();
  }
  __syncthreads();
  const uint2 job = s.jobs.row_and_first_token(blockIdx.x / s.jobs.split, io.tokens);
  auto run_of = [&](u32 slice) { return Run(w, Format::STAGE_TILES, blockIdx.x % s.jobs.split * s.slices + slice, s.jobs.split * s.slices); };

  if (feeds) {
    if (lane_id() < s.slices) {
      const Run run = run_of(lane_id());
      prefetch_map(x);
      await_earlier_kernels();
      Ring<TOKENS>(s, base, shared_address(ring_barriers), lane_id(), run).feed(s, x, job.y, run.end);
    }
    __syncwarp();
    if (s.jobs.split > 1) pass_join();
    return;
  }

  const u32 slice = warp / s.jobs.strips, place = warp % s.jobs.strips, strip = job.x * s.jobs.strips + place;
  const Run run = run_of(slice);
  Ring<TOKENS> ring(s, base, shared_address(ring_barriers), slice, run);
  float sums[TOKENS / 8][4] = {};
  if constexpr (Format::HAS_GAPS) {
    walk_blocks<T>(sums, w, s, min(strip, w.strips - 1), run, ring);
  } else {
    const u32 walks = base + s.slices * s.stages * s.depth * ring.X_BYTES;
    walk_tiles<Format, T>(sums, w, s, Walk<Format>(w, min(strip, w.strips - 1), run, walks, walk_barriers, warp), ring);
  }

  await_earlier_kernels();
  Output<T> output(w, io, strip);
  output.tokens = job.y + s.jobs.height;
  const u32 first_token = job.y + own_token<Format>() - lane_id() / 4;
  if (s.slices * s.jobs.split == 1) output.template store_groups<TOKENS / 8>(sums[0], first_token);
  else join_parts<TOKENS / 8>(sums[0], s.jobs, place, slice, s.slices, output, first_token, base);
}

#define DEFINE_ONE(FORMAT, T, TOKENS, WARPS)                                                                \
  KERNEL __launch_bounds__(32 * WARPS, 1)                                                                   \
      panel_##FORMAT##_##T##_##TOKENS(Tiles w, Operands io, Schedule s, const __grid_constant__ TensorMap x) { \
    product<FORMAT, T, TOKENS>(w, io, s, x);                                                                \
  }
#define DEFINE_TILES(FORMAT, T) \
  DEFINE_ONE(FORMAT, T, 8, 32) DEFINE_ONE(FORMAT, T, 16, 32) DEFINE_ONE(FORMAT, T, 32, 32) DEFINE_ONE(FORMAT, T, 64, 20)
#define DEFINE(T)                                                                           \
  DEFINE_TILES(Bitmap, T) DEFINE_TILES(Scatter, T)                                          \
  DEFINE_ONE(Blocks, T, 16, 20) DEFINE_ONE(Blocks, T, 32, 20) DEFINE_ONE(Blocks, T, 64, 20) \
  DEFINE_ONE(Blocks, T, 80, 16) DEFINE_ONE(Blocks, T, 96, 16) DEFINE_ONE(Blocks, T, 128, 16)
DEFINE(f16) DEFINE(bf16)
#endif
