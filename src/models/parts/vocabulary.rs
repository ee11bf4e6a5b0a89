//! The two ends of a model: tokens to vectors, and vectors to logits.

use crate::error::ensure;
use crate::models::config::Config;
use crate::nn::load::{form_of, is_packed, load, register};
use crate::nn::loaded::Loaded;
use crate::nn::registry::{Served, start_of};
use crate::nn::request::Request;
use crate::nn::{Linear, Screen, ScreenedHead, linear_no_bias};
use crate::ops::dense::with_gain;
use crate::ops::storage::bytes_of;
use crate::ops::widening;
use crate::precision::Bits;
use crate::{Precision, SparseMatrix};
use candle_core::{DType, Device, Result, Tensor};
use candle_nn::VarBuilder;

/// A `[vocabulary, hidden]` matrix, which in a small model is a large part of what each decode step reads.
#[derive(Debug, Clone)]
pub struct Table {
    values: Values,
    dims: (usize, usize),
    dtype: DType,
}

#[derive(Debug, Clone)]
enum Values {
    /// For f32 on the CPU it stays in the 16 bits of its file, which loses nothing.
    Exact(Tensor),
    /// Dense int8, whose one packed copy gives both rows and products.
    Quantized(SparseMatrix),
}

/// The ids of `[batch, tokens]`. On CUDA an index out of range would end the context, and not give an error.
pub fn checked_ids(tokens: &Tensor, vocabulary: usize) -> Result<Vec<u32>> {
    let (batch, count) = tokens.dims2()?;
    ensure!(batch * count > 0, "tokens of shape {:?}: expected at least one", tokens.dims());
    let ids = tokens.flatten_all()?.to_dtype(DType::U32)?.to_vec1::<u32>()?;
    let highest = ids.iter().copied().max().unwrap_or(0);
    ensure!((highest as usize) < vocabulary, "token {highest}: expected one below {vocabulary}");
    Ok(ids)
}

impl Table {
    pub fn load(dims: (usize, usize), vb: &VarBuilder) -> Result<Self> {
        let (request, dtype) = (Request::about(vb), vb.dtype());
        let can_widen = vb.device().is_cpu() && dtype == DType::F32;
        let stored = request.origin.as_ref().filter(|_| can_widen).map(|origin| {
            origin.checkpoint.stored_dtype(&format!("{}weight", start_of(&origin.layer)))
        });
        let held = stored.and_then(Result::ok).unwrap_or(dtype);
        let is_part = request.origin.as_ref().is_some_and(|origin| origin.shard.is_some());
        let values = match (is_part || is_packed(form_of(&request, vb)?.as_ref(), &request))
            .then(|| load(&[dims.0, dims.1], false, &request, vb))
            .transpose()?
        {
            Some(Loaded::Levels(levels, ..)) if levels.bits() == Bits::Eight => Values::Quantized(
                SparseMatrix::from_rounded(&levels.with_all_entries()?, dtype, vb.device())?,
            ),
            Some(other) => {
                Values::Exact(other.packed(vb)?.try_weight()?.to_dtype(held)?.contiguous()?)
            }
            None => Values::Exact(vb.get_with_hints_dtype(
                dims,
                "weight",
                candle_nn::Init::Randn { mean: 0.0, stdev: 1.0 },
                held,
            )?),
        };
        let table = Self { values, dims, dtype };
        table.report_to(vb);
        Ok(table)
    }

    /// Tells a tracked builder what it holds, which need not have passed through that as a tensor.
    pub fn report_to(&self, vb: &VarBuilder) {
        let Some((registry, name)) = Request::about(vb).tracker else { return };
        let served = match &self.values {
            Values::Exact(values) => Served::Tensor(values.clone()),
            Values::Quantized(matrix) => Served::Levels(matrix.clone()),
        };
        registry.set(format!("{}weight", start_of(&name)), served);
    }

