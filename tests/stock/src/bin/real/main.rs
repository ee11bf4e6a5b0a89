//! The figures of docs/quality.md on models that the command line cannot run: stock code and real weights. Each takes some
//! minutes, and fails if it misses its bound.
//!
//! ```text
//! real roberta|distilbert|t5 MODEL WIKITEXT      half of each block's weights
//! real vit|whisper MODEL INPUTS                  int8, on a file from `inputs.py`
//! ```

mod media;
mod text;

use anyhow::{Result, bail};
use candle_core::{DType, Tensor};
use std::path::Path;

fn share_equal(left: &Tensor, right: &Tensor) -> Result<f32> {
    Ok(left.eq(right)?.to_dtype(DType::F32)?.mean_all()?.to_scalar()?)
}

fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args());
    let [_, kind, model, data] = &arguments[..] else {
        bail!("expected a kind of model, its folder, and its data")
    };
    let (model, data) = (Path::new(model), Path::new(data));
    match kind.as_str() {
        "roberta" => text::roberta(text::Model::open(model, data)?),
        "distilbert" => text::distilbert(text::Model::open(model, data)?),
        "t5" => text::t5(text::Model::open(model, data)?),
        "vit" => media::vit(model, data),
        "whisper" => media::whisper(model, data),
        _ => bail!("{kind:?}: expected roberta, distilbert, t5, vit or whisper"),
    }
}
