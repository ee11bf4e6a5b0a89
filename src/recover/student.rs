//! The compressed layers of a tracked model while they train. They multiply densely, by masked and rounded weights.

use super::stack::{Pace, Stack};
use crate::error::{ensure, in_layer};
use crate::format::Convolution;
use crate::lock::locked;
use crate::nn::gradient_check::CUT_ADVICE;
use crate::nn::input::{Apply, Input};
use crate::nn::layer::Layer;
use crate::nn::registry::{Entry, Hooks};
use crate::nn::slot::Hook;
use crate::ops::dense::{as_rows, product};
use crate::ops::derived::{Backward, derived};
use crate::ops::product::add_bias;
use crate::ops::selection::masked;
use crate::ops::storage::{check_operand, output_shape};
use candle_core::{DType, Result, Tensor, Var};
use std::sync::{Arc, Mutex};

/// Larger stacks would save no more launches, and each update holds several copies of one.
pub const MOST_STACKED: usize = 1 << 25;
const MOST_STACKED_ON_CPU: usize = 1 << 18;

/// What a layer has gathered in one pass.
#[derive(Default)]
struct Sums {
    gradient: Option<Tensor>,
    /// The squares of each input, if they are wanted.
    squares: Option<Tensor>,
}

/// No lock is held over the sum, whose threads may run other parts of the model meanwhile.
fn add(
    sums: &Mutex<Sums>,
    part: fn(&mut Sums) -> &mut Option<Tensor>,
    mut term: Tensor,
) -> Result<()> {
    loop {
        let mut guard = locked(sums);
        let Some(earlier) = part(&mut guard).take() else {
            *part(&mut guard) = Some(term);
            return Ok(());
        };
        drop(guard);
        term = (earlier + term)?;
    }
}

pub struct Student {
    pub stacks: Vec<Stack>,
    entries: Vec<Arc<Entry>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    Judging,
    Measuring,
    Training,
}

impl Student {
    /// The layers are constants, and compressed.
    pub fn new(mut layers: Vec<(Arc<Entry>, Layer)>) -> Result<Self> {
        let kind = |(entry, layer): &(Arc<Entry>, Layer)| {
            (entry.form.dims, layer.precision() as u8, entry.form.dtype.as_str())
        };
        layers.sort_by_key(kind);
        let mut stacks = Vec::new();
        for alike in layers
            .chunk_by(|a, b| kind(a) == kind(b) && a.0.form.device.same_device(&b.0.form.device))
        {
            let form = &alike[0].0.form;
            let most = if form.device.is_cpu() { MOST_STACKED_ON_CPU } else { MOST_STACKED };
            for some in alike.chunks((most / (form.dims.0 * form.dims.1)).max(1)) {
                stacks.push(Stack::new(some.into())?);
            }
        }
        Ok(Self { stacks, entries: layers.into_iter().map(|layer| layer.0).collect() })
    }

    /// Runs `body` with the model on the present weights. Returns each layer's sums too.
    fn pass<R>(
        &self,
        purpose: Purpose,
        body: impl FnOnce() -> Result<R>,
    ) -> Result<(R, Vec<Sums>)> {
        let (mut hooks, mut all) = (Vec::new(), Vec::new());
        for stack in &self.stacks {
            let weights = stack.effective()?;
            // Candle's backward pass visits only what leads to a variable.
            let anchor = Var::zeros((), DType::F32, weights.device())?;
            let anchor = if purpose == Purpose::Training {
                anchor.as_tensor().clone()
            } else {
                anchor.detach()
            };
            for (index, member) in stack.members.iter().enumerate() {
                let (sums, original) = (Arc::<Mutex<Sums>>::default(), member.original.clone());
                all.push(sums.clone());
                let layer = MaskedProduct {
                    weight: weights.get(index)?,
                    original,
                    anchor: anchor.clone(),
                    sums,
                    purpose,
                };
                hooks.push(Arc::new(move |input: Input| layer.apply(input)) as Hook);
            }
        }
        let _hooks = Hooks::new(&self.entries, |index| hooks[index].clone());
        let result = body()?;
        Ok((result, all.iter().map(|sums| std::mem::take(&mut *locked(sums))).collect()))
    }

    pub fn judge(&self, loss: impl FnOnce() -> Result<Tensor>) -> Result<f64> {
        self.pass(Purpose::Judging, loss)?.0.to_dtype(DType::F64)?.to_scalar()
    }

    /// Finds how large each layer's inputs are in one pass, and which layers it calls.
    pub fn measure(&mut self, loss: impl FnOnce() -> Result<Tensor>) -> Result<Vec<bool>> {
        let sums = self.pass(Purpose::Measuring, loss)?.1;
        let (called, mut sums) =
            (sums.iter().map(|own| own.squares.is_some()).collect(), sums.into_iter());
        for stack in &mut self.stacks {
            let mut rows = Vec::new();
            for (index, own) in sums.by_ref().take(stack.members.len()).enumerate() {
                let norms = (own
                    .squares
                    .map_or_else(|| stack.importance.get(index), |squares| squares.sqrt())?
                    + 1e-20)?;
                // The floor keeps the steps on inputs that are nearly always zero within bounds.
                rows.push(norms.broadcast_div(&norms.mean_all()?)?.maximum(0.1)?);
            }
            stack.importance = Tensor::stack(&rows, 0)?;
        }
        Ok(called)
    }

