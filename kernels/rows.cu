// Copies rows of 16-bit words into the shape that a product needs, and pads them with zeros.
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

// Puts x into the column order of the formats whose lanes hold runs of eight (see tiles/tile.cuh):
// in every 32 columns, pair p of run t goes to place t of piece p. Both strides count 16 bytes, and
// `to_stride` is a multiple of 4.
KERNEL interleave_runs(const uint4* from, u32 from_stride, uint4* to, u32 to_stride, u32 rows) {
  admit_next_kernel();
  await_earlier_kernels();
  const size_t row = thread_index() / (to_stride / 4);
  const u32 first = thread_index() % (to_stride / 4) * 4;
  if (row >= rows) return;
  uint4 r[4];
#pragma unroll
  for (int t = 0; t < 4; t++) r[t] = first + t < from_stride ? from[row * from_stride + first + t] : uint4{};
  to += row * to_stride + first;
  to[0] = {r[0].x, r[1].x, r[2].x, r[3].x}, to[1] = {r[0].y, r[1].y, r[2].y, r[3].y};
  to[2] = {r[0].z, r[1].z, r[2].z, r[3].z}, to[3] = {r[0].w, r[1].w, r[2].w, r[3].w};
}
