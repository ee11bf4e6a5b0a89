// Tiles of int8, int4 and FP8, which widen to 16 bits in registers. The host packs them: src/cuda/quantized.rs.
//
//   regular  [levels: planes of up to 16 bytes a lane][2:4: a word of places a lane][int4: 8 words of scales]
//   bitmap   [a mask a lane][int4: 8 x 2 words of scales][run 0 of lane 0, of lane 1, ...; run 1 ...][8 spare bytes]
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
  static constexpr u32 ZEROS = 0x08080808;

  template <class T> static INLINE u32 widen(u32 bits, u32 scales, u32 half) {
    const Pair<T> levels = __hsub2(as_pair<T>(as_whole<T>(bits, 0x000f000f)), as_pair<T>(WHOLE<T> + 0x00080008));
    return as_word(__hmul2(levels, as_pair<T>(__byte_perm(scales, 0, half ? 0x3232 : 0x1010))));
  }
};

struct Fp8 {
  static constexpr int BITS = 8;
  static constexpr u32 ZEROS = 0;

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

  // The fragment for the tensor cores' 8-bit instructions. Tiles lie as the 16-bit ones want them, which serves few
  // tokens. Here each lane keeps its own bytes, and rounded_inputs.cu moves the columns of x to meet them.
  struct Bytes {
    u32 words[WORDS], places;

    INLINE void load(u32 tile) {
      u32 stored[WORDS];
#pragma unroll
      for (int plane = 0; plane < WORDS / 4; plane++) load_shared_quad(stored + 4 * plane, tile + 512 * plane + 16 * lane_id());
#pragma unroll
      for (int i = 0; i < WORDS; i++) words[i] = __byte_perm(stored[i & ~1], stored[i | 1], i % 2 ? 0x7531 : 0x6420);
      if constexpr (SPARSE) {
        // Lane 4g + t places the eight groups of columns 32(t / 2).. in row(g, t % 2), in the order 0, 4, 1, 5, ...
        const uint2 two = load_shared_pair(tile + PLACES + lane_id() / 2 * 8);
        const u32 both = __byte_perm(two.x, two.y, lane_id() % 2 ? 0x7362 : 0x5140), swapped = (both ^ both >> 4) & 0x00f000f0;
        places = TwoFour::allowed(both ^ swapped ^ swapped << 4);
      }
    }
  };
};

// In a bitmap, int8 is stored plus 128 and widens to a 128th of its level, which takes one instruction less.
struct BiasedInt8 {
  static constexpr int BITS = 8;
  static constexpr u32 ZEROS = 0x80808080;

  // As bf16, a byte is that many of the smallest subnormal number. As f16 under 0x64, it is 1024 more than itself.
  template <class T> static INLINE u32 widen(u32 bits, u32, u32 half) {
    const u32 pair = __byte_perm(bits, is_bf16<T> ? 0 : 0x64646464, half ? 0x4341 : 0x4240);
    return as_word(__hfma2(as_pair<T>(pair), as_pair<T>(is_bf16<T> ? 0x7e807e80 : 0x20002000), as_pair<T>(is_bf16<T> ? 0xbf80bf80 : 0xc880c880)));
  }
};

// Quad q is registers 2q and 2q + 1, low halves first. Bit q % 4 + 4e + 16(q / 4) of the mask says whether its e-th value
// is stored, so that one product turns a quad's bits into a byte selector. Run r has a lane's entries of quad r, backwards,
// and then those of quad r + 4. So both start at the run's middle, and neighbouring lanes read neighbouring words.
template <class Level> struct QuantizedBitmap : FormatDefaults {
  static constexpr int BITS = Level::BITS;
  static constexpr bool SCALED = BITS == 8;
  static constexpr u32 RUN = 8, STAGE_TILES = 4, EACH_NIBBLE = 0x11111111;

  template <class T> static INLINE void decode(Fragment& f, u32 tile, u32 size, u32) {
    if (size == 0) f = {};
    else gather<T>(f, tile);
  }

  template <class T> static INLINE void gather(Fragment& f, u32 tile) {
    const u32 mask = load_shared_u32(tile + 4 * lane_id());
    const uint2 scales = SCALED ? uint2{} : load_shared_pair(tile + 128 + lane_id() / 4 * 8);
    u32 stored[4], sums[4];
#pragma unroll
    for (int run = 0; run < 4; run++) stored[run] = mask >> run & EACH_NIBBLE, sums[run] = stored[run] * EACH_NIBBLE;
    // These counts have a byte for each run. Only one that takes in all lanes could overflow its byte.
    const u32 first = __byte_perm(sums[0], sums[1], 0x7351), second = __byte_perm(sums[2], sums[3], 0x7351);
    const u32 to_middle = __byte_perm(first, second, 0x5410) >> 4 & 0x0f0f0f0f, own = __byte_perm(first, second, 0x7632) >> 4 & 0x0f0f0f0f;
    const u32 below = warp_prefix_sum(own) - own, below_last = __shfl_sync(ALL_LANES, below, 31), of_last = __shfl_sync(ALL_LANES, own, 31);
    // Addresses count entries. For int4, the word that is read starts four of them before the middle.
    u32 next = SCALED ? tile + 128 : 2 * (tile + 192) - 4;
#pragma unroll
    for (int run = 0; run < 4; run++) {
      const u32 middle = __dp4a(below + to_middle, 1u << 8 * run, next), at = middle * BITS / 8 & ~3u;
      next = __dp4a(below_last, 1u << 8 * run, __dp4a(of_last, 1u << 8 * run, next));
      const u32 centre = load_shared_u32(at);
      u32 after = __funnelshift_r(centre, load_shared_u32(at + 4), middle * BITS), before;
      if constexpr (BITS == 8) before = __funnelshift_r(load_shared_u32(at - 4), centre, middle * BITS);
      else before = __byte_perm(after, after >> 4, 0x5140), after = __byte_perm(after, after >> 4, 0x7362);
      // A stored value's selector counts those before it. Any other has its third bit set, and takes a zero.
      const u32 quads[2] = {pick_bytes(before, Level::ZEROS, 0x7777 - stored[run] * (0x1110 + 4)),
                            pick_bytes(after, Level::ZEROS, 0x4444 + (stored[run] >> 16) * (0x1110 - 4))};
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const u32 levels = std::is_same_v<Level, BiasedInt8> ? quads[i / 2] : quads[i / 2] >> i % 2 * 8;
        f.a[i / 2 * 8 + 2 * run + i % 2] = Level::template widen<T>(levels, i < 2 ? scales.x : scales.y, i % 2);
      }
    }
  }
};

using DenseInt8 = Regular<Int8, false>;
using DenseInt4 = Regular<Int4, false>;
using DenseFp8 = Regular<Fp8, false>;
using TwoFourInt8 = Regular<Int8, true>;
using TwoFourInt4 = Regular<Int4, true>;
using TwoFourFp8 = Regular<Fp8, true>;
using BitmapInt8 = QuantizedBitmap<BiasedInt8>;
using BitmapInt4 = QuantizedBitmap<Int4>;
using BitmapFp8 = QuantizedBitmap<Fp8>;

#define EACH_REGULAR_FORMAT(DEFINE) \
  DEFINE(DenseInt8) DEFINE(DenseInt4) DEFINE(DenseFp8) DEFINE(TwoFourInt8) DEFINE(TwoFourInt4) DEFINE(TwoFourFp8)
#define EACH_QUANTIZED_FORMAT(DEFINE) EACH_REGULAR_FORMAT(DEFINE) DEFINE(BitmapInt8) DEFINE(BitmapInt4) DEFINE(BitmapFp8)