    /// One step, which returns the loss before it. Each layer that is `expected` must get a gradient.
    pub fn step(
        &mut self,
        loss: impl FnOnce() -> Result<Tensor>,
        pace: Pace,
        expected: &[bool],
    ) -> Result<f64> {
        let (loss, sums) = self.pass(Purpose::Training, || {
            let loss = loss()?;
            loss.backward().map(|_| loss.detach())
        })?;
        for ((entry, own), _) in self.entries.iter().zip(&sums).zip(expected).filter(|pair| *pair.1)
        {
            ensure!(
                own.gradient.is_some(),
                "no gradient reaches the layer {:?}. {CUT_ADVICE}",
                entry.name
            );
        }
        let (loss, mut sums) = (loss.to_dtype(DType::F64)?.to_scalar::<f64>()?, sums.into_iter());
        for stack in self.stacks.iter_mut().filter(|_| loss.is_finite()) {
            let form = &stack.members[0].entry.form;
            let gradient = |own: Sums| {
                own.gradient.map_or_else(
                    || Tensor::zeros(form.dims, form.dtype, &form.device),
                    |own| own.to_dtype(form.dtype),
                )
            };
            let gradients = sums
                .by_ref()
                .take(stack.members.len())
                .map(gradient)
                .collect::<Result<Vec<_>>>()?;
            stack.update(&Tensor::stack(&gradients, 0)?, pace)?;
        }
        Ok(loss)
    }

    /// The best state of each layer, packed.
    pub fn packed(&self) -> Result<Vec<(Arc<Entry>, Layer)>> {
        let all = self
            .stacks
            .iter()
            .flat_map(|stack| (0..stack.members.len()).map(move |index| (stack, index)));
        let packed = |((stack, index), entry): ((&Stack, usize), &Arc<Entry>)| {
            Ok((entry.clone(), stack.packed(index).map_err(in_layer(&entry.name))?))
        };
        all.zip(&self.entries).map(packed).collect()
    }
}

struct MaskedProduct {
    weight: Tensor,
    original: Layer,
    anchor: Tensor,
    sums: Arc<Mutex<Sums>>,
    purpose: Purpose,
}

impl MaskedProduct {
    fn measure(&self, tokens: &Tensor) -> Result<()> {
        add(
            &self.sums,
            |sums| &mut sums.squares,
            tokens.to_dtype(DType::F32)?.sqr()?.sum_keepdim(0)?,
        )
    }

    fn convolve(&self, x: &Tensor, convolution: Convolution) -> Result<Tensor> {
        if self.purpose == Purpose::Measuring {
            self.measure(&convolution.sample(x, self.weight.dims2()?)?)?;
        }
        let sums = self.sums.clone();
        let weight = derived(
            self.weight.to_dtype(x.dtype())?.force_contiguous()?,
            [&self.anchor],
            move |Backward { gradient, .. }| {
                add(&sums, |sums| &mut sums.gradient, gradient).map(|()| [None])
            },
        )?;
        let bias =
            self.original.bias().map(|bias| bias.detach().to_dtype(x.dtype())).transpose()?;
        convolution.dense(x, &weight, bias.as_ref(), None)
    }
}

impl Apply for MaskedProduct {
    fn apply(&self, input @ Input { x, convolution }: Input) -> Result<Tensor> {
        check_operand("an input", x, self.weight.dtype(), self.weight.device())?;
        if x.elem_count() == 0 {
            return self.original.apply(input);
        }
        if let Some(convolution) = convolution {
            return self.convolve(x, convolution);
        }
        let shape = output_shape(x, self.weight.dims2()?)?;
        let x =
            self.original.selection().map_or(Ok(x.clone()), |selection| masked(x, selection.0))?;
        if self.purpose == Purpose::Measuring {
            self.measure(&as_rows(&x)?)?;
        }
        let y = product(&as_rows(&x)?, &self.weight.t()?)?.reshape(shape)?;
        let y = add_bias(y, self.original.bias().map(Tensor::detach).as_ref())?;
        let (weight, sums) = (self.weight.clone(), self.sums.clone());
        derived(
            y,
            [&x, &self.anchor],
            move |Backward { inputs: [x, _], wanted, gradient, .. }| {
                let gradient = as_rows(&gradient)?;
                add(&sums, |sums| &mut sums.gradient, product(&gradient.t()?, &as_rows(&x)?)?)?;
                Ok([
                    wanted[0]
                        .then(|| product(&gradient, &weight)?.reshape(x.shape()))
                        .transpose()?,
                    None,
                ])
            },
        )
    }
}
