//! One tensor with a matrix of every expert, from which each takes its rows.

use crate::error::{ensure, fail, in_layer};
use crate::format::checkpoint::levels::Threshold;
use crate::format::checkpoint::{Form, Raw, Values, Weight, check_version_tensor};
use crate::format::{Host, Stored};
use crate::nn::load::{for_parts, with_tensors};
use crate::nn::loaded::Loaded;
use crate::nn::request::Request;
use candle_core::{Result, Tensor};
use candle_nn::VarBuilder;

pub struct Stack {
    rows: Rows,
    cols: usize,
    threshold: Option<Threshold>,
}

enum Rows {
    /// As the builder serves them, which may be as a variable.
    Tensor(Tensor),
    Stored(Values),
}

impl Stack {
    pub fn read(name: &str, shape: [usize; 3], vb: &VarBuilder) -> Result<Self> {
        let request = Request::about(vb);
        let (packs, vb) =
            (request.origin.as_ref().is_none_or(|own| own.packs), &for_parts(&request, vb));
        let stack = with_tensors(&request, vb, |source, start| {
            check_version_tensor(source)?;
            let (form, cols) = (Form::required(source, &format!("{start}{name}"))?, shape[2]);
            let layer = format!("{start}{}.", name.trim_end_matches(".weight"));
            let threshold = Threshold::read(source, &layer)?.filter(|_| packs);
            if !packs || form.is_plain() && source.hides_types() {
                let rows = Rows::Tensor(vb.get(&shape[..], name)?.flatten_to(1)?);
                return Ok(Self { rows, cols, threshold });
            }
            let weight = form.read(source)?;
            ensure!(
                weight.shape == shape,
                "stacked experts of shape {:?}: expected {shape:?}",
                weight.shape
            );
            let values = match weight.values {
                // These rows can be cut without a pass over all.
                Values::Matrix(Stored::Exact(host), float) => {
                    Values::Matrix(Stored::Exact(Host::Csr(host.into_csr())), float)
                }
                other => other,
            };
            Ok(Self { rows: Rows::Stored(values), cols, threshold })
        });
        stack.map_err(in_layer(&vb.pp(name).prefix()))
    }

    /// One of its matrices, which all have so many rows, as a request asks for it.
    pub fn matrix(
        &self,
        (index, height): (usize, usize),
        request: &Request,
        vb: &VarBuilder,
    ) -> Result<Loaded> {
        let (first, shape, place) =
            (index * height, [height, self.cols], (vb.dtype(), vb.device()));
        let loaded = match &self.rows {
            Rows::Tensor(all) => {
                Loaded::Ready(candle_nn::Linear::new(all.narrow(0, first, height)?, None).into())
            }
            Rows::Stored(all) => Loaded::of(
                Weight { shape: shape.into(), values: rows_of(all, first, shape)? },
                None,
                place,
            )?,
        };
        loaded.requested(self.threshold, request, &shape, place)
    }
}

fn rows_of(all: &Values, first: usize, [height, cols]: [usize; 2]) -> Result<Values> {
    Ok(match all {
        Values::Dense(Raw { dtype, bytes, .. }) => {
            let row = cols * dtype.bitsize() / 8;
            let bytes = bytes[first * row..][..height * row].into();
            Values::Dense(Raw { dtype: *dtype, shape: vec![height, cols], bytes })
        }
        Values::Matrix(Stored::Exact(Host::Csr(all)), float) => {
            Values::Matrix(Stored::Exact(Host::Csr(all.narrow(0, first, height))), *float)
        }
        Values::Matrix(Stored::Levels(all), float) => {
            match all.window(first..first + height, 0..cols)? {
                Some(own) => Values::Matrix(Stored::Levels(own), *float),
                None => fail!(
                    "scales for groups of {} inputs: expected a multiple of 32",
                    all.scales().group
                ),
            }
        }
        _ => fail!("a convolution's weight: expected stacked experts"),
    })
}
