// What all layouts for the tensor cores share: the matrix is cut into tiles of 16 outputs x 64 inputs.
//
//            inputs ->
//   strip 0  [tile 0][tile 1][tile 2] ...     tiles lie in this order, each at a multiple of 16 bytes
//   strip 1  [tile n][ ...                    table[i] says where tile i starts; one more entry ends the last
//
// A format turns one tile in shared memory into a `Fragment`: the registers that the tensor
// cores take as their A operand. A dense fragment is four 16 x 16 steps of four registers:
//
//   register 4s + r of lane 4g + t  =  row(g, r % 2), columns 16s + 8(r / 2) + 2t and the next
//
// `row` shuffles a strip's rows so that one transposition leaves each lane four adjacent outputs.
// A format whose RUN is 8 shuffles the columns too: a lane holds eight adjacent ones and not two,
// so that it can fetch their inputs with one load. Kernels that read x by `ldmatrix` or `wgmma` then
// need it shuffled alike, which rows.cu does.
#pragma once
#include "../row_bitmap.cuh"
#include "../shared_memory.cuh"

constexpr u32 TILE_ROWS = 16, TILE_COLS = 64;
constexpr u32 MAX_TILE_BYTES = 3344;  // a full tile, scattered

struct Tiles {
  const uint4* data;
  const u32* table;
  u32 rows, cols, strips, per_strip;
  u32 capacity;  // bytes of the largest tile
  u32 group_tiles;  // by input, where the table holds int4's scales: how many tiles share those
  const float* row_scales;  // of 8-bit levels, for whole strips
};
SHARED_LAYOUT(Tiles, 48, AT(data, 0) && AT(table, 8) && AT(rows, 16) && AT(cols, 20) && AT(strips, 24) && AT(per_strip, 28) && AT(capacity, 32) && AT(group_tiles, 36) && AT(row_scales, 40))

struct Operands {
  const void* x;     // [tokens][stride], 16-byte aligned, zero from `cols` to `stride`
  const void* bias;  // or null
  void* y;           // [tokens][rows]
  u32 tokens, stride;
  const void* input_scales;  // [stride], or null. Only the plans that `scales_inputs` take any.
};
SHARED_LAYOUT(Operands, 40, AT(x, 0) && AT(bias, 8) && AT(y, 16) && AT(tokens, 24) && AT(stride, 28) && AT(input_scales, 32))

// Where a tile lies, in units of 16 bytes, and what its format needs to know besides.
struct Extent {
  u32 start, size, note;
};

// The table's entry for a tile, and the one after it.
INLINE uint2 table_entries(const Tiles& w, u32 tile) { return {__ldg(w.table + tile), __ldg(w.table + tile + 1)}; }

template <class Format> INLINE Extent extent_of(const Tiles& w, u32 tile) {
  if constexpr (Format::FIXED_BYTES) return {tile * (Format::FIXED_BYTES / 16), Format::FIXED_BYTES / 16, 0};
  else return Format::extent(table_entries(w, tile));
}

INLINE u32 strip_row(u32 lane, u32 half) { return lane / 8 * 4 + half * 2 + lane / 4 % 2; }

// The output of a lane's sums. UNIT is 0, except in by_input.cuh, where it counts the outputs in two bytes.
template <u32 UNIT> INLINE u32 row_of_sums(u32 strip, u32 half) {
  if (UNIT == 4) return strip / 2 * 32 + lane_id() / 4 * 4 + strip % 2 * 2 + half;
  return strip * TILE_ROWS + (UNIT == 2 ? lane_id() / 4 * 2 + half : strip_row(lane_id(), half));
}

// Unlike __byte_perm, this does not mask its selector first.
INLINE u32 pick_bytes(u32 low, u32 high, u32 selector) {
  u32 picked;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(low), "r"(high), "r"(selector));
  return picked;
}

struct DenseFragment {
  u32 a[16];

  static INLINE u32 column(u32 lane, u32 index, u32 run) {
    const u32 own = index / 2 * 2;
    return own / run * 4 * run + lane % 4 * run + own % run;
  }

  // The lane's register `index`, in the dense order above.
  INLINE u32 dense(u32 index) const { return a[index]; }
};

// One tile of the matrix that is being packed.
struct TileSource {
  RowBitmap matrix;
  u32 row, column, run;

  INLINE u32 at(u32 r, u32 c) const { return matrix.at<u16>(row + r, column + c); }

  // Half `slot % 2` of register `slot / 2` of a lane's dense fragment.
  INLINE u32 slot(u32 lane, u32 slot) const {
    return at(strip_row(lane, slot / 2 % 2), DenseFragment::column(lane, slot / 2, run) + slot % 2);
  }
};

