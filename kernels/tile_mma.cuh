// y = x W' for every tile format, on the warp-level tensor core instructions of sm_80 and later.
//
// A block is `strips` x `slices` warps (blockDim.y and .z). At each turn every warp takes one tile:
//
//                slice 0   slice 1 | slice 0   slice 1 |          a stage of the ring in shared memory:
//   strip 0     [ turn 0 ][ turn 0 ][ turn 1 ][ turn 1 ] ...        x     [slices][TOKENS][128 bytes]
//   strip 1     [ turn 0 ][ turn 0 ][ turn 1 ][ turn 1 ] ...        tiles [slices][strips][capacity]
//
// The strips share x, whose 16-byte pieces are swizzled by token. The slices add up at the end, in order.
#pragma once
#include "mma.cuh"

constexpr int STAGES = 4;

template <class Format, class T, int TOKENS> INLINE void product(const Tiles& w, const Operands& io) {
  constexpr int GROUPS = TOKENS / 8;
  extern __shared__ __align__(128) u8 memory[];
  const u32 lane = threadIdx.x, strips = blockDim.y, slices = blockDim.z, slice = threadIdx.z;
  const u32 warp = slice * strips + threadIdx.y, warps = strips * slices;
  const u32 strip = blockIdx.x * strips + threadIdx.y, first_token = blockIdx.y * TOKENS;
  const u32 tokens = min(TOKENS, io.tokens - first_token), turns = div_ceil(w.per_strip, slices);
  const u32 first_tile = min(strip, w.strips - 1) * w.per_strip;

  const u32 x_stage = slices * TOKENS * 128, tile_stage = warps * w.capacity;
  const u32 base = shared_address(memory), own_x = base + slice * TOKENS * 128;
  const u32 scratch = base + STAGES * x_stage + warp * Format::SCRATCH_BYTES;
  const u32 own_tile = base + STAGES * x_stage + warps * Format::SCRATCH_BYTES + warp * w.capacity;

  auto extent_at = [&](u32 turn) {
    const u32 index = turn * slices + slice;
    return index < w.per_strip ? extent_of<Format>(w, first_tile + index) : Extent{};
  };
  auto fetch_tile = [&](Extent extent, u32 stage) {
#pragma unroll 1
    for (u32 i = lane; i < extent.size; i += 32) copy_async(own_tile + stage * tile_stage + 16 * i, w.data + extent.start + i);
  };
  // Rows past the last token are never written: what they hold reaches only sums that are not stored.
  auto fetch_x = [&](u32 turn, u32 stage) {
    const u32 piece = lane % 8, column = (turn * slices + slice) * TILE_COLS + 8 * piece;
    const bool present = column < io.stride;
    const T* from = static_cast<const T*>(io.x) + size_t(first_token) * io.stride + (present ? column : 0);
#pragma unroll 1
    for (u32 token = threadIdx.y * 4 + lane / 8; token < tokens; token += 4 * strips)
      copy_async_or_zero(own_x + stage * x_stage + token * 128 + (piece ^ token % 8) * 16, from + size_t(token) * io.stride, present);
  };

  admit_next_kernel();
  Extent extents[STAGES];
#pragma unroll
  for (int stage = 0; stage < STAGES; stage++) extents[stage] = extent_at(stage);
#pragma unroll
  for (int stage = 0; stage < STAGES - 1; stage++) fetch_tile(extents[stage], stage);
  clear_scratch<Format>(scratch);
  await_earlier_kernels();
#pragma unroll
  for (int stage = 0; stage < STAGES - 1; stage++) fetch_x(stage, stage), commit_copies();

  float sums[GROUPS][4] = {};
  for (u32 first_turn = 0; first_turn < turns; first_turn += STAGES) {
#pragma unroll
    for (int stage = 0; stage < STAGES; stage++) {
      const u32 turn = first_turn + stage, free_stage = (stage + STAGES - 1) % STAGES, note = extents[stage].note;
      if (turn >= turns) break;
      extents[stage] = extent_at(turn + STAGES);
      await_copies<STAGES - 2>();
      if (strips == 1) __syncwarp();
      else __syncthreads();
      if (turn + STAGES - 1 < turns) fetch_tile(extents[free_stage], free_stage), fetch_x(turn + STAGES - 1, free_stage);
      commit_copies();
      if (turn * slices + slice >= w.per_strip) continue;
      typename Format::Fragment f;
      Format::template decode<T>(f, own_tile + stage * tile_stage, note, scratch);
      multiply_half<Format, T, GROUPS, 0>(sums, f, note, own_x + stage * x_stage);
      multiply_half<Format, T, GROUPS, 1>(sums, f, note, own_x + stage * x_stage);
    }
  }

  await_copies<0>();
  const Output<T, Format::SCALED> output(w, io, strip);
  if (slices == 1) return output.template store_groups<GROUPS>(sums[0], first_token);
  __syncthreads();
  join_slices(sums, output, first_token, base + threadIdx.y * slices * GROUPS * 512, slice, slices);
}

#define DEFINE_ONE(FORMAT, T, TOKENS)                                                                   \
  KERNEL __launch_bounds__(512, TOKENS <= 32 ? 2 : 1) mma_##FORMAT##_##T##_##TOKENS(Tiles w, Operands io) { \
    product<FORMAT, T, TOKENS>(w, io);                                                                  \
  }
#define DEFINE_SIZES(FORMAT, T) DEFINE_ONE(FORMAT, T, 8) DEFINE_ONE(FORMAT, T, 16) \
  DEFINE_ONE(FORMAT, T, 32) DEFINE_ONE(FORMAT, T, 128)
#define DEFINE(FORMAT) DEFINE_SIZES(FORMAT, f16) DEFINE_SIZES(FORMAT, bf16)
