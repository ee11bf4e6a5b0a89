// Compressed sparse rows, cut into tasks.
//
//   starts   [rows + 1]    columns  [non-zeros]    values  [heads][non-zeros]
//   tasks    [count + 1]   a warp's work: up to 32 whole rows with up to 256 entries in all, or a piece of one longer row
#pragma once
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
  u32 task_count, rows, cols, nnz;
};
SHARED_LAYOUT(Csr, 40, AT(starts, 0) && AT(columns, 8) && AT(tasks, 16) && AT(task_count, 24) && AT(rows, 28) && AT(cols, 32) && AT(nnz, 36))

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

// How many of some rising items are no more than `value`.
template <class Item> INLINE u32 count_through(const Item* items, u32 count, Item value) {
  u32 low = 0;
  while (count > 0) {
    const u32 half = count / 2;
    if (items[low + half] <= value) low += half + 1, count -= half + 1;
    else count = half;
  }
  return low;
}

INLINE u32 row_of(const Csr& m, u32 entry) { return count_through(m.starts + 1, m.rows, entry); }
