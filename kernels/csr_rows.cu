// Functions of each row's values, for the rows of csr.cuh. src/format/row_function.rs defines them.
//
//   short rows   a warp takes a task into shared memory, where a team of lanes has each row
//   long rows    a block is the team, and reads its row where it lies
#include "csr.cuh"

enum Function : u32 { SOFTMAX, SOFTMAX_GRADIENT, FIRST_HIGHEST };

struct Lanes {
  u32 size;

  INLINE u32 rank() const { return lane_id() % size; }

  template <class V, class Join> INLINE V joined(V value, Join join) const {
    for (u32 distance = size / 2; distance > 0; distance /= 2) value = join(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
  }
};

struct WholeBlock {
  static constexpr u32 size = 1024;

  INLINE u32 rank() const { return threadIdx.x; }

  template <class V, class Join> INLINE V joined(V value, Join join) const {
    __shared__ V of_warps[32];
    __syncthreads();
    value = Lanes{32}.joined(value, join);
    if (lane_id() == 0) of_warps[threadIdx.x / 32] = value;
    __syncthreads();
    return Lanes{32}.joined(of_warps[lane_id()], join);
  }
};

// `out` may be `values`. Every thread of a warp calls this, or of a block if that is the team.
template <class Team, class T> INLINE void apply(Function function, Team team, const T* values, const T* pulls, T* out, u32 count) {
  auto each = [&](auto visit) {
#pragma unroll 4
    for (u32 at = team.rank(); at < count; at += team.size) visit(at, float(values[at]));
  };
  auto add = [](float a, float b) { return a + b; };
  float total = 0;
  if (function == SOFTMAX) {
    float top = -3.4028235e38f;
    each([&](u32, float value) { top = fmaxf(top, value); });
    top = team.joined(top, [](float a, float b) { return fmaxf(a, b); });
    each([&](u32, float value) { total += __expf(value - top); });
    total = team.joined(total, add);
    const float share = total == 0 ? 0 : 1 / total;
    each([&](u32 at, float value) { out[at] = T(__expf(value - top) * share); });
  } else if (function == SOFTMAX_GRADIENT) {
    each([&](u32 at, float value) { total += value * float(pulls[at]); });
    total = team.joined(total, add);
    each([&](u32 at, float value) { out[at] = T(value * (float(pulls[at]) - total)); });
  } else {
    // The high word ranks a value, with NaN first, and the low word its place.
    u64 best = 0;
    each([&](u32 at, float value) {
      const u32 size = min(__float_as_uint(fabsf(value)), 0x7f800001);
      best = max(best, u64(value < 0 ? 0x80000000 - size : 0x80000000 + size) << 32 | ~at);
    });
    best = team.joined(best, [](u64 a, u64 b) { return max(a, b); });
    each([&](u32 at, float) { out[at] = T(float(at == ~u32(best))); });
  }
}

template <class T> INLINE void short_rows(const Csr& m, Function function, const T* values, const T* pulls, u32 heads, T* out) {
  __shared__ float staged[WARPS][2][TASK_ENTRIES];
  if (thread_index() / 32 >= m.task_count) return;
  const Work work(m, thread_index() / 32);
  if (work.slot != WHOLE_ROWS) return;
  auto* own = staged[threadIdx.x / 32];
  const u32 lane = lane_id(), width = 32 >> (32 - __clz(work.rows - 1)), row = lane / width;
  const u32 begin = row ? work.end_of(m, row - 1) : 0, end = work.end_of(m, row);
  for (size_t head = blockIdx.y; head < heads; head += gridDim.y) {
    const size_t first = head * m.nnz + work.first_entry;
#pragma unroll
    for (u32 entry = lane; entry < TASK_ENTRIES + lane; entry += 32) {
      if (entry < work.entries) own[0][entry] = values[first + entry];
      if (entry < work.entries && pulls) own[1][entry] = pulls[first + entry];
    }
    __syncwarp();
    apply(function, Lanes{width}, own[0] + begin, own[1] + begin, own[0] + begin, end - begin);
    __syncwarp();
    for (u32 entry = lane; entry < work.entries; entry += 32) out[first + entry] = T(own[0][entry]);
  }
}

template <class T> INLINE void long_row(const Csr& m, const LongRow* rows, Function function, const T* values, const T* pulls, u32 heads, T* out) {
  const u32 row = rows[blockIdx.x].row, begin = m.starts[row];
  for (size_t head = blockIdx.y; head < heads; head += gridDim.y) {
    const size_t first = head * m.nnz + begin;
    apply(function, WholeBlock{}, values + first, pulls + first, out + first, m.starts[row + 1] - begin);
  }
}

#define DEFINE(T)                                                                                                                  \
  KERNEL short_rows_##T(Csr m, Function function, const T* values, const T* pulls, u32 heads, T* out) {                            \
    short_rows(m, function, values, pulls, heads, out);                                                                            \
  }                                                                                                                                \
  KERNEL __launch_bounds__(1024) long_row_##T(Csr m, const LongRow* rows, Function function, const T* values, const T* pulls, u32 heads, T* out) { \
    long_row(m, rows, function, values, pulls, heads, out);                                                                        \
  }
EACH_FLOAT(DEFINE)
