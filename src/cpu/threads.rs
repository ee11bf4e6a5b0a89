//! Runs a kernel's tasks on all cores, at a cost of well under a microsecond for each call.
//!
//! A decode step is hundreds of products of some 30 us each, and waking a thread takes as long. So
//! the caller always works itself and never waits for a helper to arrive, and helpers stay a little
//! for the next product. They are rayon's own threads and run its other jobs while they wait, so
//! they do not compete with Candle's operators for the cores.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

const LINGER: Duration = Duration::from_micros(200);

static LATEST: Mutex<Option<Arc<Job>>> = Mutex::new(None);
static POSTED: AtomicUsize = AtomicUsize::new(0);
static HELPERS: AtomicUsize = AtomicUsize::new(0);

type Task<'a> = dyn Fn(usize) + Sync + 'a;

struct Job {
    task: *const Task<'static>,
    count: usize,
    claimed: AtomicUsize,
    finished: AtomicUsize,
    panicked: AtomicBool,
}

// SAFETY: `task` points to a `Sync` closure, and the rest is atomic.
unsafe impl Send for Job {}
// SAFETY: as above.
unsafe impl Sync for Job {}

impl Job {
    fn work(&self) {
        let mut done = 0;
        let claim = || self.claimed.fetch_add(1, Ordering::Relaxed);
        for index in std::iter::repeat_with(claim).take_while(|&index| index < self.count) {
            // SAFETY: `run` keeps the closure alive until every claimed task counts as finished.
            if catch_unwind(AssertUnwindSafe(|| unsafe { (*self.task)(index) })).is_err() {
                self.panicked.store(true, Ordering::Relaxed);
            }
            done += 1;
        }
        self.finished.fetch_add(done, Ordering::Release);
    }
}

pub fn count() -> usize {
    rayon::current_num_threads()
}

/// How many of `items` make one task, if each takes about `cycles`.
pub fn items_per_task(items: usize, cycles: usize) -> usize {
    const LEAST_CYCLES: usize = 8_000;
    const TASKS_PER_THREAD: usize = 8;
    items.div_ceil(count() * TASKS_PER_THREAD).max(LEAST_CYCLES.div_ceil(cycles.max(1)))
}

/// Calls `task` once with each index below `tasks`.
pub fn run(tasks: usize, task: impl Fn(usize) + Sync) {
    let wanted = count().min(tasks).saturating_sub(1);
    if wanted == 0 {
        return (0..tasks).for_each(task);
    }
    let job = Arc::new(Job {
        // SAFETY: only the lifetime changes, and `Job::work` says why that holds.
        task: unsafe { std::mem::transmute::<*const Task<'_>, *const Task<'static>>(&task) },
        count: tasks,
        claimed: AtomicUsize::new(0),
        finished: AtomicUsize::new(0),
        panicked: AtomicBool::new(false),
    });
    *LATEST.lock().unwrap_or_else(PoisonError::into_inner) = Some(job.clone());
    POSTED.fetch_add(1, Ordering::Release);
    for _ in HELPERS.fetch_max(wanted, Ordering::Relaxed)..wanted {
        rayon::spawn(help);
    }
    job.work();
    let mut spins = 0u32;
    while job.finished.load(Ordering::Acquire) < tasks {
        spins = spins.saturating_add(1);
        if spins < 1000 { std::hint::spin_loop() } else { std::thread::yield_now() }
    }
    assert!(!job.panicked.load(Ordering::Relaxed), "a kernel task panicked");
}

fn help() {
    let (mut seen, mut idle_since) = (0, Instant::now());
    while idle_since.elapsed() < LINGER {
        let posted = POSTED.load(Ordering::Acquire);
        if posted == seen {
            rayon::yield_now();
            std::thread::yield_now();
            continue;
        }
        seen = posted;
        let job = LATEST.lock().unwrap_or_else(PoisonError::into_inner).clone();
        job.inspect(|job| job.work());
        idle_since = Instant::now();
    }
    HELPERS.fetch_sub(1, Ordering::Relaxed);
}

/// A buffer whose disjoint parts the tasks write.
#[derive(Clone, Copy)]
pub struct Shared<T>(*mut T);

// SAFETY: it only carries an address; whoever writes through it keeps to parts of their own.
unsafe impl<T: Send> Sync for Shared<T> {}

impl<T> Shared<T> {
    pub fn new(start: *mut T) -> Self {
        Self(start)
    }

    #[inline(always)]
    pub fn at(&self, offset: usize) -> *mut T {
        self.0.wrapping_add(offset)
    }
}
