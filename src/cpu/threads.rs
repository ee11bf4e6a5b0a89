//! Runs a kernel's tasks on all cores, at a cost of well under a microsecond for each call.
//!
//! A decode step is hundreds of products of some 30 us each, and waking a thread takes as long. So
//! the caller always works itself and never waits for a helper to arrive, and helpers stay awake a
//! little for the next product, giving way to any thread that has work. They are threads of our own:
//! one of rayon's would keep the jobs under it waiting for as long as products came.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

const LINGER: Duration = Duration::from_micros(200);

static BOARD: Mutex<Board> = Mutex::new(Board { jobs: Vec::new(), helpers: 0, asleep: 0 });
static WAKE: Condvar = Condvar::new();
/// Counts the jobs, so that a helper that is awake need not take the lock to see a new one.
static POSTED: AtomicUsize = AtomicUsize::new(0);

struct Board {
    /// Each with how many more helpers may join it.
    jobs: Vec<(Arc<Job>, usize)>,
    helpers: usize,
    asleep: usize,
}

impl Board {
    fn lock() -> MutexGuard<'static, Self> {
        crate::lock::locked(&BOARD)
    }

    fn post(&mut self, job: Arc<Job>, wanted: usize) {
        self.jobs.push((job, wanted));
        POSTED.fetch_add(1, Ordering::Release);
        // Where no thread can be had, the caller does all the work.
        let start = || std::thread::Builder::new().name("candle-sparse".into()).spawn(help);
        while self.helpers < wanted && start().is_ok() {
            self.helpers += 1;
        }
        for _ in self.helpers - self.asleep..wanted.min(self.helpers) {
            WAKE.notify_one();
        }
    }

    fn join(&mut self) -> Option<Arc<Job>> {
        let is_open = |(job, seats): &&mut (Arc<Job>, usize)| {
            *seats > 0 && job.claimed.load(Ordering::Relaxed) < job.count
        };
        let (job, seats) = self.jobs.iter_mut().find(is_open)?;
        *seats -= 1;
        Some(job.clone())
    }
}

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

thread_local! {
    static IS_ALONE: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
    static LENDER: std::cell::Cell<Option<Lender>> = const { std::cell::Cell::new(None) };
}

/// Calls a function on each of another pool's threads and on this one, and returns when all have.
pub type Lender = fn(&(dyn Fn() + Sync));

/// Runs `body` with this thread's kernels on another pool's threads.
pub fn borrowing<R>(lender: Lender, body: impl FnOnce() -> R) -> R {
    let before = LENDER.replace(Some(lender));
    let result = body();
    LENDER.set(before);
    result
}

/// As many as the caller's rayon pool has.
pub fn count() -> usize {
    if IS_ALONE.get() { 1 } else { rayon::current_num_threads() }
}

/// Runs `body` with its kernels on this thread only and in this set, for work that is already divided among the cores.
pub fn alone<R>(set: super::InstructionSet, body: impl FnOnce() -> R) -> R {
    let before = IS_ALONE.replace(true);
    let result = set.scope(body);
    IS_ALONE.set(before);
    result
}

/// The result of `task` for each index below `tasks`. Each runs `alone`, in the caller's set.
pub fn each_alone<R: Send>(tasks: usize, task: impl Fn(usize) -> R + Sync) -> Vec<R> {
    let (set, results) =
        (super::InstructionSet::current(), Vec::from_iter((0..tasks).map(|_| Mutex::new(None))));
    run(tasks, |index| *crate::lock::locked(&results[index]) = Some(alone(set, || task(index))));
    results.iter().filter_map(|result| crate::lock::locked(result).take()).collect()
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
    // A task that runs a kernel itself must not ask the lender again.
    if let Some(lender) = LENDER.take() {
        lender(&|| job.work());
        LENDER.set(Some(lender));
    } else {
        Board::lock().post(job.clone(), wanted);
        job.work();
        Board::lock().jobs.retain(|(other, _)| !Arc::ptr_eq(other, &job));
    }
    let mut spins = 0u32;
    while job.finished.load(Ordering::Acquire) < tasks {
        spins = spins.saturating_add(1);
        if spins < 1000 { std::hint::spin_loop() } else { std::thread::yield_now() }
    }
    assert!(!job.panicked.load(Ordering::Relaxed), "a kernel task panicked");
}

fn help() {
    let mut idle_since = Instant::now();
    loop {
        let mut board = Board::lock();
        let seen = POSTED.load(Ordering::Acquire);
        if let Some(job) = board.join() {
            drop(board);
            job.work();
            idle_since = Instant::now();
        } else if idle_since.elapsed() >= LINGER {
            board.asleep += 1;
            WAKE.wait(board).unwrap_or_else(PoisonError::into_inner).asleep -= 1;
            idle_since = Instant::now();
            continue;
        } else {
            drop(board);
        }
        while POSTED.load(Ordering::Acquire) == seen && idle_since.elapsed() < LINGER {
            std::thread::yield_now();
        }
    }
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
