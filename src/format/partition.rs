//! Cuts compressed rows into tasks of about equal work, the same on every machine.

pub const TASK_ENTRIES: usize = 256;
const TASK_ROWS: usize = 32;
/// The slot of a task that finishes its rows.
pub const WHOLE_ROWS: u32 = u32::MAX;

pub struct Partition {
    /// `[first row, first entry, slot]`, and one more to end the last. A task is a run of whole
    /// rows, or a piece of one long row, whose partial sums go to its slot.
    pub tasks: Vec<[u32; 3]>,
    /// `[row, first slot, slots]` of each long row.
    pub long_rows: Vec<[u32; 3]>,
}

impl Partition {
    pub fn new(starts: &[u32]) -> Self {
        let (mut tasks, mut long_rows) = (Vec::new(), Vec::new());
        let (rows, mut row, mut slots) = (starts.len() - 1, 0, 0);
        while row < rows {
            let ends = &starts[row + 1..=rows.min(row + TASK_ROWS)];
            let fitting = ends.partition_point(|&end| (end - starts[row]) as usize <= TASK_ENTRIES);
            if fitting > 0 {
                tasks.push([row as u32, starts[row], WHOLE_ROWS]);
            } else {
                let first_slot = slots;
                for entry in (starts[row]..starts[row + 1]).step_by(TASK_ENTRIES) {
                    tasks.push([row as u32, entry, slots]);
                    slots += 1;
                }
                long_rows.push([row as u32, first_slot, slots - first_slot]);
            }
            row += fitting.max(1);
        }
        tasks.push([rows as u32, starts[rows], WHOLE_ROWS]);
        tasks.shrink_to_fit();
        long_rows.shrink_to_fit();
        Self { tasks, long_rows }
    }

    pub fn slots(&self) -> usize {
        self.long_rows.last().map_or(0, |[_, first, count]| (first + count) as usize)
    }
}
