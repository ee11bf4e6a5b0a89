// y = x W' for large batches and tiles of one size, on the skeleton of gemm.cuh.
//
//   a stage's weights   [strips][DEPTH][FIXED_BYTES]
//
// A stage has 128 bytes of each token: one tile's columns in 16 bits, or two tiles' in FP8 or int8.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "gemm.cuh"
#include "tiles/quantized.cuh"

template <class Format, class T> struct Operand;

// The tensor cores read these values themselves, which takes less power than passing them through registers.
template <class T> struct Operand<TwoFour, T> {
  using Sum = float;
  static constexpr u32 DEPTH = 1;
  u64 values;
  u32 places;

  INLINE void load(u32 band, u32 tile) {
    values = describe_weights(band, TwoFour::MATRIX_BYTES, TwoFour::HALF_BYTES);
    places = TwoFour::allowed(load_shared_u32(TwoFour::places_at(tile)));
  }

  template <int TOKENS> INLINE void multiply(float* sums, u64 x) const {
    sparse_wgmma_from_shared<T, TOKENS, 0>(sums, values, places, x);
    sparse_wgmma_from_shared<T, TOKENS, 1>(sums, values + 2 * TwoFour::MATRIX_BYTES / 16, places, x + 4);
  }
};

template <class Level, bool SPARSE, class T> struct Operand<Regular<Level, SPARSE>, T> {
  using Format = Regular<Level, SPARSE>;
  using Sum = std::conditional_t<std::is_same_v<Level, Int8>, int, float>;
  static constexpr u32 DEPTH = 2;
  typename Format::Bytes tiles[DEPTH];

  INLINE void load(u32, u32 tile) { tiles[0].load(tile), tiles[1].load(tile + Format::FIXED_BYTES); }

  template <int TOKENS> INLINE void multiply(Sum* sums, u64 x) const {
#pragma unroll
    for (int step = 0; step < (SPARSE ? 2 : 4); step++) {
      if constexpr (SPARSE) sparse_byte_wgmma<TOKENS>(sums, tiles[step].words, tiles[step].places, x + 4 * step);
      else dense_byte_wgmma<TOKENS>(sums, tiles[step / 2].words + step % 2 * 4, x + 2 * step);
    }
  }
};

template <class Format, int TOKENS> constexpr int LEVELS_OF = !Format::SCALED && TOKENS == 64 ? 2 : 1;

