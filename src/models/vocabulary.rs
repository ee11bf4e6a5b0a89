//! The two ends of a model: tokens to vectors, and vectors to logits.

use crate::error::ensure;
use crate::format::checkpoint::Form;
use crate::io::tensors::BuilderTensors;
use crate::nn::load::{Stored, as_requested, start_of};
use crate::nn::request::Request;
use crate::nn::{Linear, linear_no_bias};
use crate::ops::storage::bytes_of;
use crate::ops::widening;
use candle_core::{DType, Module, Result, Tensor};
use candle_nn::VarBuilder;

/// A `[vocabulary, hidden]` matrix. For f32 on the CPU it stays in the 16 bits of its file, which
/// loses nothing: in a small model it is a large part of what each decode step reads.
#[derive(Debug, Clone)]
pub(super) struct Table {
    values: Tensor,
    dtype: DType,
}

impl Table {
    pub fn load(dims: (usize, usize), vb: &VarBuilder) -> Result<Self> {
        let can_widen = vb.device().is_cpu() && vb.dtype() == DType::F32;
        let stored = Request::of(vb).origin.filter(|_| can_widen);
        let stored = stored.map(|origin| {
            origin.checkpoint.stored_dtype(&format!("{}weight", start_of(&origin.layer)))
        });
        let held = stored.and_then(Result::ok).unwrap_or(vb.dtype());
        let init = candle_nn::Init::Randn { mean: 0.0, stdev: 1.0 };
        Ok(Self { values: vb.get_with_hints_dtype(dims, "weight", init, held)?, dtype: vb.dtype() })
    }

    /// `[batch, tokens]` gives `[batch, tokens, hidden]`.
    pub fn look_up(&self, tokens: &Tensor) -> Result<Tensor> {
        let (batch, count) = tokens.dims2()?;
        ensure!(batch * count > 0, "tokens of shape {:?}: expected at least one", tokens.dims());
        // On CUDA an index out of range would end the context, and not give an error.
        let (ids, size) = (tokens.flatten_all()?.to_dtype(DType::U32)?, self.values.dim(0)?);
        let highest = ids.to_vec1::<u32>()?.into_iter().max().unwrap_or(0);
        ensure!((highest as usize) < size, "token {highest}: expected one below {size}");
        self.values.index_select(&ids, 0)?.to_dtype(self.dtype)?.reshape((batch, count, ()))
    }

    fn equals(&self, other: &Self) -> Result<bool> {
        let (own, other) = (&self.values, &other.values);
        Ok(own.dtype() == other.dtype() && own.eq(other)?.min_all()?.to_scalar::<u8>()? == 1)
    }

    pub fn size_in_bytes(&self) -> usize {
        bytes_of(&self.values)
    }
}

#[derive(Debug, Clone)]
pub(super) enum Head {
    Tied(Table),
    Own(Table),
    Layer(Linear),
}

impl Head {
    /// A tied head that is to be pruned gets a copy of its own, so that the embedding stays whole. As
    /// in transformers, a head that the file holds is used whatever the config says.
    pub fn load(embedding: &Table, is_tied: bool, vb: VarBuilder) -> Result<Self> {
        let ((vocabulary, hidden), request) = (embedding.values.dims2()?, Request::of(&vb));
        let form = match &request.origin {
            Some(origin) => {
                origin.checkpoint.form(&format!("{}weight", start_of(&origin.layer)))?
            }
            None => {
                Form::of(&BuilderTensors::new(&vb), &format!("{}weight", start_of(&vb.prefix())))?
            }
        };
        if is_tied && form.is_none() {
            if request.changes_nothing() {
                return Ok(Self::Tied(embedding.clone()));
            }
            return as_requested(
                Stored::Ready(Linear::new(embedding.values.clone(), None)),
                None,
                &request,
                (vb.dtype(), vb.device()),
            )
            .map(Self::Layer);
        }
        let is_packed = form.is_some_and(|form| !form.is_plain())
            && request.origin.as_ref().is_none_or(|origin| origin.packs);
        if is_packed || !request.changes_nothing() {
            return linear_no_bias(hidden, vocabulary, vb).map(Self::Layer);
        }
        let own = Table::load((vocabulary, hidden), &vb)?;
        Ok(if is_tied && own.equals(embedding)? {
            Self::Tied(embedding.clone())
        } else {
            Self::Own(own)
        })
    }

    /// `[tokens, hidden]` gives `[tokens, vocabulary]` in f32.
    pub fn logits(&self, x: &Tensor) -> Result<Tensor> {
        let logits = match self {
            Self::Layer(layer) => layer.forward(x),
            Self::Tied(table) | Self::Own(table) if table.values.dtype() != x.dtype() => {
                widening::multiply(x, &table.values)
            }
            Self::Tied(table) | Self::Own(table) => x.matmul(&table.values.t()?),
        };
        logits?.to_dtype(DType::F32)
    }

    pub fn size_in_bytes(&self) -> usize {
        match self {
            Self::Tied(_) => 0,
            Self::Own(table) => table.size_in_bytes(),
            Self::Layer(layer) => layer.size_in_bytes(),
        }
    }
}
