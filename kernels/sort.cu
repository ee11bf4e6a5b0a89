// Running sums, and one pass of a stable radix sort. Each warp takes a segment of the items in their order.
//
//   running sums   items --add_segments--> a sum a segment --(the same, on those)--> --scan_segments--> items
//   sort           keys --count_digits--> counts [digit][segment] --(running sums)--> --move_by_digit--> keys, payloads
#include "common.cuh"

constexpr u32 SEGMENT = 2048, DIGITS = 256, WARPS = 8;

struct Segment {
  u32 index, count, begin, end;

  INLINE Segment(u32 items) : index(thread_index() / 32), count(div_ceil(items, SEGMENT)), begin(min(index * SEGMENT, items)), end(min(begin + SEGMENT, items)) {}
};

KERNEL add_segments(const u32* items, u32 count, u32* sums) {
  const Segment own(count);
  u32 sum = 0;
  for (u32 at = own.begin + lane_id(); at < own.end; at += 32) sum += items[at];
  sum = __reduce_add_sync(ALL_LANES, sum);
  if (lane_id() == 0 && own.index < own.count) sums[own.index] = sum;
}

// Replaces each item by the sum of those before it. `bases` is null for one segment.
KERNEL scan_segments(u32* items, u32 count, const u32* bases) {
  const Segment own(count);
  u32 base = bases && own.index < own.count ? bases[own.index] : 0;
  for (u32 at = own.begin + lane_id(); at < own.end + lane_id(); at += 32) {
    const u32 item = at < own.end ? items[at] : 0, through = base + warp_prefix_sum(item);
    if (at < own.end) items[at] = through - item;
    base = __shfl_sync(ALL_LANES, through, 31);
  }
}

KERNEL count_digits(const u64* keys, u32 count, u32 shift, u32* counts) {
  __shared__ u32 all[WARPS][DIGITS];
  const Segment own(count);
  u32* bins = all[threadIdx.x / 32];
  if (own.index >= own.count) return;
  for (u32 digit = lane_id(); digit < DIGITS; digit += 32) bins[digit] = 0;
  __syncwarp();
  for (u32 at = own.begin + lane_id(); at < own.end; at += 32) atomicAdd(bins + (keys[at] >> shift) % DIGITS, 1);
  __syncwarp();
  for (u32 digit = lane_id(); digit < DIGITS; digit += 32) counts[digit * own.count + own.index] = bins[digit];
}

KERNEL move_by_digit(const u64* keys, const u32* payloads, u32 count, u32 shift, const u32* starts, u64* moved_keys, u32* moved_payloads) {
  __shared__ u32 all[WARPS][DIGITS];
  const Segment own(count);
  u32* cursors = all[threadIdx.x / 32];
  if (own.index >= own.count) return;
  for (u32 digit = lane_id(); digit < DIGITS; digit += 32) cursors[digit] = starts[digit * own.count + own.index];
  for (u32 at = own.begin + lane_id(); at < own.end + lane_id(); at += 32) {
    const bool is_there = at < own.end;
    const u64 key = is_there ? keys[at] : 0;
    const u32 payload = is_there ? payloads[at] : 0, digit = (key >> shift) % DIGITS, alike = __match_any_sync(ALL_LANES, is_there ? digit : DIGITS);
    __syncwarp();
    const u32 to = cursors[digit] + __popc(alike & bits_below(lane_id()));
    __syncwarp();
    if (!is_there) continue;
    moved_keys[to] = key, moved_payloads[to] = payload;
    if (alike >> lane_id() == 1) cursors[digit] = to + 1;
  }
}
