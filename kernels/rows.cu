// Copies rows of 16-bit words into the shape that a product needs: padded with zeros, reordered, or scaled.
//
//   from [rows][from_stride], `width` of each in use   -->   to [rows][to_stride]
#include "common.cuh"

// A source stride of 0 repeats one row.
KERNEL copy_rows(const u16* from, u32 from_stride, u32 width, u16* to, u32 to_stride, u32 rows) {
  const u32 column = thread_index();
  if (column >= to_stride) return;
  for (size_t row = blockIdx.y; row < rows; row += gridDim.y)
    to[row * to_stride + column] = column < width ? from[row * from_stride + column] : 0;
}

constexpr int INTERLEAVED_ROWS = 4;  // of a thread

// Puts x into the column order of the formats whose lanes hold runs of eight (see tiles/tile.cuh):
// in every 32 columns, pair p of run t goes to place t of piece p. Both strides count 16 bytes, and
// `to_stride` is a multiple of 4.
KERNEL interleave_runs(const u32* from, u32 from_stride, uint4* to, u32 to_stride, u32 rows) {
  admit_next_kernel();
  const u32 piece = thread_index(), first_run = piece & ~3u, first_row = blockIdx.y * INTERLEAVED_ROWS;
  await_earlier_kernels();
  for (size_t row = first_row; row < rows && piece < to_stride; row += gridDim.y * INTERLEAVED_ROWS) {
    u32 pairs[INTERLEAVED_ROWS][4];
#pragma unroll
    for (int i = 0; i < 4 * INTERLEAVED_ROWS; i++) {
      const bool is_there = row + i / 4 < rows && first_run + i % 4 < from_stride;
      pairs[i / 4][i % 4] = is_there ? from[4 * ((row + i / 4) * from_stride + first_run + i % 4) + piece % 4] : 0;
    }
#pragma unroll
    for (int i = 0; i < INTERLEAVED_ROWS; i++)
      if (row + i < rows) to[(row + i) * to_stride + piece] = {pairs[i][0], pairs[i][1], pairs[i][2], pairs[i][3]};
  }
}

// Multiplies each row of x by the inputs' scales, in pieces of type P. `width` counts those.
template <class T, class P> INLINE void scale_inputs(const P* from, const P* scales, P* to, u32 width, u32 rows) {
  admit_next_kernel();
  const u32 piece = thread_index();
  const P own = scales[min(piece, width - 1)];
  await_earlier_kernels();
#pragma unroll 4
  for (size_t row = blockIdx.y; row < rows && piece < width; row += gridDim.y) {
    if constexpr (sizeof(P) == 16) to[row * width + piece] = scaled<T>(from[row * width + piece], own);
    else to[row * width + piece] = from[row * width + piece] * own;
  }
}

#define DEFINE_SCALING(T, P, BYTES) \
  KERNEL scale_inputs_##T##_##BYTES(const P* from, const P* scales, P* to, u32 width, u32 rows) { scale_inputs<T>(from, scales, to, width, rows); }
DEFINE_SCALING(f16, f16, 2) DEFINE_SCALING(f16, uint4, 16) DEFINE_SCALING(bf16, bf16, 2) DEFINE_SCALING(bf16, uint4, 16)