template <class Format, class T, class S>
INLINE void product(const Tiles& w, const Operands& io, const Schedule& s, const TensorMap& x, const TensorMap& y, const TensorMap& tiles) {
  using Weights = Operand<Format, T>;
  constexpr u32 DEPTH = Weights::DEPTH, STRIP_BYTES = DEPTH * Format::FIXED_BYTES, WEIGHT_BYTES = S::STRIPS * STRIP_BYTES;
  const u32 steps = div_ceil(w.per_strip, DEPTH * S::LEVELS);

  auto feed = [&](Block<S> block, u32 step) {
    prefetch_map(tiles), prefetch_map(x), prefetch_map(y);
    const u32 skipped = block.column * (S::STRIPS / 2);
    block.each_job(s, io, [&](u32, u32 first_strip, u32 first_token) {
      for (; step < steps; step += FEEDERS, block.advance(FEEDERS)) {
        const u32 full = block.full(block.stage);
        barrier_wait(block.empty(block.stage), block.parity ^ 1);
        barrier_arrive_expecting(full, S::LEVELS * (S::X_BYTES + WEIGHT_BYTES));
#pragma unroll
        for (u32 level = 0; level < S::LEVELS; level++) {
          const u32 to = block.weights(level) + skipped * STRIP_BYTES, tile = (step * S::LEVELS + level) * DEPTH;
          if (block.across == 1) copy_tile_box(to, tiles, first_strip, tile, full);
          else multicast_tile_box(to, tiles, first_strip + skipped, tile, full, BOTH_RANKS);
        }
        // The first weights are on their way while the kernel that writes x may still run.
        await_earlier_kernels();
#pragma unroll
        for (u32 level = 0; level < S::LEVELS; level++) block.fetch_x(x, first_token, (step * S::LEVELS + level) * TILE_COLS, level);
      }
      step -= steps;
    });
  };

  auto multiply = [&](Block<S> block, u32 group) {
    const u32 own_strip = threadIdx.x / 32;
    u32 turn = 0;
    block.each_job(s, io, [&](u32, u32 first_strip, u32 first_token) {
      const Output<T, Format::SCALED> output(w, io, first_strip + own_strip);
      if (Format::SCALED && std::is_same_v<typename Weights::Sum, float> && lane_id() < S::TOKENS / 32) prefetch_to_l1(s.scales.last + first_token + 32 * lane_id());
      typename Weights::Sum sums[S::TOKENS / 2] = {};
      // One fragment loads while the tensor cores work on the other, and is queued before they finish.
      auto take = [&](Weights (&weights)[S::LEVELS]) {
        barrier_wait(block.full(block.stage), block.parity);
#pragma unroll
        for (u32 level = 0; level < S::LEVELS; level++)
          weights[level].load(block.weights(level) + 4 * group * STRIP_BYTES, block.weights(level) + own_strip * STRIP_BYTES);
        wgmma_begin();
#pragma unroll
        for (u32 level = 0; level < S::LEVELS; level++) weights[level].template multiply<S::TOKENS>(sums, describe_x(block.x(block.stage, level)));
        block.queue_stage();
      };
      Weights even[S::LEVELS], odd[S::LEVELS];
      constexpr bool IS_INTEGER = std::is_same_v<typename Weights::Sum, int>;
      const bool has_chunks = IS_INTEGER && s.scales.template any_has_chunks<S::TOKENS>(first_token);
      pin(sums);
      for (u32 pair = 0; pair < steps / 2; pair++) {
        if (has_chunks && lane_id() <= S::TOKENS / 32) prefetch_to_l1(s.scales.ratios + size_t(pair) * s.scales.pitch + first_token + 32 * lane_id());
        take(even), take(odd);
        if constexpr (IS_INTEGER) {
          static_assert(2 * DEPTH * TILE_COLS == CHUNK_COLS);
          if (!has_chunks || 2 * pair + 2 == steps) continue;
          block.finish_stages();
          pin(sums), s.scales.template rescale<S::TOKENS, 1>(sums, pair, first_token), pin(sums);
        }
      }
      if (steps % 2) take(even);
      block.finish_stages();
      pin(sums);
      store_band<S, Format::SCALED>(sums, output, s, y, block.chunks(group), turn, first_token);
    });
  };
  run_roles<S>(s, (WEIGHT_BYTES + 1023) & ~1023u, feed, multiply);
}

#define DEFINE_SHAPES(FORMAT, T)                                                                      \
  DEFINE_GEMM(FORMAT, T, 1, 64, 1) DEFINE_GEMM(FORMAT, T, 2, 128, 2) DEFINE_GEMM(FORMAT, T, 2, 192, 2) \
  DEFINE_GEMM(FORMAT, T, 2, 256, FORMAT::HALF_EMPTY ? 1 : 2)
// Three warpgroups have too few registers for dense fragments.
#define DEFINE_SPARSE(FORMAT, T) DEFINE_SHAPES(FORMAT, T) DEFINE_GEMM(FORMAT, T, 3, 128, 2)
#define DEFINE(T) \
  DEFINE_SPARSE(TwoFour, T) DEFINE_SPARSE(TwoFourFp8, T) DEFINE_SHAPES(DenseFp8, T) DEFINE_SPARSE(TwoFourInt8, T) DEFINE_SHAPES(DenseInt8, T)
DEFINE(f16) DEFINE(bf16)
#endif
