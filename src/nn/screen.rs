//! A small copy of a decoder's head, which says where that head's logits must be exact.

use super::layer::Layer;
use super::linear::Linear;
use super::load::{linear, with_tensors};
use super::request::Request;
use crate::cpu::Rows;
use crate::error::{ensure, fail};
use crate::fit::{eigenvectors, gram};
use crate::format::checkpoint::{Form, SCREEN};
use crate::ops::dense::product;
use crate::ops::mask::check_matrix;
use crate::ops::pool::among_candles;
use crate::ops::storage::{upload, with_floats};
use crate::precision::Bits;
use crate::prune::balance::Balance;
use crate::{Precision, SparseLinear, SparseMatrix};
use candle_core::{D, DType, Device, Module, Result, Tensor};
use candle_nn::VarBuilder;
use std::sync::Arc;

/// The tokens that get exact logits: at least so many, and this part of the vocabulary. The top token needs far fewer,
/// but a text's perplexity depends on its unlikely ones.
const LEAST_CANDIDATES: usize = 4096;
const TOKENS_A_CANDIDATE: usize = 12;
/// Directions that the samples hardly show count with this share of the mean variance, for other kinds of text.
const DAMPING: f64 = 1e-3;

/// Estimates a head's logits from a third of the directions of its input, in int4, for a [`ScreenedHead`].
#[derive(Debug, Clone)]
pub struct Screen {
    /// To those directions, and last to the mean of all logits.
    pub(crate) project: Linear,
    pub(crate) score: Linear,
}

impl Screen {
    /// A smaller vocabulary would gain nothing.
    const LEAST_VOCABULARY: usize = 2 * LEAST_CANDIDATES;

    /// Fits a screen on the CPU, to a head's weight and to some thousands of its inputs.
    ///
    /// # Shapes
    /// `weight` is `[vocabulary, hidden]`, and `inputs` is `[tokens, hidden]`.
    ///
    /// # Errors
    /// If the shapes disagree, a value is not finite, there are fewer than two inputs, or the vocabulary has fewer than
    /// 8,192 tokens.
    pub fn fit(weight: &Tensor, inputs: &Tensor) -> Result<Self> {
        let on_host = |x: &Tensor| x.detach().to_device(&Device::Cpu)?.to_dtype(DType::F32);
        let (weight, inputs) = (on_host(weight)?, on_host(inputs)?);
        check_matrix("weights", &weight)?;
        check_matrix("the sample inputs", &inputs)?;
        let ((vocabulary, hidden), (tokens, width)) = (weight.dims2()?, inputs.dims2()?);
        Self::check_vocabulary(vocabulary)?;
        ensure!(
            tokens > 1 && width == hidden && hidden > 0,
            "sample inputs of shape {:?}: expected two or more of {hidden} values",
            inputs.dims()
        );
        let (mean_input, mean_row) = (inputs.mean_keepdim(0)?, weight.mean_keepdim(0)?);
        let rows = weight.broadcast_sub(&mean_row)?;
        let (variances, axes) =
            eigenvectors(&(gram(&inputs.broadcast_sub(&mean_input)?)? / tokens as f64)?)?;
        let floor = DAMPING * f64::from(variances.mean_all()?.to_scalar::<f32>()?) + 1e-12;
        let spreads = (variances.relu()? + floor)?.sqrt()?;
        // Along these axes the inputs have unit variance, so the head's largest directions there move its logits most.
        let (coloured, white) = (axes.broadcast_mul(&spreads)?, axes.broadcast_div(&spreads)?);
        let (energies, all) =
            eigenvectors(&product(&coloured.t()?, &product(&gram(&rows)?, &coloured)?)?)?;
        let rank = hidden.div_ceil(3).next_multiple_of(32).min(hidden);
        let largest = |x: &Tensor| x.narrow(1, hidden - rank, rank)?.contiguous();
        // A direction's size is shared evenly between the two layers, since both round.
        let (directions, sizes) =
            (largest(&all)?, (largest(&energies)?.relu()? + 1e-12)?.powf(0.25)?);
        let scores = product(&rows, &product(&coloured, &directions.broadcast_div(&sizes)?)?)?;
        let projection = product(&white, &directions.broadcast_mul(&sizes)?)?.t()?;
        let at_mean = |matrix: &Tensor| product(matrix, &mean_input.t()?)?.flatten_all();
        let offsets = at_mean(&projection)?.neg()?.pad_with_zeros(0, 0, 1)?;
        let projection = SparseMatrix::from_dense(&Tensor::cat(&[projection, mean_row], 0)?)?;
        let levels = crate::ops::round_at(&scores, None, Balance::Given(None), Bits::Four)?;
        let scores =
            SparseMatrix::from_rounded(&levels.with_all_entries()?, DType::F32, &Device::Cpu)?;
        Ok(Self {
            project: SparseLinear::new(projection, Some(offsets))?.into(),
            score: SparseLinear::new(scores, Some(at_mean(&rows)?))?.into(),
        })
    }

    pub(crate) fn check_vocabulary(vocabulary: usize) -> Result<()> {
        let least = Self::LEAST_VOCABULARY;
        ensure!(
            vocabulary >= least,
            "a screen for {vocabulary} tokens would save nothing: expected {least} or more"
        );
        Ok(())
    }

