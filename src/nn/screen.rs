//! A small copy of a decoder's head, which says where that head's logits must be exact.

use super::layer::Layer;
use super::linear::Linear;
use super::load::{linear, with_tensors};
use super::request::Request;
use crate::cpu::SLAB_ROWS;
use crate::error::{ensure, fail};
use crate::fit::{eigenvectors, gram};
use crate::format::checkpoint::{Form, SCREEN};
use crate::ops::dense::product;
use crate::ops::mask::check_matrix;
use crate::ops::pool::among_candles;
use crate::ops::storage::{upload, with_floats};
use crate::precision::Bits;
use crate::prune::balance::Balance;
use crate::{SparseLinear, SparseMatrix};
use candle_core::{D, DType, Device, Result, Tensor};
use candle_nn::VarBuilder;

/// How many slabs of the head get exact logits. A slab's rows are interleaved, so all cost what one does.
const EXACT_SLABS: usize = 256;
/// Directions that the samples hardly show count with this share of the mean variance, for other kinds of text.
const DAMPING: f64 = 1e-3;

/// Estimates a head's logits from a third of the directions of its input, in int4. The head then reads only its rows
/// near the highest estimates, which spares about three quarters of an int8 head's bytes.
///
/// The vocabulary is cut into runs of 16 tokens. The 256 runs with the highest estimates get exact logits, and the others
/// keep their estimates.
#[derive(Debug, Clone)]
pub struct Screen {
    /// To those directions, and last to the mean of all logits.
    pub(crate) project: Linear,
    pub(crate) score: Linear,
}

impl Screen {
    /// A smaller vocabulary would gain nothing.
    const LEAST_VOCABULARY: usize = 2 * EXACT_SLABS * SLAB_ROWS;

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

    /// The head's logits through the screen. All are exact, and no time is saved, unless the head is int8 or int4, dense or N:M,
    /// with no bias, on the CPU, and `x` takes no gradient.
    ///
    /// # Shapes
    /// `[.., hidden]` gives `[.., vocabulary]`.
    ///
    /// # Errors
    /// If `x` does not fit the head, or the head has another shape than the screen was fitted to.
    pub fn logits(&self, head: &Linear, x: &Tensor) -> Result<Tensor> {
        among_candles(x, || self.of_layer(head, x))
    }

    pub(crate) fn of_layer(&self, head: &Linear, x: &Tensor) -> Result<Tensor> {
        match head.fixed() {
            Some(Layer::Sparse(layer)) if layer.bias().is_none() => {
                self.of_matrix(layer.weight(), x)
            }
            _ => head.product(x),
        }
    }

    pub(crate) fn of_matrix(&self, head: &SparseMatrix, x: &Tensor) -> Result<Tensor> {
        let (vocabulary, hidden) = head.dims();
        let fits = x.device().is_cpu()
            && x.dims().last() == Some(&hidden)
            && x.elem_count() > 0
            && !x.track_op();
        let Some(matrix) = head.held().on_cpu().filter(|matrix| fits && matrix.has_slabs()) else {
            return head.linear(x, None);
        };
        let (rows, slabs) = (x.reshape(((), hidden))?, vocabulary.div_ceil(SLAB_ROWS));
        let mut logits = self.estimates(&rows.to_dtype(DType::F32)?, vocabulary)?;
        // For many tokens, one pass over the head is less work. Its logits count in the same places.
        if rows.dim(0)? * EXACT_SLABS > slabs {
            with_floats(&head.linear(&rows, None)?, |exact| {
                for (logits, exact) in logits.chunks_mut(vocabulary).zip(exact.chunks(vocabulary)) {
                    for slab in highest_slabs(logits) {
                        let own = slab * SLAB_ROWS..vocabulary.min((slab + 1) * SLAB_ROWS);
                        logits[own.clone()].copy_from_slice(&exact[own]);
                    }
                }
                Ok(())
            })?;
        } else {
            with_floats(&rows, |rows| {
                for (logits, x) in logits.chunks_mut(vocabulary).zip(rows.chunks(hidden)) {
                    matrix.multiply_slabs(x, &highest_slabs(logits), logits);
                }
                Ok(())
            })?;
        }
        upload(logits, [&x.dims()[..x.rank() - 1], &[vocabulary]].concat(), x.dtype(), x.device())
    }

    fn estimates(&self, x: &Tensor, vocabulary: usize) -> Result<Vec<f32>> {
        let projected = self.project.product(x)?;
        let rank = projected.dim(D::Minus1)? - 1;
        let scores = self.score.product(&projected.narrow(1, 0, rank)?)?;
        ensure!(
            scores.dim(1)? == vocabulary,
            "a head of {vocabulary} tokens: expected the screen's {}",
            scores.dim(1)?
        );
        let means = projected.narrow(1, rank, 1)?.flatten_all()?.to_vec1::<f32>()?;
        with_floats(&scores, |scores| {
            let mut all = Vec::with_capacity(scores.len());
            for (scores, mean) in scores.chunks(vocabulary).zip(means) {
                all.extend(scores.iter().map(|score| score + mean));
            }
            Ok(all)
        })
    }

    /// The bytes that it holds.
    pub fn size_in_bytes(&self) -> usize {
        self.project.size_in_bytes() + self.score.size_in_bytes()
    }
}

/// Those that hold the highest estimates, in rising order.
fn highest_slabs(logits: &[f32]) -> Vec<usize> {
    // As whole numbers in the floats' order, whose maximum the compiler takes in vectors.
    let key = |logit: &f32| logit.to_bits() as i32 ^ (logit.to_bits() as i32 >> 31 & i32::MAX);
    let highest = |slab: &[f32]| i64::from(slab.iter().map(key).fold(i32::MIN, i32::max));
    let mut slabs = Vec::from_iter(
        logits.chunks(SLAB_ROWS).zip(0..).map(|(slab, index)| !highest(slab) << 32 | index),
    );
    let count = EXACT_SLABS.min(slabs.len());
    slabs.select_nth_unstable(count - 1);
    let mut chosen = Vec::from_iter(slabs[..count].iter().map(|&slab| slab as u32 as usize));
    chosen.sort_unstable();
    chosen
}
