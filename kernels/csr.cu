// The rows of csr.cuh times dense matrices, and the product of two dense ones sampled at the non-zeros.
//
//   x  [heads][cols][n]     y  [heads][rows][n]     partial  [heads][slots][n]: the sums of long rows' pieces, joined later
//
// The grid's height takes one head after another, so that a head's x stays in L2.
#include "csr.cuh"

template <class T> struct SpmmParams {
  const T *values, *x, *bias;
  T* y;
  float* partial;
  const u32* order;  // where each entry has its value, or null for its own place
  u32 n, heads, slots;

  INLINE SpmmParams of_head(const Csr& m, size_t head) const {
    return {values + head * m.nnz, x + head * m.cols * n, bias, y + head * m.rows * n, partial + head * slots * n, order, n};
  }

  INLINE T value(u32 entry) const { return order ? values[__ldcs(order + entry)] : __ldcs(values + entry); }

  // Calls visit(one head's operands, the first of `width` columns) for this block's share of those.
  template <class Visit> INLINE void each_span(const Csr& m, u32 width, Visit visit) const {
    const u32 spans = div_ceil(n, width);
    for (u32 job = blockIdx.y; job < heads * spans; job += gridDim.y) visit(of_head(m, job / spans), job % spans * width);
  }

  template <int N> INLINE void store(u32 row, u32 slot, u32 column, const Pack<float, N>& sums) const {
    if (slot != WHOLE_ROWS) return void(*reinterpret_cast<Pack<float, N>*>(partial + size_t(slot) * n + column) = sums);
    Pack<T, N> outputs;
#pragma unroll
    for (int i = 0; i < N; i++) outputs.at[i] = T(sums.at[i] + (bias ? float(bias[row]) : 0));
    *reinterpret_cast<Pack<T, N>*>(y + size_t(row) * n + column) = outputs;
  }
};
SHARED_LAYOUT(SpmmParams<f32>, 64, AT(values, 0) && AT(x, 8) && AT(bias, 16) && AT(y, 24) && AT(partial, 32) && AT(order, 40) && AT(n, 48) && AT(heads, 52) && AT(slots, 56))

// For few columns: the lanes take different entries.
template <class T> INLINE void narrow_product(const Csr& m, const SpmmParams<T>& all) {
  __shared__ float products[WARPS][TASK_ENTRIES];
  admit_next_kernel();
  if (thread_index() / 32 >= m.task_count) return;
  const Work work(m, thread_index() / 32);
  float* own = products[threadIdx.x / 32];
  const u32 lane = lane_id(), width = 32 >> (32 - __clz(work.rows - 1)), row = lane / width;
  const u32 begin = row ? work.end_of(m, row - 1) : 0, end = work.end_of(m, row);
  u32 columns[TASK_ENTRIES / 32];
  T values[TASK_ENTRIES / 32], inputs[TASK_ENTRIES / 32];
  auto each_entry = [&](auto step) {
#pragma unroll
    for (u32 i = 0; i < TASK_ENTRIES / 32; i++)
      if (32 * i + lane < work.entries) step(i, 32 * i + lane);
  };
  each_entry([&](u32 i, u32 entry) { columns[i] = __ldcs(m.columns + work.first_entry + entry); });
  // The values may be trained, so they are no weights that never change.
  await_earlier_kernels();
  all.each_span(m, 1, [&](const SpmmParams<T>& p, u32 column) {
    each_entry([&](u32 i, u32 entry) { values[i] = p.value(work.first_entry + entry); });
    each_entry([&](u32 i, u32) { inputs[i] = p.x[size_t(columns[i]) * p.n + column]; });
    each_entry([&](u32 i, u32 entry) { own[entry] = float(values[i]) * float(inputs[i]); });
    __syncwarp();
    float sum = 0;
    for (u32 entry = begin + lane % width; entry < end; entry += width) sum += own[entry];
    sum = warp_sum(sum, width);
    if (lane % width == 0 && row < work.rows) p.store(work.first_row + row, work.slot, column, Pack<float, 1>{sum});
    __syncwarp();
  });
}

