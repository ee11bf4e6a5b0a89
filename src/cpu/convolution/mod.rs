//! Convolutions, to planar results. None holds more than a few hundred patches a thread. `format::convolution` has the
//! layouts.

mod dense;
mod depthwise;
mod packed;
mod patches;

pub use dense::convolve_dense;
pub use depthwise::convolve_depthwise;
pub use packed::convolve_packed;
pub use patches::{fold, patches};

use super::simd::{LANES, Lanes};

/// Copies `count` values that lie `step` apart. For short runs, a call of `memcpy` would cost more than the copy.
///
/// # Safety
/// They exist, `to` has room, and `V`'s instruction set is there.
#[inline(always)]
unsafe fn copy_run<V: Lanes>((from, step): (*const f32, usize), to: *mut f32, count: usize) {
    // SAFETY: the caller's.
    unsafe {
        if step > 1 {
            return (0..count).for_each(|at| *to.add(at) = *from.add(at * step));
        }
        let mut at = 0;
        while at < count {
            let length = LANES.min(count - at);
            V::load_first(from.add(at), length).store_first(to.add(at), length);
            at += LANES;
        }
    }
}
