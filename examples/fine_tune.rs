//! Trains a classifier, prunes it to 90%, and wins the accuracy back by fine-tuning.

#[path = "support/spirals.rs"]
mod spirals;

use candle_core::{D, DType, Device, Module, Result, Tensor, Var};
use candle_nn::{AdamW, Linear, Optimizer, VarBuilder, VarMap};
use candle_sparse::{CubicSchedule, Pattern, SparseLinear, TrainableSparseLinear};

const WIDTH: usize = 256;
const SPARSITY: f64 = 0.9;
const STEPS: usize = 600;

/// The hidden layers hold nearly all the weights, so only they are pruned.
struct Classifier<L> {
    first: Linear,
    hidden: Vec<L>,
    last: Linear,
}

impl<L: Module> Classifier<L> {
    fn logits(&self, x: &Tensor) -> Result<Tensor> {
        let x = self
            .hidden
            .iter()
            .try_fold(self.first.forward(x)?.relu()?, |x, layer| layer.forward(&x)?.relu())?;
        self.last.forward(&x)
    }

    fn train(&self, optimiser: &mut AdamW, step: usize) -> Result<()> {
        let (x, labels) = batch(128, 1 + step as u64, self.last.weight().device())?;
        optimiser.backward_step(&candle_nn::loss::cross_entropy(&self.logits(&x)?, &labels)?)
    }

    fn report(&self, stage: &str, bytes: usize) -> Result<()> {
        let (x, labels) = batch(4096, 0, self.last.weight().device())?;
        let right =
            self.logits(&x)?.argmax(D::Minus1)?.eq(&labels)?.to_dtype(DType::F32)?.mean_all()?;
        println!(
            "{stage:<28} accuracy {:5.1}%, hidden weights {bytes:>6} bytes",
            100.0 * right.to_scalar::<f32>()?
        );
        Ok(())
    }

    fn with_hidden<M>(&self, change: impl Fn(&L) -> Result<M>) -> Result<Classifier<M>> {
        let hidden = self.hidden.iter().map(change).collect::<Result<_>>()?;
        Ok(Classifier { first: self.first.clone(), hidden, last: self.last.clone() })
    }
}

fn batch(count: usize, seed: u64, device: &Device) -> Result<(Tensor, Tensor)> {
    let (points, labels) = spirals::draw(count, seed);
    Ok((Tensor::from_vec(points, (count, 2), device)?, Tensor::new(labels, device)?))
}

fn report_sparse(model: &Classifier<SparseLinear>, stage: &str) -> Result<()> {
    model.report(stage, model.hidden.iter().map(|layer| layer.weight().size_in_bytes()).sum())
}

fn main() -> Result<()> {
    let variables = VarMap::new();
    let vb = VarBuilder::from_varmap(&variables, DType::F32, &Device::cuda_if_available(0)?);
    let dense = Classifier {
        first: candle_nn::linear(2, WIDTH, vb.pp("first"))?,
        hidden: (0..2)
            .map(|index| candle_nn::linear(WIDTH, WIDTH, vb.pp(index)))
            .collect::<Result<_>>()?,
        last: candle_nn::linear(WIDTH, spirals::CLASSES, vb.pp("last"))?,
    };
    let mut optimiser = AdamW::new_lr(variables.all_vars(), 2e-3)?;
    (0..STEPS).try_for_each(|step| dense.train(&mut optimiser, step))?;
    dense.report("dense", 2 * WIDTH * WIDTH * 4)?;

    let pattern = Pattern::unstructured(SPARSITY)?;
    report_sparse(
        &dense.with_hidden(|layer| SparseLinear::prune(layer, &pattern))?,
        "pruned at once",
    )?;

    let mut model = dense
        .with_hidden(|layer| TrainableSparseLinear::new(&SparseLinear::from_linear(layer)?))?;
    let trained: Vec<Var> = model.hidden.iter().flat_map(TrainableSparseLinear::vars).collect();
    let mut optimiser = AdamW::new_lr(trained, 2e-3)?;
    let schedule = CubicSchedule::new(0.0..SPARSITY, 0..STEPS / 2)?;
    for step in 0..STEPS {
        if step % 20 == 0 {
            let pattern = Pattern::unstructured(schedule.sparsity_at(step))?;
            model.hidden.iter_mut().try_for_each(|layer| layer.prune(&pattern))?;
        }
        model.train(&mut optimiser, STEPS + step)?;
    }
    report_sparse(
        &model.with_hidden(TrainableSparseLinear::freeze)?,
        "pruned gradually, fine-tuned",
    )
}