    /// `[batch, tokens]` gives `[batch, tokens, hidden]`.
    pub fn look_up(&self, tokens: &Tensor) -> Result<Tensor> {
        let (listed, (batch, count)) = (checked_ids(tokens, self.dims.0)?, tokens.dims2()?);
        let rows_of =
            |dense: &Tensor| dense.index_select(&Tensor::new(&*listed, dense.device())?, 0);
        let rows = match &self.values {
            Values::Exact(values) => rows_of(values)?,
            Values::Quantized(matrix) => match matrix.held().look_up(&listed, self.dims.1)? {
                Some(rows) => rows,
                // A matrix of a few columns fits a sparser structure too.
                None => rows_of(&matrix.to_dense()?)?,
            },
        };
        rows.to_dtype(self.dtype)?.reshape((batch, count, ()))
    }

    pub fn device(&self) -> &Device {
        match &self.values {
            Values::Exact(values) => values.device(),
            Values::Quantized(matrix) => matrix.device(),
        }
    }

    fn equals(&self, other: &Self) -> Result<bool> {
        let (Values::Exact(own), Values::Exact(other)) = (&self.values, &other.values) else {
            return Ok(false);
        };
        Ok(own.dtype() == other.dtype() && own.eq(other)?.min_all()?.to_scalar::<u8>()? == 1)
    }

    fn to_dense(&self) -> Result<Tensor> {
        match &self.values {
            Values::Exact(values) => Ok(values.clone()),
            Values::Quantized(matrix) => matrix.to_dense(),
        }
    }

    fn round(&mut self) -> Result<()> {
        if let Values::Exact(values) = &self.values {
            ensure!(
                !values.track_op(),
                "a tied embedding that is a variable: expected a constant one to round"
            );
            let levels = crate::ops::round(values, Bits::Eight)?.with_all_entries()?;
            self.values =
                Values::Quantized(SparseMatrix::from_rounded(&levels, self.dtype, self.device())?);
        }
        Ok(())
    }

    pub fn size_in_bytes(&self) -> usize {
        match &self.values {
            Values::Exact(values) => bytes_of(values),
            Values::Quantized(matrix) => matrix.size_in_bytes(),
        }
    }
}

/// Adds to a list the top token of each of the logits that it is given, `[tokens, vocabulary]`.
pub fn add_top_tokens(list: &mut Vec<u32>) -> impl FnMut(Tensor) -> Result<()> {
    |logits| logits.argmax(1)?.to_vec1::<u32>().map(|more| list.extend(more))
}

#[derive(Debug, Clone)]
pub struct Head {
    weight: HeadWeight,
    screened: Option<ScreenedHead>,
    /// Multiplies the logits.
    gain: f64,
}

#[derive(Debug, Clone)]
enum HeadWeight {
    Tied(Table),
    Own(Table),
    Layer(Linear),
}

impl HeadWeight {
    /// A tied head that is only to be rounded takes the embedding with it, to int8. One that is to be
    /// pruned gets a copy of its own, so that the embedding stays whole. As in transformers, a head that
    /// the file holds is used whatever the config says.
    fn load(embedding: &mut Table, is_tied: bool, vb: VarBuilder) -> Result<Self> {
        let ((vocabulary, hidden), request) = (embedding.dims, Request::of(&vb));
        let form = form_of(&request, &vb)?;
        if is_tied && form.is_none() {
            if request.pattern.is_some_and(|pattern| pattern.sparsity() > 0.0)
                || request.input_ratio.is_some()
            {
                let copy =
                    Loaded::Ready(candle_nn::Linear::new(embedding.to_dense()?, None).into());
                let layer = copy
                    .requested(None, &request, &[vocabulary, hidden], (vb.dtype(), vb.device()))?
                    .packed(&vb)?;
                return register(layer, &[vocabulary, hidden], &request, &vb).map(Self::Layer);
            }
            if request.precision.and_then(Precision::bits).is_some() {
                embedding.round()?;
            }
            return Ok(Self::Tied(embedding.clone()));
        }
        if is_packed(form.as_ref(), &request)
            || !request.changes_nothing()
            || request.tracker.is_some() && !is_tied
        {
            return linear_no_bias(hidden, vocabulary, vb).map(Self::Layer);
        }
        let own = Table::load((vocabulary, hidden), &vb)?;
        Ok(if is_tied && own.equals(embedding)? {
            Self::Tied(embedding.clone())
        } else {
            Self::Own(own)
        })
    }

