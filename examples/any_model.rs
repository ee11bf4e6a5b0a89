//! Calibrates, checks, trains and saves a model that this crate has never heard of.

#[path = "support/spirals.rs"]
mod spirals;

use candle_core::{DType, Device, Module, Result, Tensor};
use candle_nn::{AdamW, Optimizer, VarBuilder, VarMap, loss::cross_entropy};
use candle_sparse::nn::{Linear, linear}; // was: candle_nn::{Linear, linear}
use candle_sparse::{Pattern, calibrate::Method};

const WIDTH: usize = 128;

struct Classifier {
    input: Linear,
    blocks: Vec<Linear>,
    head: Linear,
}

impl Classifier {
    fn load(vb: VarBuilder) -> Result<Self> {
        Ok(Self {
            input: linear(2, WIDTH, vb.pp("input"))?,
            blocks: (0..3)
                .map(|index| linear(WIDTH, WIDTH, vb.pp("blocks").pp(index)))
                .collect::<Result<_>>()?,
            head: linear(WIDTH, spirals::CLASSES, vb.pp("head"))?,
        })
    }

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let hidden = self
            .blocks
            .iter()
            .try_fold(self.input.forward(x)?.relu()?, |x, block| block.forward(&x)?.relu())?;
        self.head.forward(&hidden)
    }
}

fn points(count: usize, seed: u64, device: &Device) -> Result<(Tensor, Tensor)> {
    let (points, labels) = spirals::draw(count, seed);
    Ok((Tensor::from_vec(points, (count, 2), device)?, Tensor::new(labels, device)?))
}

fn main() -> Result<()> {
    let device = Device::cuda_if_available(0)?;
    let ((samples, labels), (unseen, answers)) =
        (points(1000, 0, &device)?, points(2000, 1, &device)?);
    let (vb, layers) =
        candle_sparse::tracked(VarBuilder::from_varmap(&VarMap::new(), DType::F32, &device));
    let model = Classifier::load(vb)?;
    let show = |stage: &str, model: &Classifier| {
        let right =
            model.forward(&unseen)?.argmax(1)?.eq(&answers)?.to_dtype(DType::F32)?.mean_all()?;
        right.to_scalar::<f32>().map(|share| println!("{stage}: {:.1}% right", 100.0 * share))
    };
    let train = |steps: usize| {
        let mut optimiser = AdamW::new_lr(layers.train()?, 3e-3)?;
        (0..steps).try_for_each(|_| {
            optimiser.backward_step(&cross_entropy(&model.forward(&samples)?, &labels)?)
        })?;
        layers.freeze()
    };
    train(400)?;
    show("dense", &model)?;

    let pattern = Pattern::unstructured(0.9)?;
    let report = layers.prune(
        |name| name.starts_with("blocks").then_some(pattern),
        Method::Refit,
        || model.forward(&samples),
    )?;
    println!("{report}\n\n{layers}");
    show("pruned", &model)?;
    train(100)?;
    show("fine-tuned", &model)?;

    let folder = tempfile::tempdir()?;
    layers.save(folder.path())?;
    let bytes = std::fs::read(folder.path().join("model.safetensors"))?;
    show(
        "loaded",
        &Classifier::load(VarBuilder::from_buffered_safetensors(bytes, DType::F32, &device)?)?,
    )
}
