// y = x W' for unstructured tiles and few tokens, where decoding binds and nothing else may cost.
//
//   a strip   [ warp 0: tile, tile, ... ][ warp 1: tile, tile, ... ] ...      one block
//
// Each warp walks its tiles as tiles/walk.cuh does, and x goes from global memory straight into registers.
#include "mma.cuh"
#include "tiles/formats.cuh"
#include "tiles/quantized.cuh"
#include "tiles/walk.cuh"

constexpr u32 MOST_WARPS = 16;

// Each lane loads eight adjacent columns of x.
template <class T, bool SCALES_INPUTS, class Format, int GROUPS>
INLINE void multiply(float (&sums)[GROUPS][4], Walk<Format>& walk, const Tiles& w, const Operands& io) {
  const u32 lane = lane_id();
  const uint4* x[GROUPS];
#pragma unroll
  for (int group = 0; group < GROUPS; group++)
    x[group] = static_cast<const uint4*>(io.x) + size_t(min(8 * group + lane / 4, io.tokens - 1)) * io.stride / 8 + lane % 4;
  await_earlier_kernels();
  walk.each_tile(w, io.stride / TILE_COLS, [&](u32 first, u32 index, u32 address, u32 size, bool may_overhang) {
    constexpr bool IS_EXACT = std::is_same_v<Format, Bitmap>;
    if (!IS_EXACT && size == 0) return;
    uint4 inputs[GROUPS][2];
#pragma unroll
    for (int i = 0; i < 2 * GROUPS; i++) {
      // Apart from the stage's start, the offset is a constant.
      const u32 piece = 8 * index + 4 * (i % 2);
      auto from = [&](const uint4* row) { return (row + 8 * size_t(first))[piece]; };
      uint4& own = inputs[i / 2][i % 2];
      if (may_overhang && 8 * (8 * first + piece + lane % 4) >= io.stride) own = {};
      else own = SCALES_INPUTS ? scaled<T>(from(x[i / 2]), from(static_cast<const uint4*>(io.input_scales) + lane % 4)) : from(x[i / 2]);
    }
    DenseFragment f;
    if constexpr (IS_EXACT) Bitmap::decode(f, address, size, 0);
    else Format::template gather<T>(f, address);
#pragma unroll
    for (int i = 0; i < 4 * GROUPS; i++) {
      const uint4 v = inputs[i % GROUPS][i / GROUPS / 2];
      const u32 step = i / GROUPS, b[2] = {step % 2 ? v.z : v.x, step % 2 ? v.w : v.y};
      dense_mma<T>(sums[i % GROUPS], f.a + 4 * step, b);
    }
  });
}

// One token needs no fragment, so the cost follows the non-zeros: each lane multiplies its own by their inputs, and adds
// them up in the scratch, as [fragment row][lane]. A stage's inputs wait at `x`, where no two share a bank.
template <class T> INLINE void multiply(float (&sums)[1][4], Walk<Scatter>& walk, const Tiles& w, const Operands& io, u32 x) {
  const u32 lane = lane_id();
  auto inputs_from = [&](u32 tile) { return tile * TILE_COLS + 8 * lane < io.stride ? static_cast<const uint4*>(io.x)[8 * tile + lane] : uint4{}; };
  await_earlier_kernels();
  uint4 next = inputs_from(walk.run.begin);
  walk.each_tile(w, w.per_strip, [&](u32 first, u32 index, u32 address, u32 size, bool) {
    if (index == 0) {
      store_shared_floats(x + 16 * lane, reinterpret_cast<const float*>(&next));
      next = inputs_from(first + Scatter::STAGE_TILES);
      __syncwarp();
    }
    const u32 groups = Scatter::groups_in(size);
    auto add_group = [&](u32 at) {
      const Scatter::Group group(address, groups, at);
      // Twice a place, without its swizzle, is the offset of its input in the low bits and of its sums in the high ones.
      constexpr u32 SWIZZLES = 0x38 | 0x38 << 10 | 0x38 << 20;
      const u32 three = group.places[0] ^ (group.places[0] >> 3 & SWIZZLES), last = group.places[3] ^ (group.places[3] >> 3 & SWIZZLES);
      const u32 offsets[4] = {three << 1, three >> 9, three >> 19, last << 1};
      float inputs[4];
#pragma unroll
      for (int i = 0; i < 4; i++) inputs[i] = widened<T>(load_shared_u16(x + 128 * index + (offsets[i] & 0x7e)));
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const u32 sum = walk.scratch + (offsets[i] & 0x780 | 4 * lane);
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
  constexpr u32 X_BYTES = std::is_same_v<Format, Scatter> ? 2 * Scatter::STAGE_TILES * TILE_COLS : 0;
  const u32 base = held(shared_address(memory));
  Walk<Format> walk(w, blockIdx.x, Run(w, Format::STAGE_TILES, warp, warps), base + warps * X_BYTES, barriers, warp);
  Output<T, Format::SCALED>::prefetch(w, io, blockIdx.x, warp == 0);
  float sums[GROUPS][4] = {};
  if constexpr (X_BYTES) multiply<T>(sums, walk, w, io, base + warp * X_BYTES);
  else if (!std::is_same_v<Format, Bitmap> && io.input_scales) multiply<T, true>(sums, walk, w, io);
  else multiply<T, false>(sums, walk, w, io);
  __syncthreads();
  join_slices(sums, Output<T, Format::SCALED>(w, io, blockIdx.x), 0, base, warp, warps);
}

#define DEFINE_ONE(FORMAT, T, TOKENS)                                                                  \
  KERNEL __launch_bounds__(32 * MOST_WARPS, 2) stream_##FORMAT##_##T##_##TOKENS(Tiles w, Operands io) { \
    product<FORMAT, T, (TOKENS + 7) / 8>(w, io);                                                       \
  }
#define DEFINE_SIZES(FORMAT, T) DEFINE_ONE(FORMAT, T, 8) DEFINE_ONE(FORMAT, T, 16)
#define DEFINE(T) DEFINE_SIZES(Bitmap, T) DEFINE_SIZES(BitmapInt8, T) DEFINE_SIZES(BitmapInt4, T) DEFINE_SIZES(BitmapFp8, T) DEFINE_ONE(Scatter, T, 1)
DEFINE(f16) DEFINE(bf16)
