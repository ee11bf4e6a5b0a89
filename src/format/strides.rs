//! Strided arrays that kernels can read where they are.

/// The distance between the rows of an array whose last dimension is contiguous, if it is the same for all.
pub fn row_stride(dims: &[usize], strides: &[usize]) -> Option<usize> {
    let (&width, outer) = dims.split_last()?;
    let mut moving = outer.iter().zip(strides).rev().filter(|&(&size, _)| size > 1);
    let Some((&size, &stride)) = moving.next() else {
        return (width == 1 || strides[outer.len()] == 1).then_some(width);
    };
    let even = moving
        .try_fold(size * stride, |span, (&size, &stride)| (stride == span).then_some(span * size));
    (even.is_some() && (width == 1 || strides[outer.len()] == 1)).then_some(stride)
}
