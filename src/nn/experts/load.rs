//! From a builder to experts, however its tensors hold them.

use super::neurons::{orders, stored_cutoffs};
use super::stack::Stack;
use super::{Expert, Experts};
use crate::error::{ensure, in_layer};
use crate::format::checkpoint::Form;
use crate::nn::load::{self, join, register, with_tensors};
use crate::nn::loaded::Loaded;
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

pub(super) const USUAL: [&str; 3] = ["gate_proj", "up_proj", "down_proj"];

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
/// and those of a stack have the first of these names. If the cutoffs of their neurons are stored, they skip by those.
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
    let cutoffs = stored_cutoffs([count, width], vb)?;
    let (sizes, skips) = ([hidden, width], cutoffs.is_some());
    let all = match storage {
        Storage::Apart(names) => (0..count)
            .map(|index| {
                apart(names.map(|name| vb.pp(index).pp(name)), sizes, (activation, false), skips)
            })
            .collect::<Result<_>>(),
        Storage::Stacked([readers, down]) => {
            let (readers, down) = (
                Stack::read(readers, [count, 2 * width, hidden], vb)?,
                Stack::read(down, [count, hidden, width], vb)?,
            );
            let expert = |index: usize| {
                let matrix = |which: usize, request: &Request, own: &VarBuilder| {
                    let (stack, place) = if which < 2 {
                        (&readers, (2 * index + which, width))
                    } else {
                        (&down, (index, hidden))
                    };
                    stack.matrix(place, request, vb).map_err(in_layer(&own.prefix()))
                };
                assemble(
                    USUAL.map(|name| vb.pp(index).pp(name)),
                    sizes,
                    (activation, skips),
                    matrix,
                )
            };
            (0..count).map(expert).collect()
        }
    }?;
    Ok((Experts::new(all, hidden, cutoffs)?, storage))
}

/// From the builders of its gate, its up and its down.
pub(super) fn apart(
    builders: [VarBuilder; 3],
    [hidden, width]: [usize; 2],
    (activation, has_biases): (Activation, bool),
    skips_neurons: bool,
) -> Result<Expert> {
    assemble(builders, [hidden, width], (activation, skips_neurons), |which, request, vb| {
        load::load(
            &if which < 2 { [width, hidden] } else { [hidden, width] },
            has_biases,
            request,
            vb,
        )
    })
}

/// `matrix` loads the gate (0), the up (1) or the down (2).
fn assemble(
    builders: [VarBuilder; 3],
    [hidden, width]: [usize; 2],
    (activation, skips_neurons): (Activation, bool),
    matrix: impl Fn(usize, &Request, &VarBuilder) -> Result<Loaded>,
) -> Result<Expert> {
    let (requests, [gate, up, down]) = (builders.each_ref().map(Request::of), &builders);
    let mut loaded = (0..3)
        .map(|which| matrix(which, &requests[which], &builders[which]))
        .collect::<Result<Vec<_>>>()?;
    if skips_neurons {
        Loaded::round_together(&mut loaded[..2]).map_err(in_layer(&gate.prefix()))?;
        let each = loaded.into_iter().zip(orders(gate.device())).zip(&builders);
        loaded = each
            .map(|((own, order), vb)| {
                own.in_order(order, (vb.dtype(), vb.device())).map_err(in_layer(&vb.prefix()))
            })
            .collect::<Result<_>>()?;
    }
    let last = loaded.remove(2).packed(down)?;
    Ok(Expert {
        readers: join(
            loaded,
            hidden,
            &[(width, gate.clone()), (width, up.clone())],
            &requests[..2],
        )?,
        activation,
        down: register(last, &[hidden, width], &requests[2], down)?,
    })
}
