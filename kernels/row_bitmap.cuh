// The row bitmap: what f32 layers hold, and what every 16-bit layout is packed from.
//
//   masks   [rows][spans] x 128 bits   bit c of a span is its column c; columns past the end are 0
//   ranks   [rows][spans] x u32        how many values lie before the span
//   values  [non-zeros]                row-major
#pragma once
#include "common.cuh"

constexpr u32 SPAN = 128;

struct Span {
  uint4 mask;
  u32 rank;

  INLINE u32 word(u32 index) const { return index < 2 ? (index ? mask.y : mask.x) : (index == 2 ? mask.z : mask.w); }

  // The bits from `column` to the end of its word.
  INLINE u32 bits_from(u32 column) const { return word(column / 32) >> column % 32; }

  // The index of the first value at or after `column`.
  INLINE u32 rank_of(u32 column) const {
    const u32 whole = column / 32;
    return rank + (whole > 0 ? __popc(mask.x) : 0) + (whole > 1 ? __popc(mask.y) : 0) +
           (whole > 2 ? __popc(mask.z) : 0) + __popc(word(whole) & bits_below(column % 32));
  }
};

struct RowBitmap {
  const uint4* masks;
  const u32* ranks;
  const void* values;
  u32 rows, cols, spans;

  INLINE Span span(u32 row, u32 index) const {
    if (row >= rows || index >= spans) return {};
    const size_t at = size_t(row) * spans + index;
    return {__ldg(masks + at), __ldg(ranks + at)};
  }

  // Zero where nothing is stored, outside the matrix too.
  template <class Bits> INLINE Bits at(u32 row, u32 column) const {
    const Span s = span(row, column / SPAN);
    return s.bits_from(column % SPAN) & 1 ? static_cast<const Bits*>(values)[s.rank_of(column % SPAN)] : 0;
  }
};
SHARED_LAYOUT(RowBitmap, 40, AT(masks, 0) && AT(ranks, 8) && AT(values, 16) && AT(rows, 24) && AT(cols, 28) && AT(spans, 32))
