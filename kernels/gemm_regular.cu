// y = x W' for large batches and tiles of one size, on the skeleton of gemm.cuh.
//
//   a stage's weights   [strips][DEPTH][FIXED_BYTES]
//
// A stage has 128 bytes of each token: one tile's columns in 16 bits, or two tiles' in FP8.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "gemm.cuh"
#include "tiles/quantized.cuh"

// A tile outside the matrix arrives as zeros, which the instruction does not allow of places.
INLINE u32 allowed(u32 places) { return places ? places : 0x44444444; }

template <class Format, class T> struct Operand;

// The tensor cores read these values themselves, which takes less power than passing them through registers.
template <class T> struct Operand<TwoFour, T> {
  static constexpr bool IS_FP8 = false;
  static constexpr u32 DEPTH = 1;
  u64 values;
  u32 places;

  INLINE void load(u32 band, u32 tile) {
    values = describe_weights(band, TwoFour::MATRIX_BYTES, TwoFour::HALF_BYTES);
    places = allowed(load_shared_u32(TwoFour::places_at(tile)));
  }

  template <int TOKENS> INLINE void multiply(float* sums, u64 x) const {
    sparse_wgmma_from_shared<T, TOKENS, 0>(sums, values, places, x);
    sparse_wgmma_from_shared<T, TOKENS, 1>(sums, values + 2 * TwoFour::MATRIX_BYTES / 16, places, x + 4);
  }
};

// FP8 tiles lie as the 16-bit instructions want them, which serves few tokens. Here each lane keeps its own
// bytes, and fp8_inputs.cu moves the columns of x to meet them.
template <bool SPARSE, class T> struct Operand<Regular<Fp8, SPARSE>, T> {
  using Format = Regular<Fp8, SPARSE>;
  static constexpr bool IS_FP8 = true;
  static constexpr u32 DEPTH = 2, WORDS = Format::WORDS;
  u32 a[DEPTH * WORDS], places[DEPTH];

  // Lane 4g + t places the eight groups of columns 32(t / 2).. in row(g, t % 2), in the order 0, 4, 1, 5, ...
  static INLINE u32 interleaved_places(u32 tile) {
    const uint2 stored = load_shared_pair(tile + Format::PLACES + lane_id() / 2 * 8);
    const u32 both = __byte_perm(stored.x, stored.y, lane_id() % 2 ? 0x7362 : 0x5140);
    const u32 swapped = (both ^ both >> 4) & 0x00f000f0;
    return allowed(both ^ swapped ^ swapped << 4);
  }

  INLINE void load(u32, u32 tile) {
#pragma unroll
    for (int level = 0; level < DEPTH; level++, tile += Format::FIXED_BYTES) {
      u32 words[WORDS];
#pragma unroll
      for (int plane = 0; plane < WORDS / 4; plane++) load_shared_quad(words + 4 * plane, tile + 512 * plane + 16 * lane_id());
#pragma unroll
      for (int i = 0; i < WORDS; i++) a[level * WORDS + i] = __byte_perm(words[i & ~1], words[i | 1], i % 2 ? 0x7531 : 0x6420);
      if constexpr (SPARSE) places[level] = interleaved_places(tile);
    }
  }

  template <int TOKENS> INLINE void multiply(float* sums, u64 x) const {
#pragma unroll
    for (int step = 0; step < DEPTH * WORDS / 4; step++) {
      if constexpr (SPARSE) sparse_wgmma_fp8<TOKENS>(sums, a + 4 * step, places[step], x + 4 * step);
      else dense_wgmma_fp8<TOKENS>(sums, a + 4 * step, x + 2 * step);
    }
  }
};

template <class Format, class T, class S>
INLINE void product(const Tiles& w, const Operands& io, const Schedule& s, const TensorMap& x, const TensorMap& y, const TensorMap& tiles) {
  using Weights = Operand<Format, T>;
  constexpr u32 DEPTH = Weights::DEPTH, STRIP_BYTES = DEPTH * Format::FIXED_BYTES, WEIGHT_BYTES = S::STRIPS * STRIP_BYTES;
  const u32 steps = div_ceil(w.per_strip, DEPTH);

  auto feed = [&](Block<S> block, u32 step) {
    prefetch_map(tiles), prefetch_map(x), prefetch_map(y);
    const u32 skipped = block.column * (S::STRIPS / 2);
    block.each_job(s, io, [&](u32, u32 first_strip, u32 first_token) {
      for (; step < steps; step += FEEDERS, block.advance(FEEDERS)) {
        const u32 full = block.full(block.stage), to = block.weights() + skipped * STRIP_BYTES;
        barrier_wait(block.empty(block.stage), block.parity ^ 1);
        barrier_arrive_expecting(full, S::X_BYTES + WEIGHT_BYTES);
        if (block.across == 1) copy_tile_box(to, tiles, first_strip, step * DEPTH, full);
        else multicast_tile_box(to, tiles, first_strip + skipped, step * DEPTH, full, BOTH_RANKS);
        // The first weights are on their way while the kernel that writes x may still run.
        await_earlier_kernels();
        block.fetch_x(x, first_token, step * TILE_COLS);
      }
      step -= steps;
    });
  };

  auto multiply = [&](Block<S> block, u32 group) {
    const u32 own_strip = threadIdx.x / 32;
    u32 turn = 0;
    block.each_job(s, io, [&](u32, u32 first_strip, u32 first_token) {
      const Output<T, Format::SCALED> output(w, io, first_strip + own_strip);
      if (Weights::IS_FP8 && lane_id() < S::TOKENS / 32) prefetch_to_l1(s.token_scales + first_token + 32 * lane_id());
      float sums[S::TOKENS / 2] = {};
      // One fragment loads while the tensor cores work on the other, and is queued before they finish.
      auto take = [&](Weights& weights) {
        barrier_wait(block.full(block.stage), block.parity);
        weights.load(block.weights() + 4 * group * STRIP_BYTES, block.weights() + own_strip * STRIP_BYTES);
        wgmma_begin();
        weights.template multiply<S::TOKENS>(sums, describe_x(block.x(block.stage)));
        block.queue_stage();
      };
      Weights even, odd;
      pin(sums);
      for (u32 left = steps; left > 1; left -= 2) take(even), take(odd);
      if (steps % 2) take(even);
      block.finish_stages();
      pin(sums);
      store_band<S, Weights::IS_FP8>(sums, output, s, y, block.chunks(group), turn, first_token);
    });
  };
  run_roles<S>(s, (WEIGHT_BYTES + 1023) & ~1023u, feed, multiply);
}

#define DEFINE_SHAPES(FORMAT, T)                                                                      \
  DEFINE_GEMM(FORMAT, T, 1, 64, 1) DEFINE_GEMM(FORMAT, T, 2, 128, 2) DEFINE_GEMM(FORMAT, T, 2, 192, 2) \
  DEFINE_GEMM(FORMAT, T, 2, 256, FORMAT::HALF_EMPTY ? 1 : 2)
// Three warpgroups have too few registers for dense fragments.
#define DEFINE_SPARSE(FORMAT, T) DEFINE_SHAPES(FORMAT, T) DEFINE_GEMM(FORMAT, T, 3, 128, 2)
#define DEFINE(T) DEFINE_SPARSE(TwoFour, T) DEFINE_SPARSE(TwoFourFp8, T) DEFINE_SHAPES(DenseFp8, T)
DEFINE(f16) DEFINE(bf16)
#endif
