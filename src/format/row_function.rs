//! What kernels compute from the values of each of a structure's rows. The result has one value for each of those.

/// `kernels/csr_rows.cu` has the same order.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RowFunction {
    /// A row in which all are minus infinity gives zeros.
    Softmax,
    /// The gradient of the scores, from a softmax and the gradient of that.
    SoftmaxGradient,
    /// One for the first of the highest values, among which NaN counts, and zero for the others.
    FirstHighest,
}
