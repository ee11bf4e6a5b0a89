// Compressed sparse rows times a dense [cols][n] matrix, and the product sampled at the non-zeros.
//
//   starts   [rows + 1]    columns, values  [non-zeros]
//   tasks    [count + 1]   a warp's work: up to 32 whole rows with up to 256 entries in all, or a piece
//                          of one longer row, whose sums go to partial[slot][n] and are joined later
#include "common.cuh"

constexpr u32 TASK_ENTRIES = 256, WARPS = 4, WHOLE_ROWS = ~0u;

struct Task {
  u32 row, entry, slot;
};

struct LongRow {
  u32 row, first_slot, slots;
};

struct Csr {
  const u32 *starts, *columns;
  const Task* tasks;
  u32 task_count;
};
SHARED_LAYOUT(Csr, 32, AT(starts, 0) && AT(columns, 8) && AT(tasks, 16) && AT(task_count, 24))

struct Work {
  u32 first_row, rows, first_entry, entries, slot;

  INLINE Work(const Csr& m, u32 index) {
    const Task own = m.tasks[index], next = m.tasks[index + 1];
    first_row = own.row, first_entry = own.entry, slot = own.slot;
    rows = slot == WHOLE_ROWS ? next.row - own.row : 1, entries = next.entry - own.entry;
  }

  // Where the task's row `index` ends among its entries.
  INLINE u32 end_of(const Csr& m, u32 index) const {
    return index < rows && slot == WHOLE_ROWS ? m.starts[first_row + index + 1] - first_entry : entries;
  }
};

template <class T> struct SpmmParams {
  const T *values, *x, *bias;
  T* y;
  float* partial;
  u32 n;

  template <int N> INLINE void store(u32 row, u32 slot, u32 column, const Pack<float, N>& sums) const {
    if (slot != WHOLE_ROWS) return void(*reinterpret_cast<Pack<float, N>*>(partial + size_t(slot) * n + column) = sums);
    Pack<T, N> outputs;
#pragma unroll
    for (int i = 0; i < N; i++) outputs.at[i] = T(sums.at[i] + (bias ? float(bias[row]) : 0));
    *reinterpret_cast<Pack<T, N>*>(y + size_t(row) * n + column) = outputs;
  }
};
SHARED_LAYOUT(SpmmParams<f32>, 48, AT(values, 0) && AT(x, 8) && AT(bias, 16) && AT(y, 24) && AT(partial, 32) && AT(n, 40))

// For few columns: the lanes take different entries, and blockIdx.y is the column.
template <class T> INLINE void narrow_product(const Csr& m, const SpmmParams<T>& p) {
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
  each_entry([&](u32 i, u32 entry) { values[i] = __ldcs(p.values + work.first_entry + entry); });
  each_entry([&](u32 i, u32) { inputs[i] = p.x[size_t(columns[i]) * p.n + blockIdx.y]; });
  each_entry([&](u32 i, u32 entry) { own[entry] = float(values[i]) * float(inputs[i]); });
  __syncwarp();
  float sum = 0;
  for (u32 entry = begin + lane % width; entry < end; entry += width) sum += own[entry];
  sum = warp_sum(sum, width);
  if (lane % width == 0 && row < work.rows) p.store(work.first_row + row, work.slot, blockIdx.y, Pack<float, 1>{sum});
}

// For many columns: each lane takes N of them, and the warp walks the entries together.
template <class T, int N> INLINE void wide_product(const Csr& m, const SpmmParams<T>& p) {
  constexpr int IN_FLIGHT = 8;
  __shared__ u32 all_columns[WARPS][TASK_ENTRIES];
  __shared__ float all_values[WARPS][TASK_ENTRIES];
  if (thread_index() / 32 >= m.task_count) return;
  const Work work(m, thread_index() / 32);
  u32* columns = all_columns[threadIdx.x / 32];
  float* values = all_values[threadIdx.x / 32];
  for (u32 entry = lane_id(); entry < work.entries; entry += 32)
    columns[entry] = __ldcs(m.columns + work.first_entry + entry), values[entry] = __ldcs(p.values + work.first_entry + entry);
  const u32 ends = work.end_of(m, lane_id());
  __syncwarp();
  for (u32 first_column = blockIdx.y * 32 * N; first_column < p.n; first_column += gridDim.y * 32 * N) {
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
  }
}

// One block of columns x slots a long row: both are powers of two, with up to 256 threads in all.
template <class T> INLINE void join(const LongRow* long_rows, const SpmmParams<T>& p) {
  __shared__ float sums[256];
  const LongRow own = long_rows[blockIdx.x];
  const u32 thread = threadIdx.y * blockDim.x + threadIdx.x;
  admit_next_kernel();
  await_earlier_kernels();
  for (u32 first_column = blockIdx.y * blockDim.x; first_column < p.n; first_column += gridDim.y * blockDim.x) {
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
  }
}

// out[entry] = left[its row] . right[its column], with eight lanes to an entry.
template <class T> INLINE void sampled_product(const Csr& m, const T* left, const T* right, u32 n, T* out) {
  if (thread_index() / 32 >= m.task_count) return;
  const Work work(m, thread_index() / 32);
  for (u32 row = 0, begin = 0; row < work.rows; row++) {
    const u32 end = work.end_of(m, row);
    const T* a = left + size_t(work.first_row + row) * n;
    for (u32 first = begin; first < end; first += 4) {
      const u32 entry = first + lane_id() / 8;
      const T* b = right + size_t(m.columns[work.first_entry + min(entry, end - 1)]) * n;
      float sum = 0;
#pragma unroll 4
      for (u32 i = lane_id() % 8; i < n; i += 8) sum += float(a[i]) * float(b[i]);
      sum = warp_sum(sum, 8);
      if (lane_id() % 8 == 0 && entry < end) out[work.first_entry + entry] = T(sum);
    }
    begin = end;
  }
}

// Into a zeroed [rows][cols] matrix.
template <class T> INLINE void expand(const Csr& m, const T* values, T* dense, u32 cols) {
  if (thread_index() / 32 >= m.task_count) return;
  const Work work(m, thread_index() / 32);
  for (u32 row = 0, begin = 0; row < work.rows; begin = work.end_of(m, row++))
    for (u32 entry = work.first_entry + begin + lane_id(); entry < work.first_entry + work.end_of(m, row); entry += 32)
      dense[size_t(work.first_row + row) * cols + m.columns[entry]] = values[entry];
}

#define DEFINE(T)                                                                                        \
  KERNEL narrow_##T(Csr m, SpmmParams<T> p) { narrow_product(m, p); }                                        \
  KERNEL wide_1_##T(Csr m, SpmmParams<T> p) { wide_product<T, 1>(m, p); }                                    \
  KERNEL wide_2_##T(Csr m, SpmmParams<T> p) { wide_product<T, 2>(m, p); }                                    \
  KERNEL wide_4_##T(Csr m, SpmmParams<T> p) { wide_product<T, 4>(m, p); }                                    \
  KERNEL join_##T(const LongRow* long_rows, SpmmParams<T> p) { join(long_rows, p); }                         \
  KERNEL sampled_##T(Csr m, const T* left, const T* right, u32 n, T* out) { sampled_product(m, left, right, n, out); } \
  KERNEL expand_##T(Csr m, const T* values, T* dense, u32 cols) { expand(m, values, dense, cols); }
EACH_FLOAT(DEFINE)
