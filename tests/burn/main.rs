//! The Burn adapter against Burn's own dense `Linear`, on Flex and on wgpu.

mod activations;
#[cfg(feature = "candle")]
mod beside_candle;
mod layer;
mod module;
mod quantized;
mod structure;
mod support;
mod swap;
