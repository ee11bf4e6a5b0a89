// y = x W' in whole numbers, for regular int8 tiles and many tokens, on the warp-level instructions of sm_80 and later.
//
//   a block               64 tokens   64 tokens        a stage of the ring in shared memory:
//              4 strips  [ warp 0  ] [ warp 2  ]         x      [128 tokens][64 bytes], swizzled by pairs of tokens
//              4 strips  [ warp 1  ] [ warp 3  ]         tiles  [8 strips][FIXED_BYTES]
//
// x comes from rounded_inputs.cu, and its stride counts two bytes as one.
#include "jobs.cuh"
#include "rounded_inputs.cuh"
#include "tiles/quantized.cuh"

constexpr u32 STAGES = 3, THREADS = 128, STRIPS = 8, TOKENS = 128, X_BYTES = TOKENS * TILE_COLS;
constexpr int OWN_STRIPS = STRIPS / 2, OWN_TOKENS = TOKENS / 2;

// Takes a whole tile.
template <bool SPARSE> INLINE void integer_mma(int* c, const u32* a, const u32* b, u32 places) {
  if constexpr (SPARSE) {
    asm("mma.sp::ordered_metadata.sync.aligned.m16n8k64.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9,%10,%11},"
        "{%0,%1,%2,%3}, %12, 0;"
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(b[2]), "r"(b[3]), "r"(places));
  } else {
#pragma unroll
    for (int half = 0; half < 2; half++, a += 4, b += 2)
      asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
          : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
          : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  }
}

template <class Format, class T> INLINE void product(const Tiles& w, const Operands& io, const Jobs& jobs, const TokenScales& scales) {
  constexpr u32 TILE = Format::FIXED_BYTES, STAGE_BYTES = X_BYTES + STRIPS * TILE;
  extern __shared__ __align__(128) u8 memory[];
  const u32 lane = lane_id(), warp = threadIdx.x / 32, base = shared_address(memory);
  const uint2 job = jobs.row_and_first_token(blockIdx.x, jobs.columns * TOKENS);
  const u32 first_strip = job.x * STRIPS, own_strip = warp % 2 * OWN_STRIPS, own_token = warp / 2 * OWN_TOKENS;
  auto x_piece = [](u32 token, u32 piece) { return token * 64 + (piece ^ token / 2 % 4) * 16; };

  // Strips and tokens past the last repeat it.
  const uint4* tiles = w.data + size_t(min(first_strip + threadIdx.x / 16, w.strips - 1)) * w.per_strip * (TILE / 16) + threadIdx.x % 16;
  const uint4* x = static_cast<const uint4*>(io.x);
  auto fetch = [&](u32 tile, u32 stage) {
    if (tile < w.per_strip) {
#pragma unroll
      for (u32 i = 0; i < TILE / 16; i += 16)
        if (i + 16 <= TILE / 16 || i + threadIdx.x % 16 < TILE / 16)
          copy_async(stage + X_BYTES + threadIdx.x / 16 * TILE + 16 * (i + threadIdx.x % 16), tiles + tile * (TILE / 16) + i);
      const u32 piece = 4 * tile + threadIdx.x % 4, stride = io.stride / 8;
#pragma unroll
      for (u32 i = 0; i < TOKENS; i += THREADS / 4) {
        const u32 token = i + threadIdx.x / 4;
        copy_async_or_zero(stage + x_piece(token, piece % 4), x + size_t(min(job.y + token, io.tokens - 1)) * stride + min(piece, stride - 1), piece < stride);
      }
    }
    commit_copies();
  };

  for (u32 tile = 0; tile < STAGES - 1; tile++) fetch(tile, base + tile * STAGE_BYTES);
  const bool has_chunks = scales.any_has_chunks<OWN_TOKENS>(job.y + own_token);
  int sums[OWN_STRIPS][OWN_TOKENS / 2] = {};
  for (u32 tile = 0, stage = base, free = base + (STAGES - 1) * STAGE_BYTES; tile < w.per_strip; tile++) {
    constexpr u32 CHUNK_TILES = CHUNK_COLS / TILE_COLS;
    if (has_chunks && tile > 0 && tile % CHUNK_TILES == 0) scales.rescale<OWN_TOKENS, OWN_STRIPS>(sums[0], tile / CHUNK_TILES - 1, job.y + own_token);
    await_copies<STAGES - 2>();
    __syncthreads();
    fetch(tile + STAGES - 1, free);
    typename Format::Bytes a[OWN_STRIPS];
#pragma unroll
    for (int s = 0; s < OWN_STRIPS; s++) a[s].load(stage + X_BYTES + (own_strip + s) * TILE);
#pragma unroll
    for (int group = 0; group < OWN_TOKENS / 8; group++) {
      u32 b[4];
      load_matrices(b, stage + x_piece(own_token + 8 * group + lane % 8, lane / 8));
#pragma unroll
      for (int s = 0; s < OWN_STRIPS; s++) integer_mma<Format::HALF_EMPTY>(sums[s] + 4 * group, a[s].words, b, a[s].places);
    }
    free = stage, stage = stage == base + (STAGES - 1) * STAGE_BYTES ? base : stage + STAGE_BYTES;
  }

#pragma unroll
  for (int s = 0; s < OWN_STRIPS; s++) {
    float totals[OWN_TOKENS / 2];
#pragma unroll
    for (int i = 0; i < OWN_TOKENS / 2; i++) {
      const float2 both = scales.of_lane(job.y + own_token + i / 4 * 8);
      totals[i] = sums[s][i] * (i % 2 ? both.y : both.x);
    }
    Output<T, true>(w, io, first_strip + own_strip + s).template store_groups<OWN_TOKENS / 8>(totals, job.y + own_token);
  }
}

#define DEFINE(FORMAT, T)                                                                                                     \
  KERNEL __launch_bounds__(THREADS, 2) integers_##FORMAT##_##T##_128(Tiles w, Operands io, Jobs jobs, TokenScales scales) { \
    product<FORMAT, T>(w, io, jobs, scales);                                                                                  \
  }
DEFINE(DenseInt8, f16) DEFINE(DenseInt8, bf16) DEFINE(TwoFourInt8, f16) DEFINE(TwoFourInt8, bf16)
