//! Calibration of one layer of any model.

use crate::error::ensure;
use crate::fit::{Method, Recipe, Samples};
use crate::ops::mask::check_matrix;
use crate::ops::storage::{check_device, output_shape};
use crate::{Pattern, Precision, SparseLinear};
use candle_core::{DType, Result, Tensor};
use candle_nn::Linear;

/// A dense layer and a summary of its sample inputs, of `inputs²` numbers however many tokens come.
#[derive(Debug, Clone)]
pub struct Calibration {
    linear: Linear,
    samples: Samples<Tensor>,
}

impl Calibration {
    /// A calibration with no samples yet.
    ///
    /// # Errors
    /// Unless the weight is a matrix of finite f32, f16 or bf16, with at least one element.
    pub fn new(linear: &Linear) -> Result<Self> {
        let weight = linear.weight().detach();
        check_matrix("weights", &weight)?;
        ensure!(
            weight.elem_count() > 0,
            "weights of shape {:?}: expected at least one",
            weight.dims()
        );
        let weight = weight.to_dtype(DType::F32)?.contiguous()?;
        Ok(Self { linear: linear.clone(), samples: Samples::new(weight) })
    }

    /// Adds sample inputs, `[.., inputs]`, on which the layer should give what it gives now.
    ///
    /// # Errors
    /// If they have another width or device, or are not finite. They are then not added.
    pub fn add(&mut self, inputs: &Tensor) -> Result<()> {
        self.tokens("sample inputs", inputs, 1)?.map_or(Ok(()), |x| self.samples.add(&x))
    }

    /// Adds sample inputs with the outputs that are wanted for them, `[.., outputs]`. Give the inputs
    /// of the model as pruned so far and the outputs of the dense one, and [`Method::Refit`] also
    /// mends what the earlier layers lost. The other methods ignore the targets.
    ///
    /// # Errors
    /// As for [`add`](Self::add), and if the two differ in their tokens.
    pub fn add_with_targets(&mut self, inputs: &Tensor, targets: &Tensor) -> Result<()> {
        let expected = output_shape(inputs, self.samples.weight.dims2()?)?;
        ensure!(
            targets.shape() == &expected,
            "targets of shape {:?}: expected {:?}",
            targets.dims(),
            expected.dims()
        );
        let Some((x, y)) =
            self.tokens("sample inputs", inputs, 1)?.zip(self.tokens("targets", targets, 0)?)
        else {
            return Ok(());
        };
        let bias =
            self.linear.bias().map(|bias| bias.detach().to_dtype(DType::F32)?.reshape((1, ())));
        self.samples.add_with_targets(&x, &y, bias.transpose()?)
    }

    /// The layer pruned to exactly the pattern, in its own dtype. Any number of samples will do, but
    /// several tokens for each input give a better one.
    ///
    /// # Errors
    /// If there are no samples, unless the method is [`Method::Magnitude`].
    pub fn prune(&self, pattern: &Pattern, method: Method) -> Result<SparseLinear> {
        self.compress(pattern, Precision::Exact, method)
    }

    /// As [`prune`](Self::prune), with the kept weights rounded. [`Method::Refit`] and
    /// [`Method::SparseGpt`] move the other weights to make up for each one's rounding. The pattern `0`
    /// rounds without pruning.
    ///
    /// # Errors
    /// As for [`prune`](Self::prune).
    pub fn compress(
        &self,
        pattern: &Pattern,
        precision: Precision,
        method: Method,
    ) -> Result<SparseLinear> {
        let recipe = Recipe { pattern: *pattern, bits: precision.bits() };
        if method == Method::Magnitude {
            return SparseLinear::prune(&self.linear, pattern)?.quantize(precision);
        }
        let weight = self.samples.fit(method, &recipe, self.linear.weight().dtype().try_into()?)?;
        SparseLinear::new(weight, self.linear.bias().cloned())
    }

    /// `[tokens, size]` in f32, where the weight has that size along `axis`, unless there are no tokens.
    fn tokens(&self, what: &str, tensor: &Tensor, axis: usize) -> Result<Option<Tensor>> {
        let size = self.samples.weight.dim(axis)?;
        ensure!(
            tensor.dims().last() == Some(&size),
            "{what} of shape {:?}: expected [.., {size}]",
            tensor.dims()
        );
        check_device(what, tensor, self.samples.weight.device())?;
        if tensor.elem_count() == 0 {
            return Ok(None);
        }
        let tokens = tensor.detach().to_dtype(DType::F32)?.reshape(((), size))?;
        check_matrix(what, &tokens)?;
        Ok(Some(tokens))
    }
}
