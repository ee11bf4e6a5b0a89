// Tiles of int8, int4 and FP8, which widen to 16 bits in registers. The host packs them: src/cuda/quantized.rs.
//
//   regular  [levels: planes of up to 16 bytes a lane][2:4: a word of places a lane][int4: 8 words of scales]
//   bitmap   [a mask a lane][int4: 8 x 2 words of scales][the entries of lane 0, of lane 1, ...][8 spare bytes]
//
// A word of levels holds the low halves of 2 or 4 registers and then their high halves. An int4 level
// is stored plus 8. Word g of the scales has those of row(g, 0) and row(g, 1), and a bitmap has one for
// each 32 columns. The scale of an 8-bit row waits for its sums. A bitmap with no entry takes no bytes.
#pragma once
#include "two_four.cuh"

// Bits below the last place of this pair add to it as whole numbers: 128 in bf16, and 1024 in f16.
template <class T> constexpr u32 WHOLE = is_bf16<T> ? 0x43004300 : 0x64006400;

// `bits & mask | WHOLE`, which the compiler would take two instructions for.
template <class T> INLINE u32 as_whole(u32 bits, u32 mask) {
  u32 pair;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(pair) : "r"(bits), "r"(mask), "r"(WHOLE<T>));
  return pair;
}

// Each kind of level widens those at bits 0 and 16.
struct Int8 {
  static constexpr int BITS = 8;

  // It has a bit more than bf16, so its sign bit's worth is taken off.
  template <class T> static INLINE u32 widen(u32 bits, u32, u32) {
    return as_word(__hsub2(as_pair<T>(as_whole<T>(bits, 0x007f007f)), as_pair<T>(as_whole<T>(bits, 0x00800080))));
  }
};

struct Int4 {
  static constexpr int BITS = 4;

  template <class T> static INLINE u32 widen(u32 bits, u32 scales, u32 half) {
    const Pair<T> levels = __hsub2(as_pair<T>(as_whole<T>(bits, 0x000f000f)), as_pair<T>(WHOLE<T> + 0x00080008));
    return as_word(__hmul2(levels, as_pair<T>(__byte_perm(scales, 0, half ? 0x3232 : 0x1010))));
  }
};

struct Fp8 {
  static constexpr int BITS = 8;

  // Moved to their places, the bits are short of their value by the difference of the exponents' biases.
  template <class T> static INLINE u32 widen(u32 bits, u32, u32) {
    constexpr u32 SHIFT = is_bf16<T> ? 4 : 7, BIASES = is_bf16<T> ? 0x7b807b80 : 0x5c005c00;
    return as_word(__hmul2(as_pair<T>(bits << 8 & 0x80008000 | bits << SHIFT & 0x007f007f << SHIFT), as_pair<T>(BIASES)));
  }
};

template <class Level, bool SPARSE> struct Regular : FormatDefaults {
  static constexpr int BITS = Level::BITS;
  using Fragment = std::conditional_t<SPARSE, TwoFour::Fragment, DenseFragment>;
  static constexpr bool HALF_EMPTY = SPARSE, SCALED = BITS == 8;
  static constexpr u32 REGISTERS = SPARSE ? 8 : 16, EACH = 16 / BITS, WORDS = REGISTERS / EACH;
  static constexpr u32 PLACES = 128 * WORDS, SCALES = PLACES + 128 * SPARSE, FIXED_BYTES = SCALES + (SCALED ? 0 : 32);

  template <class T> static INLINE void decode(Fragment& f, u32 tile, u32, u32) {
    u32 words[WORDS], scales = 0;
    if constexpr (WORDS == 2) {
      const uint2 both = load_shared_pair(tile + 8 * lane_id());
      words[0] = both.x, words[1] = both.y;
    } else {
#pragma unroll
      for (int plane = 0; plane < WORDS / 4; plane++) load_shared_quad(words + 4 * plane, tile + 512 * plane + 16 * lane_id());
    }
    if constexpr (SPARSE) f.places = load_shared_u32(tile + PLACES + 4 * lane_id());
    if constexpr (!SCALED) scales = load_shared_u32(tile + SCALES + lane_id() / 4 * 4);
#pragma unroll
    for (int i = 0; i < REGISTERS; i++) f.a[i] = Level::template widen<T>(words[i / EACH] >> i % EACH * BITS, scales, i % 2);
  }
};

// Quad q is registers 2q and 2q + 1, low halves first. Bit q % 4 + 4e + 16(q / 4) of the mask says
// whether its e-th value is stored, so that one product turns a quad's bits into a byte selector.
template <class Level> struct QuantizedBitmap : FormatDefaults {
  static constexpr int BITS = Level::BITS;
  static constexpr bool SCALED = BITS == 8;

  template <class T> static INLINE void decode(Fragment& f, u32 tile, u32 size, u32) {
    f = {};
    if (size == 0) return;
    const u32 mask = load_shared_u32(tile + 4 * lane_id()), entries = tile + (SCALED ? 128 : 192);
    const uint2 scales = SCALED ? uint2{} : load_shared_pair(tile + 128 + lane_id() / 4 * 8);
    u32 bit = (warp_prefix_sum(__popc(mask)) - __popc(mask)) * BITS;
#pragma unroll
    for (int q = 0; q < 8; q++) {
      const u32 stored = mask >> (q % 4 + q / 4 * 16) & 0x1111, at = entries + bit / 32 * 4;
      u32 next = __funnelshift_r(load_shared_u32(at), load_shared_u32(at + 4), bit);
      if (BITS == 4) next = __byte_perm(next, next >> 4, 0x5140);
      // A stored value's selector counts those before it. Any other has its third bit set, and takes a zero.
      const u32 levels = __byte_perm(next, SCALED ? 0 : 0x08080808, stored * (0x1110 - 4) + 0x4444);
#pragma unroll
      for (int half = 0; half < 2; half++) f.a[2 * q + half] = Level::template widen<T>(levels >> 8 * half, q < 4 ? scales.x : scales.y, half);
      bit += __popc(stored) * BITS;
    }
  }
};

using DenseInt8 = Regular<Int8, false>;
using DenseInt4 = Regular<Int4, false>;
using DenseFp8 = Regular<Fp8, false>;
using TwoFourInt8 = Regular<Int8, true>;
using TwoFourInt4 = Regular<Int4, true>;
using TwoFourFp8 = Regular<Fp8, true>;
using BitmapInt8 = QuantizedBitmap<Int8>;
using BitmapInt4 = QuantizedBitmap<Int4>;
using BitmapFp8 = QuantizedBitmap<Fp8>;

#define EACH_REGULAR_FORMAT(DEFINE) \
  DEFINE(DenseInt8) DEFINE(DenseInt4) DEFINE(DenseFp8) DEFINE(TwoFourInt8) DEFINE(TwoFourInt4) DEFINE(TwoFourFp8)
#define EACH_QUANTIZED_FORMAT(DEFINE) EACH_REGULAR_FORMAT(DEFINE) DEFINE(BitmapInt8) DEFINE(BitmapInt4) DEFINE(BitmapFp8)
