//! The error of the parts that name no framework.

/// Says what came, and what was expected in its place.
///
/// It converts with `?` into `candle_core::Error`, which the calls on tensors return themselves.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    message: String,
}

pub(crate) type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub(crate) fn new(message: impl Into<String>) -> Self {
        Self { message: message.into() }
    }
}

#[cfg(feature = "candle")]
impl From<Error> for candle_core::Error {
    fn from(error: Error) -> Self {
        Self::Msg(error.message)
    }
}

/// Puts a path before an error.
pub(crate) fn at<E: std::fmt::Display>(path: &std::path::Path) -> impl Fn(E) -> Error {
    move |error| Error::new(format!("{path:?}: {error}"))
}

/// Puts a layer's name before an error.
pub(crate) fn in_layer<E: std::fmt::Display + From<Error>>(name: &str) -> impl Fn(E) -> E {
    move |error| Error::new(format!("layer {name:?}: {error}")).into()
}

/// Returns a formatted error, of whichever type the function has.
macro_rules! fail {
    ($($message:tt)+) => {
        return Err($crate::Error::new(format!($($message)+)).into())
    };
}

/// Fails unless a condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if let false = $condition {
            $crate::error::fail!($($message)+)
        }
    };
}

pub(crate) use {ensure, fail};

/// `count` copies of `value`, for sizes that come from the user and may not fit in memory.
pub(crate) fn filled<T: Clone>(value: T, count: usize) -> Result<Vec<T>> {
    let mut items = reserved(count)?;
    items.resize(count, value);
    Ok(items)
}

/// An empty vector with room for `count` items.
pub(crate) fn reserved<T>(count: usize) -> Result<Vec<T>> {
    let mut items = Vec::new();
    let size = size_of::<T>();
    ensure!(items.try_reserve_exact(count).is_ok(), "no memory for {count} items of {size} bytes");
    prefer_huge_pages(items.spare_capacity_mut());
    Ok(items)
}

/// The allocator maps large memory anew each time, and filling it in small pages can take longer than a kernel does.
pub(crate) fn prefer_huge_pages<T>(memory: &mut [T]) {
    if size_of_val(memory) >= 32 << 20 {
        ask_for_huge_pages(memory);
    }
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn ask_for_huge_pages<T>(_: &mut [T]) {}

/// For memory that is not yet written.
#[cfg(target_os = "linux")]
pub(crate) fn ask_for_huge_pages<T>(memory: &mut [T]) {
    const HUGE: usize = 2 << 20;
    let (start, size) = (memory.as_mut_ptr().cast::<u8>(), size_of_val(memory));
    let before = start.align_offset(HUGE);
    if size >= 2 * HUGE {
        // SAFETY: the pages lie inside the memory, and advice changes none of it.
        unsafe {
            libc::madvise(
                start.add(before).cast(),
                (size - before) / HUGE * HUGE,
                libc::MADV_HUGEPAGE,
            )
        };
    }
}