template <class T, bool SCALED = false, u32 UNIT = 0> struct Output {
  T* y;
  u32 rows, tokens, first_row;
  float bias[2], scale[2];

  INLINE Output(const Tiles& w, const Operands& io, u32 strip)
      : y(static_cast<T*>(io.y)), rows(w.rows), tokens(io.tokens), first_row(UNIT == 4 ? strip / 2 * 32 + strip % 2 * 2 : strip * TILE_ROWS) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const u32 row = row_of_sums<UNIT>(strip, half);
      bias[half] = io.bias && row < rows ? float(static_cast<const T*>(io.bias)[row]) : 0;
      scale[half] = SCALED && row < rows ? __ldg(w.row_scales + row) : 1;
    }
  }

  // For a kernel that has no registers for the bias and the scales until its end.
  static INLINE void prefetch(const Tiles& w, const Operands& io, u32 strip, bool is_wanted) {
    if (!is_wanted || lane_id() >= TILE_ROWS || strip * TILE_ROWS + lane_id() >= w.rows) return;
    if (io.bias) prefetch_line(static_cast<const T*>(io.bias) + strip * TILE_ROWS + lane_id());
    if (SCALED) prefetch_line(w.row_scales + strip * TILE_ROWS + lane_id());
  }

  // From the warp's sums for the strip and eight tokens, to two pairs of outputs of token `lane / 4`. The
  // second starts GAP after the first.
  static constexpr u32 GAP = UNIT == 4 ? 4 : 2;
  INLINE uint2 transposed(const float* sums, float2 token_scales = {1, 1}) const {
    u32 words[2];
#pragma unroll
    for (int half = 0; half < 2; half++) {
      u32 pair;
      const float low = sums[2 * half] * token_scales.x * scale[half] + bias[half];
      const float high = sums[2 * half + 1] * token_scales.y * scale[half] + bias[half];
      if constexpr (is_bf16<T>) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
      else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
      asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(words[half]) : "r"(pair));
    }
    if (UNIT) return {__byte_perm(words[0], words[1], 0x5410), __byte_perm(words[0], words[1], 0x7632)};
    return {words[0], words[1]};
  }

  // Of the first `count` groups of eight tokens.
  template <int GROUPS> INLINE void store_groups(const float* sums, u32 first_token, u32 count = GROUPS) const {
    const u32 token = first_token + lane_id() / 4, row = first_row + lane_id() % 4 * 2 * GAP;
    const int left = row < rows ? min(int(tokens - token), int(8 * count)) : 0;
    auto each_group = [&](auto write) {
      T* to = y + size_t(token) * rows + row;
#pragma unroll
      for (int group = 0; group < GROUPS; group++, to += 8 * size_t(rows)) {
        const uint2 outputs = transposed(sums + 4 * group);
        if (8 * group < left) write(to, outputs);
      }
    };
    if (rows % (2 * GAP) == 0)
      return each_group([](T* to, uint2 outputs) {
        if (GAP == 2) *reinterpret_cast<uint2*>(to) = outputs;
        else reinterpret_cast<u32*>(to)[0] = outputs.x, reinterpret_cast<u32*>(to)[2] = outputs.y;
      });
    each_group([&](T* to, uint2 outputs) {
#pragma unroll
      for (int i = 0; i < 4; i++)
        if (const u32 at = i / 2 * GAP + i % 2; row + at < rows) reinterpret_cast<u16*>(to)[at] = (i < 2 ? outputs.x : outputs.y) >> i % 2 * 16;
    });
  }

  INLINE void store(const float* sums, u32 first_token) const { store_groups<1>(sums, first_token); }
};

// What a format need not say.
struct FormatDefaults {
  using Fragment = DenseFragment;
  static constexpr bool HALF_EMPTY = false;  // whether it feeds the sparse tensor cores
  static constexpr bool SCALED = false;      // whether each row's sums take a scale
  static constexpr u32 RUN = 2;              // how many adjacent columns a lane holds
  static constexpr u32 UNIT = 0;             // as `row_of_sums` takes it
  static constexpr u32 FIXED_BYTES = 0;       // the size of every tile, if they are all alike
  static constexpr bool HAS_GAPS = false;    // whether many tiles are empty
  static constexpr u32 STAGE_TILES = 2;      // how many tiles a warp fetches at once for itself
  static constexpr u32 SCRATCH_BYTES = 0;    // zeroed shared memory that each warp needs

  static INLINE Extent extent(uint2 entries) { return {entries.x, entries.y - entries.x, entries.y - entries.x}; }

  // Whether the tile has weights in its columns 16 step to 16 step + 15.
  static INLINE bool has_step(u32 note, u32 step) { return true; }
};

template <class Format> INLINE void clear_scratch(u32 scratch) {
  const float zeros[4] = {};
  for (u32 at = 16 * lane_id(); at + 1 <= Format::SCRATCH_BYTES; at += 512) store_shared_floats(scratch + at, zeros);
  __syncwarp();
}
