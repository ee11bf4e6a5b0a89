//! What a long job tells its caller while it runs.

/// A job's progress, or something that its user should know.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub enum Event<'a> {
    /// A task has come this far. Each task starts at 0.
    Progress {
        /// Such as `pruning layers`.
        task: &'static str,
        /// Its finished steps.
        done: usize,
        /// All its steps, where that is known.
        total: Option<usize>,
    },
    /// A step of a recovery has ended.
    Training {
        /// The loss of each step so far.
        losses: &'a [f64],
        /// How much of the run is over, from 0 to 1.
        done: f64,
    },
    /// A line for a log.
    Note(&'a str),
    /// The job goes on, but its result may be poor.
    Warning(&'a str),
}

pub(super) type Listener<'a> = &'a mut dyn FnMut(Event);

/// Starts a task. The result is called with the steps that each piece of work adds.
pub(super) fn task<'a>(
    listener: Listener<'a>,
    task: &'static str,
    total: usize,
) -> impl FnMut(usize) + 'a {
    let mut done = 0;
    let mut advance = move |steps| {
        done += steps;
        listener(Event::Progress { task, done, total: Some(total) })
    };
    advance(0);
    advance
}

pub(super) fn warn(listener: Listener, message: String) {
    listener(Event::Warning(&message))
}
