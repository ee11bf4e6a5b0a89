// What a convolution needs around its product, the direct kernel for groups of one channel, and batch norm.
//
//   planar         [images][channels][height][width]
//   channels last  [images][height][width][channels]
//   patches        [groups][positions][taps][channels of a group]
#include "common.cuh"

// Each pair is along the height, and along the width.
struct Shape {
  u32 images, channels, outputs, groups;
  u32 input[2], output[2], kernel[2], stride[2], padding[2], dilation[2];

  // What a tap reads for a place of the result. It is padding unless it is below `input[axis]`.
  INLINE u32 source(int axis, u32 place, u32 tap) const { return place * stride[axis] + tap * dilation[axis] - padding[axis]; }
};
SHARED_LAYOUT(Shape, 64, AT(images, 0) && AT(input, 16) && AT(dilation, 56))

// Transposes each of some matrices. A block of 32 x 8 threads has a square of 64.
template <class T> INLINE void transpose(const T* from, T* to, u32 rows, u32 cols) {
  constexpr u32 SIDE = 64;
  __shared__ T square[SIDE][SIDE + 4 / sizeof(T)];
  const u32 across = div_ceil(cols, SIDE), down = div_ceil(rows, SIDE);
  const u32 left = blockIdx.x % across * SIDE, top = blockIdx.x / across % down * SIDE;
  const size_t start = size_t(blockIdx.x / (across * down)) * rows * cols;
#pragma unroll
  for (u32 i = 0; i < 16; i++) {
    const u32 row = threadIdx.y + i / 2 * 8, column = threadIdx.x + i % 2 * 32;
    if (top + row < rows && left + column < cols) square[row][column] = from[start + size_t(top + row) * cols + left + column];
  }
  __syncthreads();
#pragma unroll
  for (u32 i = 0; i < 16; i++) {
    const u32 column = threadIdx.y + i / 2 * 8, row = threadIdx.x + i % 2 * 32;
    if (top + row < rows && left + column < cols) to[start + size_t(left + column) * rows + top + row] = square[row][column];
  }
}

// Gathers the patches at `first` and each `step`th position after it, a warp for each. The channels count pieces of P.
template <class P> INLINE void patches(const P* x, P* to, const Shape& s, u64 first, u64 step, u32 count) {
  const u32 index = blockIdx.x * blockDim.y + threadIdx.y, length = s.channels / s.groups, cols = s.kernel[0] * s.kernel[1] * length;
  if (index >= count) return;
  const u32 token = (first + index * step) % (u64(s.images) * s.output[0] * s.output[1]);
  const u32 column = token % s.output[1], row = token / s.output[1] % s.output[0], image = token / s.output[1] / s.output[0];
#pragma unroll 2
  for (u32 at = threadIdx.x; at < s.groups * cols; at += 32) {
    const u32 group = s.groups == 1 ? 0 : at / cols, within = at - group * cols, tap = within / length;
    const u32 y = s.source(0, row, tap / s.kernel[1]), place = s.source(1, column, tap % s.kernel[1]);
    P value = {};
    if (y < s.input[0] && place < s.input[1])
      value = x[((size_t(image) * s.input[0] + y) * s.input[1] + place) * s.channels + group * length + within - tap * length];
    to[(size_t(group) * count + index) * cols + within] = value;
  }
}

// Each value of an image with its channels last sums the places of the patches that read it.
template <class T> INLINE void fold(const T* patches, T* to, const Shape& s) {
  const size_t index = thread_index(), pixel = index / s.channels, image = pixel / s.input[1] / s.input[0];
  if (image >= s.images) return;
  const u32 length = s.channels / s.groups, channel = index % s.channels;
  const u32 place[2] = {u32(pixel / s.input[1] % s.input[0]), u32(pixel % s.input[1])};
  auto reader = [&](int axis, u32 tap) {
    const long long at = (long long)place[axis] + s.padding[axis] - (long long)tap * s.dilation[axis];
    return at >= 0 && u32(at) % s.stride[axis] == 0 ? u32(at) / s.stride[axis] : ~0u;
  };
  float sum = 0;
  for (u32 down = 0; down < s.kernel[0]; down++) {
    const u32 row = reader(0, down);
    for (u32 across = 0; across < s.kernel[1] && row < s.output[0]; across++) {
      const u32 column = reader(1, across);
      const size_t token = ((channel / length * s.images + image) * s.output[0] + row) * s.output[1] + column;
      if (column < s.output[1]) sum += float(patches[((token * s.kernel[0] + down) * s.kernel[1] + across) * length + channel % length]);
    }
  }
  to[index] = T(sum);
}

