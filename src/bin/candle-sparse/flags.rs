//! The flags that several commands share.

use crate::progress::listener;
use anyhow::Result;
use candle_core::Device;
use candle_sparse::pipeline;
use std::num::NonZeroUsize;
use std::path::PathBuf;

/// The folder of a MODEL.
pub fn folder(model: &str) -> Result<PathBuf> {
    Ok(pipeline::fetch_with(model, listener())?)
}

#[derive(clap::Args)]
pub struct DeviceOption {
    /// auto, cpu, cuda or cuda:N.
    #[arg(long, default_value = "auto")]
    device: String,
}

impl DeviceOption {
    pub fn open(&self) -> Result<Device> {
        match pipeline::device(&self.device) {
            Err(error) if self.device.eq_ignore_ascii_case("auto") => {
                eprintln!(
                    "using the CPU, since CUDA did not start: {}",
                    error.to_string().lines().next().unwrap_or("")
                );
                Ok(Device::Cpu)
            }
            device => Ok(device?),
        }
    }
}

#[derive(clap::Args)]
pub struct Windows {
    /// How many windows of text to take, from its start [default: 32; 64 of a model's own text to
    /// remove weights by; for an encoder, lines of 131,072 tokens in all].
    #[arg(long, value_name = "N")]
    pub windows: Option<NonZeroUsize>,
    /// The tokens in a window [default: 512, or the model's context if that is shorter].
    #[arg(long, value_name = "TOKENS")]
    pub window: Option<NonZeroUsize>,
}
