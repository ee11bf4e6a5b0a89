//! Wanda, SparseGPT and refit, over the matrices of any framework.

mod algebra;
mod calls;
mod dense;
#[cfg(feature = "burn")]
mod host;
mod levels;
mod method;
mod passes;
mod problem;
mod refit;
mod report;
mod samples;
mod sparsegpt;
mod statistics;

#[cfg(feature = "burn")]
pub(crate) use host::HostMatrix;
pub use method::Method;
pub use report::Report;
pub(crate) use {
    algebra::{Sum, eigenvectors, gram, inverse_root, multiplied, sums},
    calls::{Call, Group, Place},
    dense::{Dense, Operator, Unary},
    levels::column_sizes,
    method::output_error,
    passes::{Member, Passes, Version, Watches},
    problem::Recipe,
    report::{Movement, Tally},
    samples::Samples,
    statistics::{Statistics, Subject},
};
