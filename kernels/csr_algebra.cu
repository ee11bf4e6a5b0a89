// Makes new rows of csr.cuh from others, one thread an item. sort.cu has the steps in between.
//
//   transpose   --key_by_column--> (sort) --> find_starts, find_rows
//   product     --measure_rows--> (the host takes some rows at a time) --count_terms--> (running sums) --list_terms-->
//               (sort) --add_terms--> (running sums) --> find_starts, keep_sums
//
// A term's key is its row among those taken, above `column_bits` of its column.
#include "csr.cuh"
#include "row_bitmap.cuh"

KERNEL key_by_column(Csr m, u64* keys, u32* order) {
  if (thread_index() < m.nnz) keys[thread_index()] = m.columns[thread_index()], order[thread_index()] = thread_index();
}

// `entries` is null for all, in their order.
KERNEL find_rows(Csr m, const u32* entries, u32* rows) {
  if (thread_index() < m.nnz) rows[thread_index()] = row_of(m, entries ? entries[thread_index()] : thread_index());
}

// Where each row starts among sorted keys or, unless `slots` is null, the slot of that key.
KERNEL find_starts(const u64* keys, u32 count, u32 column_bits, const u32* slots, u32 rows, u32* starts) {
  if (thread_index() > rows) return;
  const u32 first = thread_index() ? count_through(keys, count, (u64(thread_index()) << column_bits) - 1) : 0;
  starts[thread_index()] = slots ? slots[first] : first;
}

INLINE u32 length_of(const Csr& m, u32 row) { return m.starts[row + 1] - m.starts[row]; }

// Into zeros: for each row of the product its terms, and the most that one entry of `a` brings.
KERNEL measure_rows(Csr a, Csr b, uint2* sizes) {
  if (thread_index() >= a.nnz) return;
  const u32 row = row_of(a, thread_index()), length = length_of(b, a.columns[thread_index()]);
  atomicAdd(&sizes[row].x, length), atomicMax(&sizes[row].y, length);
}

// The rows that are taken, and their entries of `a`.
struct Taken {
  u32 first_row, first_entry, entries, terms, column_bits;
};
SHARED_LAYOUT(Taken, 20, AT(first_row, 0) && AT(first_entry, 4) && AT(entries, 8) && AT(terms, 12) && AT(column_bits, 16))

KERNEL count_terms(Csr a, Csr b, Taken taken, u32* counts) {
  if (thread_index() < taken.entries) counts[thread_index()] = length_of(b, a.columns[taken.first_entry + thread_index()]);
}

template <class T> INLINE void list_terms(const Csr& a, const T* of_a, const Csr& b, const T* of_b, Taken taken, const u32* offsets, u64* keys, float* terms) {
  if (thread_index() >= taken.terms) return;
  const u32 term = thread_index(), index = count_through(offsets, taken.entries, term) - 1, entry = taken.first_entry + index;
  const u32 other = b.starts[a.columns[entry]] + term - offsets[index];
  keys[term] = u64(row_of(a, entry) - taken.first_row) << taken.column_bits | b.columns[other];
  terms[term] = float(of_a[entry]) * float(of_b[other]);
}

// The first of equal keys takes their sum, and stays unless that is zero. `too_large` gets the bits of a sum that T cannot hold.
template <class T> INLINE void add_terms(const u64* keys, const float* terms, u32 count, T* sums, u32* stays, u32* too_large) {
  const u32 first = thread_index();
  if (thread_index() > count) return;
  double sum = 0;
  if (first < count && (first == 0 || keys[first - 1] != keys[first]))
    for (u32 at = first; at < count && keys[at] == keys[first]; at++) sum += terms[at];
  const T rounded = T(float(sum));
  sums[first] = rounded, stays[first] = float(rounded) != 0;
  if (isinf(float(rounded)) && !isinf(float(sum))) atomicMax(too_large, __float_as_uint(float(sum)));
}

template <class T> INLINE void keep_sums(const u64* keys, const T* sums, const u32* slots, Taken taken, u32* columns, T* values) {
  const size_t at = thread_index();
  if (at < taken.terms && slots[at] < slots[at + 1]) columns[slots[at]] = keys[at] & bits_below(taken.column_bits), values[slots[at]] = sums[at];
}

#define DEFINE(T)                                                                                                          \
  KERNEL list_terms_##T(Csr a, const T* of_a, Csr b, const T* of_b, Taken taken, const u32* offsets, u64* keys, float* terms) { \
    list_terms(a, of_a, b, of_b, taken, offsets, keys, terms);                                                             \
  }                                                                                                                        \
  KERNEL add_terms_##T(const u64* keys, const float* terms, u32 count, T* sums, u32* stays, u32* too_large) {              \
    add_terms(keys, terms, count, sums, stays, too_large);                                                                 \
  }                                                                                                                        \
  KERNEL keep_sums_##T(const u64* keys, const T* sums, const u32* slots, Taken taken, u32* columns, T* values) {           \
    keep_sums(keys, sums, slots, taken, columns, values);                                                                  \
  }                                                                                                                        \
  KERNEL reorder_##T(const T* values, const u32* order, u32 count, T* reordered) {                                         \
    if (thread_index() < count) reordered[thread_index()] = values[order[thread_index()]];                                 \
  }
EACH_FLOAT(DEFINE)

// From and to a row bitmap, whose values lie in the same order. One thread a span, and one more for the last start.
KERNEL list_bits(RowBitmap m, u32 nnz, u32* starts, u32* columns) {
  const size_t row = thread_index() / m.spans, index = thread_index() % m.spans;
  if (row == m.rows && index == 0) starts[row] = nnz;
  if (row >= m.rows) return;
  const Span span = m.span(row, index);
  if (index == 0) starts[row] = span.rank;
  for (u32 word = 0, next = span.rank; word < 4; word++)
    for (u32 bits = span.word(word); bits; bits &= bits - 1) columns[next++] = index * SPAN + 32 * word + __ffs(bits) - 1;
}

KERNEL set_bits(Csr m, u32 spans, uint4* masks, u32* ranks) {
  const size_t row = thread_index() / spans;
  if (row >= m.rows) return;
  const u32 left = thread_index() % spans * SPAN, begin = m.starts[row], end = m.starts[row + 1];
  u32 at = ranks[thread_index()] = begin + (left ? count_through(m.columns + begin, end - begin, left - 1) : 0), words[4] = {};
#pragma unroll
  for (u32 word = 0; word < 4; word++)
    for (; at < end && m.columns[at] < left + 32 * (word + 1); at++) words[word] |= 1u << m.columns[at] % 32;
  masks[thread_index()] = {words[0], words[1], words[2], words[3]};
}
