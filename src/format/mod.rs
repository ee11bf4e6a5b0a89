//! Validated layouts in host memory, between dense weights or files and the packed layouts.
//!
//! Exact values are f32, which holds the 16-bit types exactly, and are never zero.

mod activations;
mod algebra;
mod attention;
mod bitmask;
#[cfg(any(feature = "candle", feature = "burn"))]
pub(crate) mod checkpoint;
mod convolution;
mod csr;
mod entries;
mod host;
mod limits;
mod mask;
mod order;
mod partition;
mod rounded;
mod row_function;
mod slots;
mod stored;
mod strides;
#[cfg(any(feature = "candle", feature = "burn"))]
pub(crate) mod text;

#[cfg(feature = "cuda")]
pub(crate) use activations::index_bytes;
pub(crate) use activations::{Encoded, check_selection, decode_indices, encode_indices};
pub(crate) use algebra::check_product;
pub(crate) use attention::{Geometry, Starts, Window};
pub(crate) use bitmask::Bitmask;
pub(crate) use convolution::{ConvShape, Convolution, Positions, each_transposed, matrix_dims};
pub(crate) use csr::{Axis, Csr, entry_rows, transpose_places};
pub(crate) use entries::{Edges, Entries, check_pointers};
pub(crate) use host::{Host, first_non_finite};
pub(crate) use limits::*;
pub(crate) use mask::{Mask, padded_to, visit_bits};
pub(crate) use order::Order;
pub(crate) use partition::{Partition, TASK_ENTRIES, WHOLE_ROWS};
pub(crate) use rounded::{Band, GROUP_UNIT, InputScales, Rounded, Scales, unpack_levels};
pub(crate) use row_function::RowFunction;
pub(crate) use slots::Slots;
pub(crate) use stored::Stored;
pub(crate) use strides::row_stride;