// For heads of a few fours of columns: a pair of lanes takes eight columns of an entry, and then the warp adds up each row.
template <class T> INLINE void paired_product(const Csr& m, const SpmmParams<T>& all) {
  constexpr int IN_FLIGHT = 8;
  __shared__ Pack<float, 4> products[WARPS][TASK_ENTRIES][2];
  if (thread_index() / 32 >= m.task_count) return;
  const Work work(m, thread_index() / 32);
  auto* own = products[threadIdx.x / 32];
  const u32 lane = lane_id(), ends = work.end_of(m, lane);
  all.each_span(m, 8, [&](const SpmmParams<T>& p, u32 first_column) {
    for (u32 first = lane / 2; first < work.entries; first += 16 * IN_FLIGHT) {
      Pack<T, 4> x[IN_FLIGHT];
      T values[IN_FLIGHT];
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; i++) {
        const u32 entry = work.first_entry + min(first + 16 * i, work.entries - 1);
        x[i] = *reinterpret_cast<const Pack<T, 4>*>(p.x + size_t(__ldcs(m.columns + entry)) * p.n + min(first_column + lane % 2 * 4, p.n - 4));
        values[i] = p.value(entry);
      }
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; i++) {
        const float value = values[i];
        own[first + 16 * i][lane % 2] = {value * float(x[i].at[0]), value * float(x[i].at[1]), value * float(x[i].at[2]), value * float(x[i].at[3])};
      }
    }
    __syncwarp();
    for (u32 row = 0, begin = 0; row < work.rows; row++) {
      const u32 end = __shfl_sync(ALL_LANES, ends, row);
      float sum = 0;
      for (u32 at = 8 * begin + lane; at < 8 * end; at += 32) sum += reinterpret_cast<const float*>(own)[at];
      sum += __shfl_xor_sync(ALL_LANES, sum, 8), sum += __shfl_xor_sync(ALL_LANES, sum, 16);
      if (lane < min(8, p.n - first_column)) p.store(work.first_row + row, work.slot, first_column + lane, Pack<float, 1>{sum});
      begin = end;
    }
    __syncwarp();
  });
}

// For many columns: each lane takes N of them, and the warp walks the entries together.
template <class T, int N> INLINE void wide_product(const Csr& m, const SpmmParams<T>& all) {
  constexpr int IN_FLIGHT = 8;
  __shared__ u32 all_columns[WARPS][TASK_ENTRIES];
  __shared__ float all_values[WARPS][TASK_ENTRIES];
  if (thread_index() / 32 >= m.task_count) return;
  const Work work(m, thread_index() / 32);
  u32* columns = all_columns[threadIdx.x / 32];
  float* values = all_values[threadIdx.x / 32];
  const u32 ends = work.end_of(m, lane_id());
  all.each_span(m, 32 * N, [&](const SpmmParams<T>& p, u32 first_column) {
#pragma unroll 4
    for (u32 entry = lane_id(); entry < work.entries; entry += 32)
      columns[entry] = __ldcs(m.columns + work.first_entry + entry), values[entry] = p.value(work.first_entry + entry);
    __syncwarp();
    const u32 column = min(first_column + lane_id() * N, p.n - N);
    Pack<float, N> sums = {};
    u32 row = 0, end = __shfl_sync(ALL_LANES, ends, 0);
    auto finish_row = [&] {
      if (first_column + lane_id() * N < p.n) p.store(work.first_row + row, work.slot, column, sums);
      sums = {}, end = __shfl_sync(ALL_LANES, ends, ++row);
    };
    for (u32 first = 0; first < work.entries; first += IN_FLIGHT) {
      Pack<T, N> x[IN_FLIGHT];
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; i++)
        x[i] = *reinterpret_cast<const Pack<T, N>*>(p.x + size_t(columns[min(first + i, work.entries - 1)]) * p.n + column);
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; i++) {
        if (first + i >= work.entries) break;
        while (first + i == end) finish_row();
#pragma unroll
        for (int j = 0; j < N; j++) sums.at[j] += values[first + i] * float(x[i].at[j]);
      }
    }
    while (row < work.rows) finish_row();
    __syncwarp();
  });
}

// One block of columns x slots a long row: both are powers of two, with up to 256 threads in all.
template <class T> INLINE void join(const Csr& m, const LongRow* long_rows, const SpmmParams<T>& all) {
  __shared__ float sums[256];
  const LongRow own = long_rows[blockIdx.x];
  const u32 thread = threadIdx.y * blockDim.x + threadIdx.x;
  admit_next_kernel();
  await_earlier_kernels();
  all.each_span(m, blockDim.x, [&](const SpmmParams<T>& p, u32 first_column) {
    const u32 column = min(first_column + threadIdx.x, p.n - 1);
    float sum = 0;
    for (u32 slot = threadIdx.y; slot < own.slots; slot += blockDim.y) sum += p.partial[size_t(own.first_slot + slot) * p.n + column];
    sums[thread] = sum;
    for (u32 half = blockDim.x * blockDim.y / 2; half >= blockDim.x; half /= 2) {
      __syncthreads();
      if (thread < half) sums[thread] += sums[thread + half];
    }
    if (threadIdx.y == 0 && first_column + threadIdx.x < p.n) p.store(own.row, WHOLE_ROWS, column, Pack<float, 1>{sums[thread]});
    __syncthreads();
  });
}