    /// Loads the screen of the head whose builder this is, if [`put_screen`](crate::io::CheckpointWriter::put_screen) stored one.
    ///
    /// # Errors
    /// If it is damaged, or of another head's shape.
    pub fn load(hidden: usize, vocabulary: usize, vb: VarBuilder) -> Result<Option<Self>> {
        let vb = vb.pp(SCREEN);
        let request = Request::about(&vb);
        if request.origin.as_ref().is_some_and(|origin| !origin.packs || origin.shard.is_some()) {
            return Ok(None);
        }
        let shape = with_tensors(&request, &vb, |source, start| {
            let form = Form::of(source, &format!("{start}score.weight"))?;
            Ok(form.map(|form| form.header(source)).transpose()?.map(|header| header.0))
        })?;
        match shape.as_deref() {
            None => Ok(None),
            Some(&[_, rank]) if (1..=hidden).contains(&rank) => Ok(Some(Self {
                project: linear(hidden, rank + 1, vb.pp("project"))?,
                score: linear(rank, vocabulary, vb.pp("score"))?,
            })),
            Some(other) => {
                fail!("a screen of shape {other:?}: expected [{vocabulary}, at most {hidden}]")
            }
        }
    }

    /// `[tokens, hidden]` in f32 gives `[tokens][vocabulary]`, and each token's mean, which those estimates leave out.
    fn estimates(&self, x: &Tensor, vocabulary: usize) -> Result<(Vec<f32>, Vec<f32>)> {
        let projected = self.project.product(x)?;
        let rank = projected.dim(D::Minus1)? - 1;
        let scores = self.score.product(&projected.narrow(1, 0, rank)?)?;
        ensure!(
            scores.dim(1)? == vocabulary,
            "a head of {vocabulary} tokens: expected the screen's {}",
            scores.dim(1)?
        );
        Ok((
            scores.flatten_all()?.to_vec1()?,
            projected.narrow(1, rank, 1)?.flatten_all()?.to_vec1()?,
        ))
    }
}

/// A head that reads only the rows of its likely tokens: about a quarter of an int8 head's bytes, with its screen's.
///
/// The twelfth of the vocabulary with the highest estimates, and at least about 4,096 tokens, get exact logits. The others
/// keep their estimates. It holds the head's levels a second time, by rows.
///
/// All logits are exact, and no time is saved, unless the head is int8, has no bias, is on the CPU and not tracked, and the
/// input takes no gradient.
///
/// # Shapes
/// `[.., hidden]` gives `[.., vocabulary]`.
#[derive(Clone)]
pub struct ScreenedHead {
    head: Linear,
    screen: Screen,
    /// With the head's vocabulary and hidden size.
    rows: Option<(Arc<Rows>, (usize, usize))>,
}

impl ScreenedHead {
    /// The screen is one that was fitted to this head, before or after its rounding.
    ///
    /// # Errors
    /// If there is no memory for the rows.
    pub fn new(head: Linear, screen: Screen) -> Result<Self> {
        let levels = Self::matrix_of(&head).map(SparseMatrix::to_rounded).transpose()?.flatten();
        let rows = levels.and_then(|levels| Some((Arc::new(Rows::new(&levels)?), levels.dims())));
        Ok(Self { head, screen, rows })
    }

    /// A head's weight, if a screen can spare it work.
    pub(crate) fn matrix_of(head: &Linear) -> Option<&SparseMatrix> {
        let Layer::Sparse(layer) = head.fixed()? else { return None };
        let weight = layer.weight();
        (layer.bias().is_none()
            && weight.device().is_cpu()
            && weight.precision() == Precision::Int8)
            .then_some(weight)
    }

    /// `forward` on threads of our own.
    pub(crate) fn product(&self, x: &Tensor) -> Result<Tensor> {
        let fits = |hidden| {
            x.device().is_cpu()
                && x.dims().last() == Some(&hidden)
                && x.elem_count() > 0
                && !x.track_op()
        };
        let Some((rows, (vocabulary, hidden))) =
            self.rows.as_ref().filter(|(_, dims)| fits(dims.1))
        else {
            return self.head.product(x);
        };
        let tokens = x.reshape(((), *hidden))?.to_dtype(DType::F32)?;
        let (mut logits, means) = self.screen.estimates(&tokens, *vocabulary)?;
        with_floats(&tokens, |x| {
            rows.refine(
                x,
                (&mut logits, &means),
                LEAST_CANDIDATES.max(vocabulary / TOKENS_A_CANDIDATE),
            );
            Ok(())
        })?;
        upload(logits, [&x.dims()[..x.rank() - 1], &[*vocabulary]].concat(), x.dtype(), x.device())
    }

    /// The bytes that it holds beside the head's own.
    pub fn added_bytes(&self) -> usize {
        let rows = self.rows.as_ref().map_or(0, |(rows, _)| rows.size_in_bytes());
        rows + self.screen.project.size_in_bytes() + self.screen.score.size_in_bytes()
    }
}

impl Module for ScreenedHead {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        among_candles(x, || self.product(x))
    }
}

impl std::fmt::Debug for ScreenedHead {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Screened[{:?}]", self.head)
    }
}
