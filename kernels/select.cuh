// Finds and lists the entries of one token that stay, with a whole block and without sorting.
//
//   x  [ thread 0: 8 values ][ thread 1: 8 values ] ... [ thread 0 again ] ...
//
// Values are compared as keys, by the rules of src/cpu/select.rs.
#pragma once
#include "common.cuh"

constexpr u32 EACH = 8, BINS = 256;

enum Ranking : u32 { BY_MAGNITUDE, BY_VALUE, BY_THRESHOLD };

struct Rule {
  Ranking ranking;
  u32 k;  // with a threshold: the 65,536ths of a token that must pass it, or else all stay
  float threshold;
};
SHARED_LAYOUT(Rule, 12, AT(ranking, 0) && AT(k, 4) && AT(threshold, 8))

// Keys above `key` stay, and the first `ties` that equal it.
struct Cut {
  u32 key, ties;
};

// It takes fewer instructions where the ranking is known not to be BY_VALUE.
template <class T, bool MAY_BE_SIGNED = true> struct Token {
  static constexpr int DIGITS = sizeof(T);
  const T* x;
  u32 width;
  Rule rule;

  INLINE bool is_signed() const { return MAY_BE_SIGNED && rule.ranking == BY_VALUE; }

  INLINE u32 key(T value) const {
    constexpr u32 SIGN = 1u << (8 * DIGITS - 1), NOT_A_NUMBER = (DIGITS == 4 ? 0x7f800000 : is_bf16<T> ? 0x7f80 : 0x7c00) + 1;
    const u32 bits = reinterpret_cast<std::conditional_t<DIGITS == 4, u32, u16>&>(value), size = min(bits & (SIGN - 1), NOT_A_NUMBER);
    return !is_signed() ? 2 * size : bits & SIGN && size != NOT_A_NUMBER ? SIGN - size : SIGN + size;
  }

  // The lowest value fills up the last piece. It comes after its equals, and so displaces none.
  INLINE Pack<T, EACH> load(u32 first) const {
    if (first + EACH <= width && reinterpret_cast<size_t>(x) % sizeof(Pack<T, EACH>) == 0)
      return *reinterpret_cast<const Pack<T, EACH>*>(x + first);
    Pack<T, EACH> values;
#pragma unroll
    for (u32 i = 0; i < EACH; i++) values.at[i] = first + i < width ? x[first + i] : T(is_signed() ? -INFINITY : 0.f);
    return values;
  }

  // The rule's, or zero for a token that it spares. All of the block's threads call this.
  INLINE float threshold() const {
    __shared__ u32 passing[32];
    if (rule.k == 0) return rule.threshold;
    u32 count = 0;
    for (u32 first = threadIdx.x * EACH; first < width; first += blockDim.x * EACH) {
      const Pack<T, EACH> values = load(first);
#pragma unroll
      for (u32 i = 0; i < EACH; i++) count += !(fabsf(values.at[i]) <= rule.threshold);
    }
    count = __reduce_add_sync(ALL_LANES, count);
    if (lane_id() == 0) passing[threadIdx.x / 32] = count;
    __syncthreads();
    count = __reduce_add_sync(ALL_LANES, lane_id() < blockDim.x / 32 ? passing[lane_id()] : 0);
    return u64(count) << 16 < u64(rule.k) * width ? 0 : rule.threshold;
  }

  // A radix select.
  INLINE Cut find_cut() const {
    __shared__ __align__(16) u32 counts[DIGITS][BINS];
    __shared__ Cut found;
    if (rule.ranking == BY_THRESHOLD) return {key(toward_zero(threshold())), 0};
    if (rule.k == 0) return {~0u, 0};
    const Pack<T, EACH> own = load(threadIdx.x * EACH);
    for (u32 i = threadIdx.x; i < DIGITS * BINS; i += blockDim.x) counts[i / BINS][i % BINS] = 0;
    __syncthreads();
    Cut cut = {0, rule.k};
#pragma unroll
    for (int digit = DIGITS - 1; digit >= 0; digit--) {
      auto count = [&](const Pack<T, EACH>& values) {
#pragma unroll
        for (u32 i = 0; i < EACH; i++)
          if (const u32 bin = (key(values.at[i]) >> 8 * digit) - cut.key * BINS; digit == DIGITS - 1 || bin < BINS) atomicAdd(counts[digit] + bin, 1);
      };
      if (threadIdx.x * EACH < width) count(own);
#pragma unroll 2
      for (u32 first = (blockDim.x + threadIdx.x) * EACH; first < width; first += blockDim.x * EACH) count(load(first));
      __syncthreads();
      if (threadIdx.x < 32) {
        // Lane 0 takes the highest eight bins.
        const Pack<u32, 4>* from = reinterpret_cast<const Pack<u32, 4>*>(counts[digit]) + 2 * (31 - lane_id());
        const Pack<u32, 4> bins[2] = {from[0], from[1]};
        u32 sum = 0;
#pragma unroll
        for (int i = 0; i < 8; i++) sum += bins[i / 4].at[i % 4];
        u32 above = warp_prefix_sum(sum) - sum;
#pragma unroll
        for (int i = 7; i >= 0; i--) {
          if (above < cut.ties && above + bins[i / 4].at[i % 4] >= cut.ties) found = {cut.key * BINS + 8 * (31 - lane_id()) + i, cut.ties - above};
          above += bins[i / 4].at[i % 4];
        }
      }
      __syncthreads();
      cut = found;
    }
    return cut;
  }

  static INLINE T toward_zero(float value) {
    if constexpr (DIGITS == 4) return value;
    else if constexpr (is_bf16<T>) return __float2bfloat16_rz(value);
    else return __float2half_rz(value);
  }

  // Calls `visit(first index, values, a bit for each that stays)` for the pieces of one of some blocks. With ties, that is the only one.
  template <class Visit> INLINE void each_piece(Cut cut, u32 block, u32 blocks, Visit visit) const {
    __shared__ u32 warp_ties[2][32];
    for (u32 start = block * blockDim.x * EACH, tied_so_far = 0, turn = 0; start < width; start += blocks * blockDim.x * EACH, turn ^= 1) {
      const u32 first = start + threadIdx.x * EACH, warp = threadIdx.x / 32;
      const Pack<T, EACH> values = load(first);
      u32 stays = 0, tied = 0;
#pragma unroll
      for (u32 i = 0; i < EACH; i++) stays |= (key(values.at[i]) > cut.key) << i, tied |= (key(values.at[i]) == cut.key) << i;
      if (tied_so_far < cut.ties) {
        const u32 through = warp_prefix_sum(__popc(tied));
        if (lane_id() == 31) warp_ties[turn][warp] = through;
        __syncthreads();
        const u32 other = lane_id() < blockDim.x / 32 ? warp_ties[turn][lane_id()] : 0;
        u32 before = tied_so_far + __reduce_add_sync(ALL_LANES, lane_id() < warp ? other : 0) + through - __popc(tied);
        for (; tied && before < cut.ties; before++, tied &= tied - 1) stays |= tied & -tied;
        tied_so_far += __reduce_add_sync(ALL_LANES, other);
      }
      if (first < width) visit(first, values, stays);
    }
  }

  // Calls `visit(index, value, stays, slot)` for every entry, where `slot` counts those that stay
  // before it. Returns how many stay.
  template <class Visit> INLINE u32 select(Visit visit) const {
    __shared__ u32 warp_counts[2][32];
    const Cut cut = find_cut();
    u32 above_so_far = 0, tied_so_far = 0, turn = 0;
    for (u32 start = 0; start < width; start += blockDim.x * EACH, turn ^= 1) {
      const u32 first = start + threadIdx.x * EACH, warp = threadIdx.x / 32;
      const Pack<T, EACH> values = load(first);
      // Entries above the cut count in the low half, and tied ones in the high half.
      u32 marks[EACH], own = 0;
#pragma unroll
      for (u32 i = 0; i < EACH; i++) {
        const u32 k = key(values.at[i]);
        own += marks[i] = first + i >= width ? 0 : k == cut.key ? 1 << 16 : k > cut.key;
      }
      const u32 through = warp_prefix_sum(own);
      if (lane_id() == 31) warp_counts[turn][warp] = through;
      __syncthreads();
      const u32 other = lane_id() < blockDim.x / 32 ? warp_counts[turn][lane_id()] : 0;
      const u32 total = __reduce_add_sync(ALL_LANES, other);
      u32 before = __reduce_add_sync(ALL_LANES, lane_id() < warp ? other : 0) + through - own;
#pragma unroll
      for (u32 i = 0; i < EACH; i++) {
        const u32 tied = tied_so_far + (before >> 16), slot = above_so_far + (before & 0xffff) + min(tied, cut.ties);
        if (first + i < width) visit(first + i, values.at[i], marks[i] == 1 || (marks[i] && tied < cut.ties), slot);
        before += marks[i];
      }
      above_so_far += total & 0xffff, tied_so_far += total >> 16;
    }
    return above_so_far + min(tied_so_far, cut.ties);
  }
};
