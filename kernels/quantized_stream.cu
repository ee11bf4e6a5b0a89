// y = x W' for the regular quantised formats and few tokens. A tile is so few bytes that x would outweigh
// it, so each warp multiplies STRIPS strips by the x that it loads, and waits for no other warp.
//
//              warp 0     warp 1     warp 0            a stage of a warp's ring in shared memory:
//   strip 0  [ turn 0 ][ turn 0 ][ turn 1 ] ...          tiles [STRIPS][DEPTH][FIXED_BYTES]
//   strip 1  [ turn 0 ][ turn 0 ][ turn 1 ] ...          x     [DEPTH][tokens][128 bytes], swizzled by token
//
// A turn may reach into the next strip or past the last, where tiles follow too. Their x is zero.
#include "mma.cuh"
#include "tiles/quantized.cuh"

// The tiles of a strip in a stage, the stages of a ring, and how many of those are in flight. The plan in
// src/cuda/plan/quantized_stream.rs has the same table.
struct Pipeline {
  int depth, stages, ahead;
};
template <class Format, int TOKENS>
constexpr Pipeline PIPELINE = Format::FIXED_BYTES < 1024 ? Pipeline{2, 2, 1} : TOKENS <= 8 ? Pipeline{1, 2, 2} : Pipeline{1, 3, 2};

