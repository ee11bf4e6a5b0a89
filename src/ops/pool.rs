//! Has our kernels run on Candle's threads, in models that mix them with Candle's own operators.
//!
//! After a `+` or a `relu` of a large tensor, Candle's threads spin for a millisecond and give way to no other. Threads of our
//! own would find their cores taken just when the next layer needs them.

use crate::cpu::threads;
use candle_core::Tensor;
use candle_core::utils::barrier_pool;

/// Candle takes its threads from four times as many elements, and a model's tensors differ by that much.
const FEWEST_ELEMENTS: usize = 16 << 10;

/// Runs an operator on `x`, for a model that is not ours.
pub fn among_candles<R>(x: &Tensor, operator: impl FnOnce() -> R) -> R {
    let is_large = x.device().is_cpu() && x.elem_count() >= FEWEST_ELEMENTS;
    // A caller who has limited its rayon pool must not get more threads than that.
    if !is_large || !(1..threads::count()).contains(&barrier_pool().n_workers()) {
        return operator();
    }
    threads::borrowing(
        |work| barrier_pool().execute_chunked(barrier_pool().n_workers() + 1, |_| work()),
        operator,
    )
}