    /// There is none for a table of exact values.
    fn as_layer(&self) -> Result<Option<Linear>> {
        Ok(match self {
            Self::Layer(layer) => Some(layer.clone()),
            Self::Tied(table) | Self::Own(table) => match &table.values {
                Values::Quantized(matrix) => {
                    Some(crate::SparseLinear::new(matrix.clone(), None)?.into())
                }
                Values::Exact(_) => None,
            },
        })
    }

    #[cfg(feature = "pipeline")]
    fn to_dense(&self) -> Result<Tensor> {
        match self {
            Self::Layer(layer) => layer.try_weight(),
            Self::Tied(table) | Self::Own(table) => table.to_dense(),
        }
    }
}

impl Head {
    pub fn load(embedding: &mut Table, config: &Config, vb: VarBuilder) -> Result<Self> {
        let weight = HeadWeight::load(embedding, config.ties_head()?, vb.clone())?;
        let screen = Screen::load(embedding.dims.1, embedding.dims.0, vb)?;
        let head = if screen.is_some() { weight.as_layer()? } else { None };
        let screened =
            head.zip(screen).map(|(head, screen)| ScreenedHead::new(head, screen)).transpose()?;
        Ok(Self { weight, screened, gain: config.architecture.logit_gain() })
    }

    #[cfg(feature = "pipeline")]
    pub fn to_dense(&self) -> Result<Tensor> {
        with_gain(&self.weight.to_dense()?, self.gain)
    }

    #[cfg(feature = "pipeline")]
    pub fn fit_screen(&self, inputs: &Tensor) -> Result<Screen> {
        Screen::fit(&self.weight.to_dense()?, &with_gain(inputs, self.gain)?)
    }

    /// Whether a screen could spare it work.
    #[cfg(feature = "pipeline")]
    pub fn can_be_screened(&self) -> Result<bool> {
        Ok(self.weight.as_layer()?.is_some_and(|head| ScreenedHead::matrix_of(&head).is_some()))
    }

    /// The same weights with no screen, in a product that does not round its inputs, as that of the candidates does not.
    #[cfg(feature = "pipeline")]
    pub fn without_screen(self) -> Result<Self> {
        let weight =
            HeadWeight::Layer(candle_nn::Linear::new(self.weight.to_dense()?, None).into());
        Ok(Self { weight, screened: None, ..self })
    }

    /// For each of `[tokens, hidden]`.
    #[cfg(feature = "pipeline")]
    pub fn top_tokens(&self, hidden: &Tensor) -> Result<Vec<u32>> {
        let mut best = Vec::new();
        self.each_logits(hidden, add_top_tokens(&mut best)).map(|()| best)
    }

    /// Gives `each` the logits of `[tokens, hidden]`, a few tokens at a time.
    pub fn each_logits(
        &self,
        hidden: &Tensor,
        mut each: impl FnMut(Tensor) -> Result<()>,
    ) -> Result<()> {
        const PIECE: usize = 128;
        let tokens = hidden.dim(0)?;
        (0..tokens).step_by(PIECE).try_for_each(|first| {
            each(self.logits(&hidden.narrow(0, first, PIECE.min(tokens - first))?)?)
        })
    }

    /// `[tokens, hidden]` gives `[tokens, vocabulary]` in f32.
    pub fn logits(&self, x: &Tensor) -> Result<Tensor> {
        let x = &with_gain(x, self.gain)?;
        if let Some(screened) = &self.screened {
            return screened.product(x)?.to_dtype(DType::F32);
        }
        let logits = match &self.weight {
            HeadWeight::Layer(layer) => layer.product(x),
            HeadWeight::Tied(table) | HeadWeight::Own(table) => match &table.values {
                Values::Quantized(matrix) => matrix.linear(x, None),
                Values::Exact(values) if values.dtype() != x.dtype() => {
                    widening::multiply(x, values)
                }
                Values::Exact(values) => x.matmul(&values.t()?),
            },
        };
        logits?.to_dtype(DType::F32)
    }

    pub fn size_in_bytes(&self) -> usize {
        let of_screen = self.screened.as_ref().map_or(0, ScreenedHead::added_bytes);
        of_screen
            + match &self.weight {
                HeadWeight::Tied(_) => 0,
                HeadWeight::Own(table) => table.size_in_bytes(),
                HeadWeight::Layer(layer) => layer.size_in_bytes(),
            }
    }
}