template <class Format, class T, int TOKENS, int STRIPS> INLINE void product(const Tiles& w, const Operands& io) {
  constexpr int DEPTH = PIPELINE<Format, TOKENS>.depth, STAGES = PIPELINE<Format, TOKENS>.stages, AHEAD = PIPELINE<Format, TOKENS>.ahead;
  constexpr u32 GROUPS = TOKENS / 8, RUN_BYTES = DEPTH * Format::FIXED_BYTES, RUN_PIECES = RUN_BYTES / 16;
  extern __shared__ __align__(128) u8 memory[];
  const u32 lane = threadIdx.x, warp = threadIdx.y, warps = blockDim.y, first_strip = blockIdx.x * STRIPS;
  const u32 runs = div_ceil(w.per_strip, DEPTH), turns = (runs + warps - 1 - warp) / warps;
  const u32 level_bytes = io.tokens * 128, stage_bytes = STRIPS * RUN_BYTES + DEPTH * level_bytes;
  const u32 ring = shared_address(memory) + warp * STAGES * stage_bytes;

  const uint4* tiles[STRIPS];
#pragma unroll
  for (int s = 0; s < STRIPS; s++)
    tiles[s] = w.data + size_t(min(first_strip + s, w.strips - 1)) * w.per_strip * (Format::FIXED_BYTES / 16) + warp * RUN_PIECES + lane;
  auto fetch_tiles = [&](u32 stage) {
#pragma unroll
    for (int s = 0; s < STRIPS; s++) {
#pragma unroll
      for (u32 i = 0; i < RUN_PIECES; i += 32)
        if (i + 32 <= RUN_PIECES || i + lane < RUN_PIECES) copy_async(stage + s * RUN_BYTES + 16 * (i + lane), tiles[s] + i);
      tiles[s] += warps * RUN_PIECES;
    }
  };
  const u32 piece = lane % (8 * DEPTH), own_token = lane / (8 * DEPTH);
  u32 column = warp * DEPTH * TILE_COLS + 8 * piece;
  auto x_piece = [&](u32 stage, u32 token) { return stage + STRIPS * RUN_BYTES + piece / 8 * level_bytes + token * 128 + (piece ^ token) % 8 * 16; };
  auto fetch_x = [&](u32 stage) {
    const bool present = column < io.stride;
    const T* from = static_cast<const T*>(io.x) + (present ? column : 0);
#pragma unroll 1
    for (u32 token = own_token; token < io.tokens; token += 4 / DEPTH)
      copy_async_or_zero(x_piece(stage, token), from + size_t(token) * io.stride, present);
    column += warps * DEPTH * TILE_COLS;
  };

  admit_next_kernel();
#pragma unroll
  for (int stage = 0; stage < AHEAD; stage++)
    if (stage < turns) fetch_tiles(ring + stage * stage_bytes);
  Output<T, Format::SCALED>::prefetch(w, io, first_strip + warp, warp < STRIPS);
  await_earlier_kernels();
#pragma unroll
  for (int stage = 0; stage < AHEAD; stage++) {
    if (stage < turns) fetch_x(ring + stage * stage_bytes);
    commit_copies();
  }

  // The tokens that are missing repeat the last one.
  u32 x_rows[GROUPS];
#pragma unroll
  for (int group = 0; group < GROUPS; group++) {
    const u32 token = min(8 * group + lane % 8, io.tokens - 1);
    x_rows[group] = token * 128 + (lane / 8 ^ token % 8) * 16;
  }
  float sums[STRIPS][GROUPS][4] = {};
  for (u32 turn = 0, stage = ring, free = ring + (STAGES - 1) * stage_bytes; turn < turns; turn++) {
    auto refill = [&](u32 emptied) {
      if (turn + AHEAD < turns) fetch_tiles(emptied), fetch_x(emptied);
      commit_copies();
    };
    uint4 scales;
    const u32 own_piece = (turn * warps + warp) * DEPTH * 8 + piece;
    if (io.input_scales) scales = __ldg(static_cast<const uint4*>(io.input_scales) + min(own_piece, io.stride / 8 - 1));
    await_copies<AHEAD - 1>();
    // Each lane scales the inputs that it fetched itself, which it alone knows to have come.
#pragma unroll 1
    for (u32 token = own_token; io.input_scales && token < io.tokens; token += 4 / DEPTH) {
      u32 x[4];
      load_shared_quad(x, x_piece(stage, token));
      const uint4 product = scaled<T>({x[0], x[1], x[2], x[3]}, scales);
      store_shared_floats(x_piece(stage, token), reinterpret_cast<const float*>(&product));
    }
    __syncwarp();
    if constexpr (AHEAD < STAGES) refill(free);
#pragma unroll
    for (int level = 0; level < DEPTH; level++) {
      u32 b[GROUPS][8];
#pragma unroll
      for (int i = 0; i < 2 * GROUPS; i++)
        load_matrices(b[i / 2] + i % 2 * 4, stage + STRIPS * RUN_BYTES + level * level_bytes + (x_rows[i / 2] ^ i % 2 * 64));
#pragma unroll
      for (int s = 0; s < STRIPS; s++) {
        typename Format::Fragment f;
        Format::template decode<T>(f, stage + s * RUN_BYTES + level * Format::FIXED_BYTES, 0, 0);
#pragma unroll
        for (int group = 0; group < GROUPS; group++) {
          if constexpr (Format::HALF_EMPTY) {
            sparse_mma<T, 0>(sums[s][group], f.a, b[group], f.places);
            sparse_mma<T, 1>(sums[s][group], f.a + 4, b[group] + 4, f.places);
          } else {
#pragma unroll
            for (int step = 0; step < 4; step++) dense_mma<T>(sums[s][group], f.a + 4 * step, b[group] + 2 * step);
          }
        }
      }
    }
    if constexpr (AHEAD == STAGES) __syncwarp(), refill(stage);
    free = stage, stage = stage == ring + (STAGES - 1) * stage_bytes ? ring : stage + stage_bytes;
  }

  // Each warp leaves its sums in its own ring, and the first few add them up, in order.
  const Output<T, Format::SCALED> output(w, io, first_strip + warp % STRIPS);
  __syncwarp();
#pragma unroll
  for (int i = 0; i < STRIPS * GROUPS; i++) store_shared_floats(ring + i * 512 + 16 * lane, sums[i / GROUPS][i % GROUPS]);
  __syncthreads();
  if (warp >= STRIPS) return;
#pragma unroll
  for (int group = 0; group < GROUPS; group++) {
    float total[4] = {};
#pragma unroll 4
    for (u32 other = 0; other < warps; other++) {
      u32 part[4];
      load_shared_quad(part, shared_address(memory) + other * STAGES * stage_bytes + (warp * GROUPS + group) * 512 + 16 * lane);
      for (int i = 0; i < 4; i++) total[i] += __uint_as_float(part[i]);
    }
    output.store(total, 8 * group);
  }
}

#define DEFINE_ONE(FORMAT, T, TOKENS, STRIPS)                                                                          \
  KERNEL __launch_bounds__(STRIPS == 4 || TOKENS == 32 ? 256 : 512, TOKENS == 32 ? 1 : 2) stream_##FORMAT##_##T##_##TOKENS##_##STRIPS(Tiles w, Operands io) { \
    product<FORMAT, T, TOKENS, STRIPS>(w, io);                                                                         \
  }
#define DEFINE_STRIPS(FORMAT, T, TOKENS) DEFINE_ONE(FORMAT, T, TOKENS, 1) DEFINE_ONE(FORMAT, T, TOKENS, 2) DEFINE_ONE(FORMAT, T, TOKENS, 4)
#define DEFINE_SIZES(FORMAT, T) DEFINE_STRIPS(FORMAT, T, 8) DEFINE_STRIPS(FORMAT, T, 16) DEFINE_STRIPS(FORMAT, T, 32)
#define DEFINE(FORMAT) DEFINE_SIZES(FORMAT, f16) DEFINE_SIZES(FORMAT, bf16)
EACH_REGULAR_FORMAT(DEFINE)
