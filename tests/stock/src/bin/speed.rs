//! The milliseconds of one input through whole models, on random weights, as lines of JSON. `benches/peers/models.py` runs
//! it with and without our layers. Arguments name the models, and `--profile` prints where the time goes in int8.

use anyhow::Result;
use candle_core::Module;
use candle_transformers::models::{convnext, resnet, vit, whisper};
use serde_json::json;
use std::time::Instant;
use stock::{Forward, Load, builder, random, random_weights};

const IMAGE: [usize; 4] = [1, 3, 224, 224];

const MODELS: [(&str, Load); 4] = [
    ("vit", |vb| {
        let (model, image) =
            (vit::Model::new(&vit::Config::vit_base_patch16_224(), 1000, vb)?, random(0, &IMAGE)?);
        Ok(Box::new(move || model.forward(&image)))
    }),
    ("resnet", |vb| {
        let (model, image) = (resnet::resnet50(1000, vb)?, random(0, &IMAGE)?);
        Ok(Box::new(move || model.forward(&image)))
    }),
    ("convnext", |vb| {
        let (model, image) =
            (convnext::convnext(&convnext::Config::nano(), 1000, vb)?, random(0, &IMAGE)?);
        Ok(Box::new(move || model.forward(&image)))
    }),
    ("whisper", |vb| {
        let config = json!({
            "num_mel_bins": 80, "max_source_positions": 1500, "d_model": 512, "encoder_attention_heads": 8, "encoder_layers": 6,
            "vocab_size": 8, "max_target_positions": 8, "decoder_attention_heads": 8, "decoder_layers": 0,
        });
        let (mut model, sound) = (
            whisper::model::Whisper::load(&vb, serde_json::from_value(config).unwrap())?,
            random(0, &[1, 80, 3000])?,
        );
        Ok(Box::new(move || model.encoder.forward(&sound, true)))
    }),
];

/// The median of at least five runs and a second.
fn milliseconds(mut run: Forward) -> Result<f64> {
    run()?;
    let (begun, mut times) = (Instant::now(), Vec::new());
    while times.len() < 5 || begun.elapsed().as_secs() < 1 {
        let start = Instant::now();
        run()?;
        times.push(1e3 * start.elapsed().as_secs_f64());
    }
    times.sort_by(f64::total_cmp);
    Ok(times[times.len() / 2])
}

fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args());
    for (model, load) in
        MODELS.into_iter().filter(|model| arguments.iter().any(|own| own == model.0))
    {
        let mut weights = random_weights(load)?;
        // With these, ConvNeXt would be its second version.
        weights.retain(|name, _| !name.contains(".grn."));
        let show = |recipe: &str, time: f64| {
            println!("{}", json!({"model": model, "recipe": recipe, "ms": time}))
        };
        show("exact", milliseconds(load(builder(&weights))?)?);
        #[cfg(feature = "adopted")]
        for pattern in ["0", "8:16", "4:16", "block:16x4:0.5", "block:16x4:0.75"] {
            use candle_sparse::{Precision, pruned, quantized, tracked};
            // A convolution of an image's three colours is rounded, and never pruned.
            let is_first = |name: &str| {
                weights
                    .get(&format!("{name}.weight"))
                    .is_some_and(|weight| weight.dims().get(1) == Some(&3))
            };
            let firsts = Vec::from_iter(
                weights
                    .keys()
                    .filter_map(|name| name.strip_suffix(".weight"))
                    .filter(|name| is_first(name))
                    .map(String::from),
            );
            let vb = pruned(builder(&weights), move |name| {
                pattern.parse().ok().filter(|_| firsts.iter().all(|own| own != name))
            });
            let (vb, layers) = tracked(quantized(vb, |_| Some(Precision::Int8)));
            let mut run = load(vb)?;
            if pattern == "0" && arguments.iter().any(|own| own == "--profile") {
                layers.profile(&mut run)?;
            }
            show(&format!("int8 {pattern}"), milliseconds(run)?);
        }
    }
    Ok(())
}
