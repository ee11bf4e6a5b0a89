//! Calibration of one layer.

use super::SparseLinear;
use super::host::{Transposed, float, floats, tokens_of};
use crate::error::{Result, ensure};
use crate::fit::{Dense, HostMatrix, Method, Recipe, Samples};
use crate::{Pattern, Precision};
use burn::nn::Linear;
use burn::tensor::Tensor;

/// A dense layer and a summary of its sample inputs, of `inputs²` numbers however many tokens come. The fit runs
/// on the CPU, and gives the weights that it gives there for Candle.
///
/// ```
/// use burn::{nn::LinearConfig, prelude::*, tensor::Distribution};
/// use candle_sparse::burn::{Calibration, Method};
///
/// let device = Device::flex();
/// let mut calibration = Calibration::new(&LinearConfig::new(32, 16).init(&device))?;
/// calibration.add(Tensor::<3>::random([4, 100, 32], Distribution::Default, &device))?;
/// assert_eq!(calibration.prune(&"2:4".parse()?, Method::Refit)?.nnz(), 256);
/// # Ok::<(), candle_sparse::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct Calibration {
    linear: Linear,
    samples: Samples<HostMatrix>,
}

impl Calibration {
    /// A calibration with no samples yet.
    ///
    /// # Errors
    /// Unless the weights are finite f32, f16 or bf16.
    pub fn new(linear: &Linear) -> Result<Self> {
        let Transposed { dims, values } = Transposed::of_layer(linear)?;
        Ok(Self { linear: linear.clone(), samples: Samples::new(HostMatrix::new(values, dims)) })
    }

    /// Adds sample inputs, on which the layer should give what it gives now.
    ///
    /// # Shapes
    /// `[.., d_input]`.
    ///
    /// # Errors
    /// If they have another width, or are not finite. They are then not added.
    pub fn add<const D: usize>(&mut self, inputs: Tensor<D>) -> Result<()> {
        let x = checked("sample inputs", inputs, self.samples.weight.size().1)?;
        x.map_or(Ok(()), |x| self.samples.add(&x))
    }

    /// Adds sample inputs with the outputs that are wanted for them. Give the inputs of the model as pruned so far
    /// and the outputs of the dense one, and [`Method::Refit`] also mends what the earlier layers lost. The other
    /// methods ignore the targets.
    ///
    /// # Shapes
    /// `[.., d_input]` and `[.., d_output]`.
    ///
    /// # Errors
    /// As for [`add`](Self::add), and if the two differ in their tokens.
    pub fn add_with_targets<const D: usize>(
        &mut self,
        inputs: Tensor<D>,
        targets: Tensor<D>,
    ) -> Result<()> {
        let ((outputs, width), mut expected, got) =
            (self.samples.weight.size(), inputs.dims(), targets.dims());
        let x = checked("sample inputs", inputs, width)?;
        expected[D - 1] = outputs;
        ensure!(got == expected, "targets of shape {got:?}: expected {expected:?}");
        let Some((x, y)) = x.zip(checked("targets", targets, outputs)?) else { return Ok(()) };
        let bias = self.linear.bias.as_ref().map(|bias| floats(bias.val().into_data()));
        self.samples.add_with_targets(&x, &y, bias.map(|bias| HostMatrix::new(bias, (1, outputs))))
    }

    /// The layer pruned to exactly the pattern. Any number of samples will do, but several tokens for each input
    /// give a better one.
    ///
    /// # Errors
    /// If there are no samples, unless the method is [`Method::Magnitude`].
    pub fn prune(&self, pattern: &Pattern, method: Method) -> Result<SparseLinear> {
        self.compress(pattern, Precision::Exact, method)
    }

    /// As [`prune`](Self::prune), with the mask and the levels fitted together. The pattern `0` rounds without pruning.
    ///
    /// # Errors
    /// As for [`prune`](Self::prune).
    pub fn compress(
        &self,
        pattern: &Pattern,
        precision: Precision,
        method: Method,
    ) -> Result<SparseLinear> {
        if method == Method::Magnitude {
            return SparseLinear::prune(&self.linear, pattern)?.quantize(precision);
        }
        let recipe = Recipe { pattern: *pattern, bits: precision.bits() };
        let matrix = self.samples.fit(method, &recipe, float(self.linear.weight.val().dtype())?)?;
        SparseLinear::in_place_of(
            &self.linear,
            matrix,
            pattern.most_kept(self.samples.weight.size()),
        )
    }
}

fn checked<const D: usize>(
    what: &str,
    tensor: Tensor<D>,
    width: usize,
) -> Result<Option<HostMatrix>> {
    let dims = tensor.dims();
    ensure!(dims.last() == Some(&width), "{what} of shape {dims:?}: expected [.., {width}]");
    tokens_of(tensor).map(|tokens| tokens.check(what).map(|()| tokens)).transpose()
}
