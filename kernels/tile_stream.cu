// y = x W' for unstructured tiles and few tokens, where decoding binds and nothing else may cost.
//
//   a strip   [ warp 0: tile, tile, ... ][ warp 1: tile, tile, ... ] ...      one block
//
// Each warp walks its tiles as tiles/walk.cuh does, and x goes from global memory straight into registers.
#include "mma.cuh"
#include "tiles/formats.cuh"
#include "tiles/walk.cuh"

constexpr u32 MOST_WARPS = 16;

// Each lane loads eight adjacent columns of x.
template <class T, int GROUPS> INLINE void multiply(float (&sums)[GROUPS][4], Walk<Bitmap>& walk, const Tiles& w, const Operands& io) {
  const u32 lane = lane_id();
  const uint4* x[GROUPS];
#pragma unroll
  for (int group = 0; group < GROUPS; group++)
    x[group] = static_cast<const uint4*>(io.x) + size_t(min(8 * group + lane / 4, io.tokens - 1)) * io.stride / 8 + lane % 4;
  await_earlier_kernels();
  walk.each_tile(w, io.stride / TILE_COLS, [&](u32 first, u32 index, u32 address, u32 size, bool may_overhang) {
    uint4 inputs[GROUPS][2];
#pragma unroll
    for (int i = 0; i < 2 * GROUPS; i++) {
      const u32 piece = 8 * (first + index) + 4 * (i % 2);
      inputs[i / 2][i % 2] = may_overhang && 8 * (piece + lane % 4) >= io.stride ? uint4{} : x[i / 2][piece];
    }
    DenseFragment f;
    Bitmap::decode(f, address, size, 0);
#pragma unroll
    for (int i = 0; i < 4 * GROUPS; i++) {
      const uint4 v = inputs[i % GROUPS][i / GROUPS / 2];
      const u32 step = i / GROUPS, b[2] = {step % 2 ? v.z : v.x, step % 2 ? v.w : v.y};
      dense_mma<T>(sums[i % GROUPS], f.a + 4 * step, b);
    }
  });
}

// One token needs no fragment, so the cost follows the non-zeros: each lane multiplies its own by
// their inputs, and adds them up in the scratch, as [fragment row][lane].
template <class T> INLINE void multiply(float (&sums)[1][4], Walk<Scatter>& walk, const Tiles& w, const Operands& io) {
  const u32 lane = lane_id(), own = walk.scratch + 4 * lane;
  auto pair_of_x = [&](u32 tile) { return tile * TILE_COLS + 2 * lane < io.stride ? static_cast<const u32*>(io.x)[32 * tile + lane] : 0; };
  await_earlier_kernels();
  u32 next_pair = pair_of_x(walk.run.begin);
  walk.each_tile(w, w.per_strip, [&](u32 first, u32 index, u32 address, u32 size, bool) {
    const u32 groups = Scatter::groups_in(size), pair = next_pair;
    next_pair = pair_of_x(first + index + 1);
    auto add_group = [&](u32 at) {
      const Scatter::Group group(address, groups, at);
      float inputs[4];
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const u32 both = __shfl_sync(ALL_LANES, pair, Scatter::column_of(group.places[i]) / 2);
        inputs[i] = widened<T>(group.places[i] % 2 ? both >> 16 : both);
      }
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const u32 sum = own + 128 * Scatter::row_of(group.places[i]);
        store_shared_u32(sum, __float_as_uint(fmaf(widened<T>(group.values[i]), inputs[i], __uint_as_float(load_shared_u32(sum)))));
      }
    };
    add_group(lane);
#pragma unroll 1
    for (u32 done = 32; done < groups; done += 32) add_group(done + lane);
  });
  __syncwarp();
#pragma unroll
  for (int half = 0; half < 2; half++) {
    u32 parts[8];
    const u32 at = walk.scratch + (8 * half + lane / 4) * 128 + lane % 4 * 32;
    load_shared_quad(parts, at), load_shared_quad(parts + 4, at + 16);
    for (u32 part : parts) sums[0][2 * half] += __uint_as_float(part);
    sums[0][2 * half] = warp_sum(sums[0][2 * half], 4);
  }
}

template <class Format, class T, int GROUPS> INLINE void product(const Tiles& w, const Operands& io) {
  extern __shared__ __align__(16) u8 memory[];
  __shared__ u64 barriers[2 * MOST_WARPS];
  const u32 warp = __shfl_sync(ALL_LANES, threadIdx.y, 0), warps = blockDim.y;
  admit_next_kernel();
  Walk<Format> walk(w, blockIdx.x, Run(w, Format::STAGE_TILES, warp, warps), shared_address(memory), barriers, warp);
  float sums[GROUPS][4] = {};
  multiply<T>(sums, walk, w, io);
  __syncthreads();
  join_slices(sums, Output<T>(w, io, blockIdx.x), 0, shared_address(memory), warp, warps);
}

#define DEFINE_ONE(FORMAT, T, TOKENS)                                                                  \
  KERNEL __launch_bounds__(32 * MOST_WARPS, 2) stream_##FORMAT##_##T##_##TOKENS(Tiles w, Operands io) { \
    product<FORMAT, T, (TOKENS + 7) / 8>(w, io);                                                       \
  }
#define DEFINE(T) DEFINE_ONE(Bitmap, T, 8) DEFINE_ONE(Bitmap, T, 16) DEFINE_ONE(Scatter, T, 1)
DEFINE(f16) DEFINE(bf16)
