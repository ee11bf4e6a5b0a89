// y = x W' for 16 x 16 blocks and few tokens: the blocks go from global memory straight into the
// tensor cores, so that an absent block costs nothing at all.
//
//   data     [strip][stored block][512 bytes]    as tiles/blocks.cuh lays them
//   columns  [strip][stored block]               where each one starts
//
// A thread block owns a strip. Its warps take equal runs of the strip's blocks and add up in order.
#include "mma.cuh"
#include "tiles/blocks.cuh"

constexpr u32 MOST_WARPS = 16;

template <class T, int TOKENS> INLINE void product(const Tiles& w, const Operands& io, const u32* columns) {
  constexpr int GROUPS = TOKENS / 8, IN_FLIGHT = GROUPS == 1 ? 7 : 5;  // as many as 64 registers hold
  __shared__ float4 partial[MOST_WARPS * GROUPS * 32];
  const u32 lane = threadIdx.x, warp = threadIdx.y, warps = blockDim.y, strip = blockIdx.x;
  admit_next_kernel();
  const u32 first = __ldg(w.table + strip * w.per_strip) / 32, count = __ldg(w.table + (strip + 1) * w.per_strip) / 32 - first;
  const u32 begin = first + count * warp / warps, end = first + count * (warp + 1) / warps;
  const uint2* x[GROUPS];
#pragma unroll
  for (int group = 0; group < GROUPS; group++)
    x[group] = static_cast<const uint2*>(io.x) + size_t(min(8 * group + lane / 4, io.tokens - 1)) * io.stride / 4 + lane % 4;

  uint4 blocks[IN_FLIGHT];
  auto fetch = [&](int slot, u32 block) { blocks[slot] = block < end ? __ldcs(w.data + size_t(block) * 32 + lane) : uint4{}; };
  auto fetch_columns = [&](u32 block) { return lane < IN_FLIGHT && block + lane < end ? __ldg(columns + block + lane) : 0; };
  u32 next_columns = fetch_columns(begin);
#pragma unroll
  for (int slot = 0; slot < IN_FLIGHT; slot++) fetch(slot, begin + slot);
  await_earlier_kernels();

  float sums[GROUPS][4] = {};
  for (u32 block = begin; block < end; block += IN_FLIGHT) {
    uint2 inputs[IN_FLIGHT][GROUPS];
#pragma unroll
    for (int slot = 0; slot < IN_FLIGHT; slot++) {
      const u32 column = __shfl_sync(ALL_LANES, next_columns, slot);
#pragma unroll
      for (int group = 0; group < GROUPS; group++)
        inputs[slot][group] = column + lane % 4 * 4 < io.stride ? x[group][column / 4] : uint2{};
    }
    next_columns = fetch_columns(block + IN_FLIGHT);
#pragma unroll
    for (int slot = 0; slot < IN_FLIGHT; slot++) {
      const u32 a[4] = {blocks[slot].x, blocks[slot].y, blocks[slot].z, blocks[slot].w};
#pragma unroll
      for (int group = 0; group < GROUPS; group++) {
        const u32 b[2] = {inputs[slot][group].x, inputs[slot][group].y};
        dense_mma<T>(sums[group], a, b);
      }
      fetch(slot, block + IN_FLIGHT + slot);
    }
  }
  join_slices(sums, Output<T>(w, io, strip), 0, shared_address(partial), warp, warps);
}

#define DEFINE(T, TOKENS)                                                         \
  KERNEL __launch_bounds__(32 * MOST_WARPS, 2)                                    \
      stream_Blocks_##T##_##TOKENS(Tiles w, Operands io, const u32* columns) {    \
    product<T, TOKENS>(w, io, columns);                                           \
  }
DEFINE(f16, 8) DEFINE(bf16, 8) DEFINE(f16, 16) DEFINE(bf16, 16)
