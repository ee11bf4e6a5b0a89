// What the kernels of a layer of experts share. A pair is one of a token's choices: `token x choices + slot`.
#pragma once
#include "rowwise.cuh"

struct Matrix {
  const u8* levels;
  const void* scales;        // as its layout has them, or null
  const void* input_scales;  // or null
};

struct Layer {
  const Matrix* matrices;  // [count][gate, up, down]
  const float* cutoffs;    // [count][width], or null
  u32 count, hidden, width;
  u32 group_tiles;  // how many times 64 inputs share a scale, in a down that lies by input
  Curve curve;

  INLINE bool skips(u32 expert, u32 neuron, float weighted) const { return cutoffs && fabsf(weighted) <= __ldg(cutoffs + size_t(expert) * width + neuron); }
};
SHARED_LAYOUT(Layer, 40, AT(matrices, 0) && AT(cutoffs, 8) && AT(count, 16) && AT(hidden, 20) && AT(width, 24) && AT(group_tiles, 28) && AT(curve, 32))

struct Choices {
  const u32* experts;    // [pairs]
  const float* weights;  // [pairs]
  const u32* places;     // [pairs]: each one's row when they are sorted by expert. Null where they stay in order.
  u32 pairs, each;

  INLINE u32 place(u32 pair) const { return places ? places[pair] : pair; }
};
SHARED_LAYOUT(Choices, 32, AT(experts, 0) && AT(weights, 8) && AT(places, 16) && AT(pairs, 24) && AT(each, 28))

// Some neighbouring rows of the sorted pairs, which have one expert.
struct alignas(16) Job {
  u32 expert, first, count;
};