// out[entry] = left[its row] . right[its column]. A team of `lanes` takes an entry, and each lane N columns at a time.
template <class T, int N> INLINE void sampled_product(const Csr& m, const T* all_left, const T* all_right, u32 n, u32 heads, u32 lanes, T* out) {
  constexpr int IN_FLIGHT = 4;
  __shared__ u32 all_columns[WARPS][TASK_ENTRIES];
  __shared__ float all_sums[WARPS][TASK_ENTRIES];
  __shared__ u8 all_rows[WARPS][TASK_ENTRIES];
  if (thread_index() / 32 >= m.task_count) return;
  const Work work(m, thread_index() / 32);
  const u32 lane = lane_id(), warp = threadIdx.x / 32, ends = work.end_of(m, lane), teams = 32 / lanes;
#pragma unroll 4
  for (u32 first = 0; first < work.entries; first += 32) {
    const u32 entry = min(first + lane, work.entries - 1), column = __ldcs(m.columns + work.first_entry + entry);
    u32 row = 0;
#pragma unroll
    for (u32 step = 16; step > 0; step /= 2) row += __shfl_sync(ALL_LANES, ends, row + step - 1) <= entry ? step : 0;
    all_columns[warp][first + lane] = column, all_rows[warp][first + lane] = row;
  }
  for (size_t head = blockIdx.y; head < heads; head += gridDim.y) {
    const T *left = all_left + (head * m.rows + work.first_row) * n, *right = all_right + head * m.cols * n;
    __syncwarp();
    for (u32 first = 0; first < work.entries; first += teams * IN_FLIGHT) {
      const T *a[IN_FLIGHT], *b[IN_FLIGHT];
      float sums[IN_FLIGHT] = {};
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; i++) {
        const u32 entry = min(first + i * teams + lane / lanes, work.entries - 1);
        a[i] = left + size_t(all_rows[warp][entry]) * n, b[i] = right + size_t(all_columns[warp][entry]) * n;
      }
      // Unrolled, it takes so many registers that fewer rows are on their way.
#pragma unroll 1
      for (u32 at = lane % lanes * N; at < n; at += lanes * N) {
        Pack<T, N> own[IN_FLIGHT], other[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) other[i] = *reinterpret_cast<const Pack<T, N>*>(b[i] + at), own[i] = *reinterpret_cast<const Pack<T, N>*>(a[i] + at);
#pragma unroll
        for (int i = 0; i < IN_FLIGHT * N; i++) sums[i / N] += float(own[i / N].at[i % N]) * float(other[i / N].at[i % N]);
      }
      for (u32 distance = lanes / 2; distance > 0; distance /= 2)
#pragma unroll
        for (float& sum : sums) sum += __shfl_xor_sync(ALL_LANES, sum, distance);
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; i++)
        if (lane % lanes == 0) all_sums[warp][first + i * teams + lane / lanes] = sums[i];
    }
    __syncwarp();
    for (u32 entry = lane; entry < work.entries; entry += 32) __stcs(out + head * m.nnz + work.first_entry + entry, T(all_sums[warp][entry]));
  }
}

// Into a zeroed [rows][cols] matrix.
template <class T> INLINE void expand(const Csr& m, const T* values, T* dense) {
  if (thread_index() / 32 >= m.task_count) return;
  const Work work(m, thread_index() / 32);
  for (u32 row = 0, begin = 0; row < work.rows; begin = work.end_of(m, row++))
    for (u32 entry = work.first_entry + begin + lane_id(); entry < work.first_entry + work.end_of(m, row); entry += 32)
      dense[size_t(work.first_row + row) * m.cols + m.columns[entry]] = values[entry];
}

#define DEFINE_WIDE(T, N) KERNEL wide_##N##_##T(Csr m, SpmmParams<T> p) { wide_product<T, N>(m, p); }
#define DEFINE_SAMPLED(T, N)                                                                       \
  KERNEL sampled_##N##_##T(Csr m, const T* left, const T* right, u32 n, u32 heads, u32 lanes, T* out) { \
    sampled_product<T, N>(m, left, right, n, heads, lanes, out);                                   \
  }
#define DEFINE(T)                                                                                  \
  KERNEL narrow_##T(Csr m, SpmmParams<T> p) { narrow_product(m, p); }                              \
  KERNEL paired_##T(Csr m, SpmmParams<T> p) { paired_product(m, p); }                              \
  DEFINE_WIDE(T, 1) DEFINE_WIDE(T, 2) DEFINE_WIDE(T, 4) DEFINE_SAMPLED(T, 1) DEFINE_SAMPLED(T, 4)  \
  KERNEL join_##T(Csr m, const LongRow* long_rows, SpmmParams<T> p) { join(m, long_rows, p); }     \
  KERNEL expand_##T(Csr m, const T* values, T* dense) { expand(m, values, dense); }
EACH_FLOAT(DEFINE)
