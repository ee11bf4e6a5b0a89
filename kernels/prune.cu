// Scores to masks, by the same rules as src/prune: the highest scores stay, and the lower index wins a tie.
//
//   scores [rows][cols], any float type   -->   keep [rows][cols], one byte each
//
// Scores are compared as keys: unsigned integers in the order of the numbers.
#include "common.cuh"

enum ScoreType : u32 { F32, F16, BF16, F64 };
constexpr u32 DIGIT_BITS = 12, DIGITS = 1 << DIGIT_BITS;

struct Scores {
  const void* data;
  u64 count;
  ScoreType type;
  u32 absolute;

  INLINE double value(size_t at) const {
    const double score = type == F32    ? static_cast<const f32*>(data)[at]
                         : type == F16  ? float(static_cast<const f16*>(data)[at])
                         : type == BF16 ? float(static_cast<const bf16*>(data)[at])
                                        : static_cast<const double*>(data)[at];
    return absolute || score == 0 ? fabs(score) : score;
  }

  INLINE u64 key(size_t at) const {
    const u64 bits = __double_as_longlong(value(at));
    return bits >> 63 ? ~bits : bits | 1ull << 63;
  }
};
SHARED_LAYOUT(Scores, 24, AT(data, 0) && AT(count, 8) && AT(type, 16) && AT(absolute, 20))

// A matrix cut into tiles. Those at the edges are smaller.
struct Tiling {
  u32 rows, cols, height, width;

  INLINE u32 across() const { return div_ceil(cols, width); }
  INLINE size_t count() const { return size_t(div_ceil(rows, height)) * across(); }
  INLINE size_t tile_of(size_t at) const { return at / cols / height * across() + at % cols / width; }
};

struct Tile {
  size_t corner;
  u32 cols, height, width;

  INLINE Tile(const Tiling& t, size_t index) : cols(t.cols) {
    const u32 row = index / t.across() * t.height, column = index % t.across() * t.width;
    corner = size_t(row) * cols + column, height = min(t.height, t.rows - row), width = min(t.width, t.cols - column);
  }

  INLINE u32 size() const { return height * width; }
  INLINE size_t at(u32 i) const { return height == 1 ? corner + i : corner + size_t(i / width) * cols + i % width; }
};

// How many stay in a full tile, a quantised one, a low one, and one that is both.
struct Quotas {
  u32 full, quantized, low, corner;

  INLINE u32 of(const Tiling& t, const Tile& tile) const {
    return tile.height < t.height ? (tile.width < t.width ? corner : low) : (tile.width < t.width ? quantized : full);
  }
};

KERNEL first_non_finite(Scores scores, u64* first) {
  for (size_t at = thread_index(); at < scores.count; at += thread_count())
    if (!isfinite(scores.value(at))) return void(atomicMin(first, u64(at)));
}

// An element stays if (key, ~index) is at least this pair.
struct Cut {
  u64 key, tie;
};

// Counts the digit at `shift` among the elements that match the cut in all higher bits.
KERNEL count_digits(Scores scores, Cut cut, u32 in_tie, u32 shift, u32* counts) {
  __shared__ u32 own[DIGITS];
  for (u32 digit = threadIdx.x; digit < DIGITS; digit += blockDim.x) own[digit] = 0;
  __syncthreads();
  for (size_t at = thread_index(); at < scores.count; at += thread_count()) {
    const u64 key = scores.key(at), field = in_tie ? ~u32(at) : key, known = in_tie ? cut.tie : cut.key;
    if ((!in_tie || key == cut.key) && (field ^ known) >> shift >> DIGIT_BITS == 0) atomicAdd(own + (field >> shift) % DIGITS, 1);
  }
  __syncthreads();
  for (u32 digit = threadIdx.x; digit < DIGITS; digit += blockDim.x)
    if (own[digit]) atomicAdd(counts + digit, own[digit]);
}

KERNEL apply_cut(Scores scores, Cut cut, u8* keep) {
  const size_t at = thread_index();
  if (at >= scores.count) return;
  const u64 key = scores.key(at);
  keep[at] = key > cut.key || (key == cut.key && ~u32(at) >= cut.tie);
}

// Summed in row-major order, as on the CPU, so that both round alike.
KERNEL tile_means(Scores scores, Tiling tiling, double* means) {
  if (thread_index() >= tiling.count()) return;
  const Tile tile(tiling, thread_index());
  double sum = 0;
  for (u32 i = 0; i < tile.size(); i++) sum += scores.value(tile.at(i));
  means[thread_index()] = sum / tile.size();
}

KERNEL spread_tiles(Tiling tiling, const u8* keep_tile, u8* keep) {
  const size_t at = thread_index();
  if (at < size_t(tiling.rows) * tiling.cols) keep[at] = keep_tile[tiling.tile_of(at)];
}

// One thread an element, which counts those that beat it.
KERNEL select_in_small_tiles(Scores scores, Tiling tiling, Quotas quotas, u8* keep) {
  const size_t at = thread_index();
  if (at >= scores.count) return;
  const Tile tile(tiling, tiling.tile_of(at));
  const u64 key = scores.key(at);
  u32 better = 0;
  for (u32 i = 0; i < tile.size(); i++) {
    const u64 other = scores.key(tile.at(i));
    better += other > key || (other == key && tile.at(i) < at);
  }
  keep[at] = better < quotas.of(tiling, tile);
}

// One warp a tile, which finds the lowest key that stays bit by bit.
KERNEL select_in_large_tiles(Scores scores, Tiling tiling, Quotas quotas, u8* keep) {
  if (thread_index() / 32 >= tiling.count()) return;
  const Tile tile(tiling, thread_index() / 32);
  const u32 quota = quotas.of(tiling, tile);
  auto count_from = [&](u64 lowest) {
    u32 count = 0;
    for (u32 i = lane_id(); i < tile.size(); i += 32) count += scores.key(tile.at(i)) >= lowest;
    return __reduce_add_sync(ALL_LANES, count);
  };
  u64 cut = 0;
  for (u64 bit = 1ull << 63; bit; bit >>= 1) {
    const u32 count = count_from(cut | bit);
    if (count >= quota) cut |= bit;
    if (count == quota) break;
  }
  int ties = quota - count_from(cut + 1);
  for (u32 first = 0; first < tile.size(); first += 32) {
    const u32 i = first + lane_id();
    const u64 key = i < tile.size() ? scores.key(tile.at(i)) : 0;
    const u32 tied = __ballot_sync(ALL_LANES, i < tile.size() && key == cut);
    if (i < tile.size()) keep[tile.at(i)] = key > cut || (key == cut && __popc(tied & bits_below(lane_id())) < ties);
    ties -= __popc(tied);
  }
}
