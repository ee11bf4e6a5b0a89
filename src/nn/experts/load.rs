//! From a builder to experts, however its tensors hold them.

use super::stack::Stack;
use super::{Expert, Experts};
use crate::error::{ensure, in_layer};
use crate::format::checkpoint::Form;
use crate::nn::load::{join, joined, linear_no_bias, register, with_tensors};
use crate::nn::request::Request;
use candle_core::Result;
use candle_nn::{Activation, VarBuilder};

/// How a layer's experts are stored, with the names under its prefix.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Storage {
    /// Each expert's gate, up and down, which follow its number.
    Apart([&'static str; 3]),
    /// The tensors `[count, 2 × width, hidden]`, with each gate before its up, and `[count, hidden, width]`.
    Stacked([&'static str; 2]),
}

const USUAL: [&str; 3] = ["gate_proj", "up_proj", "down_proj"];

impl Storage {
    const ALL: [Self; 4] = [
        Self::Apart(USUAL),
        Self::Apart(["w1", "w3", "w2"]),
        Self::Stacked(["gate_up_proj", "down_proj"]),
        Self::Stacked(["input_linear.weight", "output_linear.weight"]),
    ];

    /// There is none where the builder has no experts yet.
    pub fn of(vb: &VarBuilder) -> Result<Option<Self>> {
        with_tensors(&Request::about(vb), vb, |source, start| {
            for storage in Self::ALL {
                let first = match storage {
                    Self::Apart([gate, ..]) => format!("{start}0.{gate}.weight"),
                    Self::Stacked([readers, _]) => format!("{start}{readers}"),
                };
                if Form::of(source, &first)?.is_some() {
                    return Ok(Some(storage));
                }
            }
            Ok(None)
        })
    }
}

/// Loads `count` gated experts, each of `width` neurons.
///
/// They may be stored apart, as `0.gate_proj`, `0.up_proj` and `0.down_proj` or as Mixtral's `0.w1`, `0.w3` and `0.w2`.
/// Or they are stacked, as `gate_up_proj` and `down_proj` or as Granite's `input_linear` and `output_linear`.
/// To [`pruned`](crate::pruned), [`quantized`](crate::quantized) and [`tracked`](crate::tracked), each matrix is a layer,
/// and those of a stack have the first of these names.
///
/// ```
/// use candle_core::{DType, Device, Tensor};
/// use candle_nn::{VarBuilder, VarMap};
/// use candle_sparse::nn::{Activation, experts};
///
/// let vb = VarBuilder::from_varmap(&VarMap::new(), DType::F32, &Device::Cpu);
/// let layer = experts(8, 64, 32, Activation::Silu, vb.pp("experts"))?;
/// let x = Tensor::randn(0f32, 1., (1, 64), &Device::Cpu)?;
/// let chosen = Tensor::new(&[[5u32, 2]], &Device::Cpu)?;
/// let weights = Tensor::new(&[[0.7f32, 0.3]], &Device::Cpu)?;
/// assert_eq!(layer.forward(&x, &chosen, &weights)?.dims(), [1, 64]);
/// # Ok::<(), candle_core::Error>(())
/// ```
///
/// # Errors
/// If a size is 0, and as for [`linear_b`](crate::nn::linear_b).
pub fn experts(
    count: usize,
    hidden: usize,
    width: usize,
    activation: crate::nn::Activation,
    vb: VarBuilder,
) -> Result<Experts> {
    load([count, hidden, width], activation.into(), &vb).map(|loaded| loaded.0)
}

pub(crate) fn load(
    [count, hidden, width]: [usize; 3],
    activation: Activation,
    vb: &VarBuilder,
) -> Result<(Experts, Storage)> {
    ensure!(
        count > 0 && hidden > 0 && (1..usize::MAX / 2).contains(&width),
        "{count} experts of {width} neurons for {hidden} inputs: expected at least one of each"
    );
    let storage = Storage::of(vb)?.unwrap_or(Storage::Apart(USUAL));
    let all = match storage {
        Storage::Apart(names) => (0..count)
            .map(|index| {
                let [gate, up, down] = names.map(|name| vb.pp(index).pp(name));
                let readers = joined(hidden, &[(width, gate), (width, up)], false)?;
                Ok(Expert { readers, activation, down: linear_no_bias(width, hidden, down)? })
            })
            .collect::<Result<_>>(),
        Storage::Stacked([readers, down]) => {
            let stacks = [
                Stack::read(readers, [count, 2 * width, hidden], vb)?,
                Stack::read(down, [count, hidden, width], vb)?,
            ];
            let expert = |index| from_stacks(&stacks, [index, hidden, width], activation, vb);
            (0..count).map(expert).collect()
        }
    }?;
    Ok((Experts { all, hidden }, storage))
}

fn from_stacks(
    [readers, down]: &[Stack; 2],
    [index, hidden, width]: [usize; 3],
    activation: Activation,
    vb: &VarBuilder,
) -> Result<Expert> {
    let builders = USUAL.map(|name| vb.pp(index).pp(name));
    let requests = builders.each_ref().map(Request::of);
    let matrix = |which: usize, stack: &Stack, place| {
        stack.matrix(place, &requests[which], vb).map_err(in_layer(&builders[which].prefix()))
    };
    let loaded =
        vec![matrix(0, readers, (2 * index, width))?, matrix(1, readers, (2 * index + 1, width))?];
    let last = matrix(2, down, (index, hidden))?.packed(&builders[2])?;
    let layers = [0, 1].map(|which| (width, builders[which].clone()));
    Ok(Expert {
        readers: join(loaded, hidden, &layers, &requests[..2])?,
        activation,
        down: register(last, &[hidden, width], &requests[2], &builders[2])?,
    })
}
