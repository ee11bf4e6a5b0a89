//! Matrices of int8 and int4, and their kernels.

mod bitmap;
mod by_input;
mod gather;
mod inputs;
mod kernel;
mod matrix;
mod product;
mod regular;
mod values;

pub use matrix::Quantized;
