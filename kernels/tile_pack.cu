// Moves 16-bit weights into the tile formats that tiles/ pictures, and any weights out of them.
//
//   row bitmap  --survey-->  a summary of each tile  --(host: format, table)-->  --pack-->  tiles  --expand-->  dense
#include "tiles/formats.cuh"
#include "tiles/quantized.cuh"

constexpr u32 WARPS = 8;

// One thread a tile. Bits 0..3: the steps in use; bit 4: some group of four holds over two; from bit 5: non-zeros.
KERNEL survey(RowBitmap m, Tiles w, u16* summaries) {
  const size_t tile = thread_index();
  if (tile >= size_t(w.strips) * w.per_strip) return;
  const u32 column = tile % w.per_strip * TILE_COLS;
  u32 count = 0, steps = 0, crowded = 0;
  for (u32 row = 0; row < TILE_ROWS; row++) {
    const Span span = m.span(tile / w.per_strip * TILE_ROWS + row, column / SPAN);
    for (u32 half = 0; half < 2; half++) {
      const u32 bits = span.bits_from(column % SPAN + 32 * half), pairs = bits - (bits >> 1 & 0x55555555);
      count += __popc(bits);
      steps |= (u32((bits & 0xffff) != 0) | u32(bits >> 16 != 0) << 1) << 2 * half;
      crowded |= ((pairs & 0x33333333) + (pairs >> 2 & 0x33333333) + 0x11111111) & 0x44444444;
    }
  }
  summaries[tile] = count << 5 | (crowded != 0) << 4 | steps;
}

// One warp a tile.
template <class Format> INLINE void pack(const RowBitmap& m, const Tiles& w, uint4* data) {
  __shared__ uint4 staged[WARPS][MAX_TILE_BYTES / 16];
  const u32 tile = thread_index() / 32;
  if (tile >= w.strips * w.per_strip) return;
  uint4* own = staged[threadIdx.x / 32];
  const Extent extent = extent_of<Format>(w, tile);
  for (u32 i = lane_id(); i < extent.size; i += 32) own[i] = {};
  __syncwarp();
  const TileSource source = {m, tile / w.per_strip * TILE_ROWS, tile % w.per_strip * TILE_COLS, Format::RUN};
  Format::encode(source, shared_address(own), extent.note);
  __syncwarp();
  for (u32 i = lane_id(); i < extent.size; i += 32) data[extent.start + i] = own[i];
}

// One warp a tile. `stride` is a multiple of 8.
template <class Format, class T = void> INLINE void expand(const Tiles& w, u16* dense, u32 stride) {
  constexpr u32 ROW_WORDS = TILE_COLS / 2 + 4;  // padded, so that rows start in different banks
  __shared__ uint4 staged[WARPS][MAX_TILE_BYTES / 16], scratch[WARPS][Format::SCRATCH_BYTES / 16 + 1];
  const u32 tile = thread_index() / 32, warp = threadIdx.x / 32, lane = lane_id();
  if (tile >= w.strips * w.per_strip) return;
  const Extent extent = extent_of<Format>(w, tile);
  for (u32 i = lane; i < extent.size; i += 32) copy_async(shared_address(staged[warp] + i), w.data + extent.start + i);
  commit_copies();
  clear_scratch<Format>(shared_address(scratch[warp]));
  await_copies<0>();
  __syncwarp();
  typename Format::Fragment f;
  Format::template decode<T>(f, shared_address(staged[warp]), extent.note, shared_address(scratch[warp]));
  __syncwarp();
  u32* words = reinterpret_cast<u32*>(staged[warp]);
#pragma unroll
  for (int i = 0; i < 16; i++) {
    u32 pair = f.dense(i);
    if constexpr (Format::SCALED) {
      const float scale = __ldg(w.row_scales + tile / w.per_strip * TILE_ROWS + strip_row(lane, i % 2));
      const Pair<T> levels = as_pair<T>(pair);
      pair = as_word(Pair<T>(T(float(levels.x) * scale), T(float(levels.y) * scale)));
    }
    words[strip_row(lane, i % 2) * ROW_WORDS + DenseFragment::column(lane, i, Format::RUN) / 2] = pair;
  }
  __syncwarp();
  for (u32 r = lane / 8; r < TILE_ROWS; r += 4) {
    const u32 row = tile / w.per_strip * TILE_ROWS + r, column = tile % w.per_strip * TILE_COLS + lane % 8 * 8;
    if (row < w.rows && column < stride)
      *reinterpret_cast<uint4*>(dense + size_t(row) * stride + column) = staged[warp][r * ROW_WORDS / 4 + lane % 8];
  }
}

#define DEFINE(FORMAT)                                                                 \
  KERNEL pack_##FORMAT(RowBitmap m, Tiles w, uint4* data) { pack<FORMAT>(m, w, data); } \
  KERNEL expand_##FORMAT(Tiles w, u16* dense, u32 stride) { expand<FORMAT>(w, dense, stride); }
EACH_FORMAT(DEFINE)

#define DEFINE_ONE(FORMAT, T) KERNEL expand_##FORMAT##_##T(Tiles w, u16* dense, u32 stride) { expand<FORMAT, T>(w, dense, stride); }
#define DEFINE_QUANTIZED(FORMAT) DEFINE_ONE(FORMAT, f16) DEFINE_ONE(FORMAT, bf16)
EACH_QUANTIZED_FORMAT(DEFINE_QUANTIZED)

// Rows of dense int8 tiles, for an embedding that is also a head. One thread an element.
template <class T> INLINE void look_up(const Tiles& w, const u32* ids, u64 count, T* rows) {
  if (thread_index() >= count) return;
  const u32 row = ids[thread_index() / w.cols], column = thread_index() % w.cols, r = row % TILE_ROWS, c = column % TILE_COLS;
  const u32 lane = r / 4 * 8 + r % 2 * 4 + c % 8 / 2, word = c / 8;
  const size_t tile = size_t(row / TILE_ROWS) * w.per_strip + column / TILE_COLS;
  const signed char* levels = reinterpret_cast<const signed char*>(w.data) + tile * DenseInt8::FIXED_BYTES;
  rows[thread_index()] = T(levels[word / 4 * 512 + 16 * lane + word % 4 * 4 + c % 2 * 2 + r / 2 % 2] * w.row_scales[row]);
}

KERNEL look_up_f16(Tiles w, const u32* ids, u64 count, f16* rows) { look_up(w, ids, count, rows); }
KERNEL look_up_bf16(Tiles w, const u32* ids, u64 count, bf16* rows) { look_up(w, ids, count, rows); }