// Planar to planar, a thread for each value of the result.
template <class T> INLINE void depthwise(const T* x, const T* kernel, const T* bias, T* y, const Shape& s) {
  const size_t index = thread_index(), plane = index / (s.output[0] * s.output[1]);
  if (plane >= size_t(s.images) * s.outputs) return;
  const u32 position = index - plane * (s.output[0] * s.output[1]), output = plane % s.outputs;
  x += plane / (s.outputs / s.channels) * s.input[0] * s.input[1], kernel += size_t(output) * s.kernel[0] * s.kernel[1];
  float sum = bias ? float(bias[output]) : 0;
  for (u32 down = 0; down < s.kernel[0]; down++) {
    const u32 row = s.source(0, position / s.output[1], down);
    for (u32 across = 0; across < s.kernel[1] && row < s.input[0]; across++) {
      const u32 column = s.source(1, position % s.output[1], across);
      if (column < s.input[1]) sum += float(kernel[down * s.kernel[1] + across]) * float(x[size_t(row) * s.input[1] + column]);
    }
  }
  y[index] = T(sum);
}

// A thread takes N neighbours of one plane. The weight and the bias may both be null.
template <class T, int N>
INLINE void batch_norm(const T* x, const T* mean, const T* variance, const T* weight, const T* bias, float epsilon, u32 channels, u64 plane, u64 count, T* y) {
  const size_t at = N * thread_index();
  if (at >= count) return;
  const u32 channel = at / plane % channels;
  const float scale = rsqrtf(float(variance[channel]) + epsilon) * (weight ? float(weight[channel]) : 1);
  const float centre = mean[channel], shift = bias ? float(bias[channel]) : 0;
  Pack<T, N> own = *reinterpret_cast<const Pack<T, N>*>(x + at);
  for (int i = 0; i < N; i++) own.at[i] = T((float(own.at[i]) - centre) * scale + shift);
  *reinterpret_cast<Pack<T, N>*>(y + at) = own;
}

#define DEFINE_TRANSPOSE(T, BYTES) KERNEL transpose_##BYTES(const T* from, T* to, u32 rows, u32 cols) { transpose(from, to, rows, cols); }
DEFINE_TRANSPOSE(u16, 2) DEFINE_TRANSPOSE(u32, 4)

#define DEFINE_PATCHES(P, BYTES) \
  KERNEL patches_##BYTES(const P* x, P* to, const __grid_constant__ Shape s, u64 first, u64 step, u32 count) { patches(x, to, s, first, step, count); }
DEFINE_PATCHES(u16, 2) DEFINE_PATCHES(u32, 4) DEFINE_PATCHES(uint2, 8) DEFINE_PATCHES(uint4, 16)

#define DEFINE_NORM(T, NAME, N)                                                                                                        \
  KERNEL batch_norm_##NAME##_##T(const T* x, const T* mean, const T* variance, const T* weight, const T* bias, float epsilon, u32 channels, \
                                 u64 plane, u64 count, T* y) {                                                                         \
    batch_norm<T, N>(x, mean, variance, weight, bias, epsilon, channels, plane, count, y);                                             \
  }
#define DEFINE(T)                                                                                                                      \
  KERNEL fold_##T(const T* patches, T* to, const __grid_constant__ Shape s) { fold(patches, to, s); }                                  \
  KERNEL depthwise_##T(const T* x, const T* kernel, const T* bias, T* y, const __grid_constant__ Shape s) { depthwise(x, kernel, bias, y, s); } \
  DEFINE_NORM(T, aligned, 4) DEFINE_NORM(T, ragged, 1)
EACH_FLOAT(DEFINE)
