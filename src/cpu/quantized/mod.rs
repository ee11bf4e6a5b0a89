//! Matrices of int8 and int4, and their kernels.

mod bitmap;
mod block_kernel;
mod blocks;
mod by_input;
mod by_output;
mod gather;
mod inputs;
mod kernel;
mod matrix;
mod product;
mod regular;
mod rounding;
#[cfg(target_arch = "x86_64")]
mod scatter;
#[cfg(target_arch = "x86_64")]
mod tiles;
mod unpacked;
mod values;

pub use matrix::Quantized;
