//! The layer whose weights are packed.

use super::host::{Transposed, float, is_flex};
use super::weight::Weight;
use crate::error::{self, ensure};
use crate::format::{Bitmask, Host, Mask, Stored};
use crate::prune::{balance::Balance, round::round};
use crate::{Pattern, Precision};
use burn::config::Config;
use burn::module::{Content, DisplaySettings, Module, ModuleDisplay, Param};
use burn::nn::{Linear, LinearConfig};
use burn::tensor::{DType, Device, Tensor, TensorData};

/// Makes a [`SparseLinear`] with random weights, to train or to load a record into.
#[derive(Config, Debug)]
pub struct SparseLinearConfig {
    d_input: usize,
    d_output: usize,
    pattern: Pattern,
    #[config(default = true)]
    bias: bool,
}

impl SparseLinearConfig {
    /// Initialises a `Linear` as Burn does, and prunes it.
    ///
    /// # Errors
    /// If a size is 0, or the weights would be 2³¹ or more.
    pub fn init(&self, device: &Device) -> error::Result<SparseLinear> {
        let (inputs, outputs) = (self.d_input, self.d_output);
        ensure!(
            inputs > 0 && outputs > 0,
            "{inputs} inputs and {outputs} outputs: expected at least 1"
        );
        crate::format::check_dense_dims((outputs, inputs))?;
        SparseLinear::prune(
            &LinearConfig::new(inputs, outputs).with_bias(self.bias).init(device),
            &self.pattern,
        )
    }
}

/// `y = x W + b` with a sparse or quantised weight. Its parameters are the kept values and the bias, so an
/// optimiser leaves it pruned. Quantised values are constants.
///
/// Without autodiff it holds only the packed layout of the fastest kernels: call `valid()` after
/// training. A record loads into a layer of the same sizes, pattern and precision, whatever its mask.
#[derive(Module, Debug)]
#[module(custom_display)]
pub struct SparseLinear {
    pub(super) weight: Weight,
    pub(super) bias: Option<Param<Tensor<1>>>,
}

impl SparseLinear {
    /// Keeps the weights of the largest magnitude that the pattern allows. The pattern means the same
    /// as for Candle: N:M runs along the inputs, and blocks are outputs × inputs.
    ///
    /// # Errors
    /// Unless the weights are finite f32, f16 or bf16, on Flex or a CubeCL backend.
    pub fn prune(linear: &Linear, pattern: &Pattern) -> error::Result<Self> {
        Self::masked(linear, Some(pattern))
    }

    /// Packs a layer that is already pruned, with the errors of [`prune`](Self::prune).
    pub fn from_linear(linear: &Linear) -> error::Result<Self> {
        Self::masked(linear, None)
    }

    fn masked(linear: &Linear, pattern: Option<&Pattern>) -> error::Result<Self> {
        let transposed = Transposed::of_layer(linear)?;
        let keep = pattern.map(|pattern| transposed.mask(pattern));
        let matrix = Bitmask::from_dense(&transposed.values, transposed.dims, keep.as_deref())?;
        let capacity = pattern.map_or(0, |pattern| pattern.most_kept(transposed.dims));
        Self::in_place_of(linear, Stored::Exact(Host::Bitmask(matrix)), capacity)
    }

    /// With a dense layer's bias, type and device.
    pub(super) fn in_place_of(
        linear: &Linear,
        matrix: Stored,
        capacity: usize,
    ) -> error::Result<Self> {
        let dense = linear.weight.val();
        let weight = Weight::new(matrix, (capacity, None), dense.dtype(), &dense.device())?;
        Ok(Self { weight, bias: linear.bias.clone() })
    }

    /// The layer with its kept weights rounded to the nearest levels, or with exact values, which train. The
    /// pattern `0` gives a dense one. On Flex, a quantised layer also rounds its inputs, each token by itself.
    ///
    /// # Errors
    /// If a weight is not finite or a loaded record was damaged.
    pub fn quantize(&self, precision: Precision) -> error::Result<Self> {
        let (bits, own) = (precision.bits(), &self.weight);
        if precision == own.precision() {
            return Ok(self.clone());
        }
        let (float, stored) = (float(own.dtype())?, own.to_stored()?);
        let matrix = match bits {
            None => Stored::Exact(stored.into_host().rounded(float)?),
            Some(bits) => {
                let dense =
                    Vec::from_iter(stored.to_dense()?.into_iter().map(|own| float.round(own)));
                crate::prune::check_finite(&dense, own.dims.1, "the weights")?;
                let (entries, balance) = match stored {
                    Stored::Levels(levels) => {
                        (levels.mask().clone(), Balance::as_in(Some(&levels)))
                    }
                    Stored::Exact(_) => (
                        Mask::of(&dense, own.dims, |&value| value != 0.0)?.into(),
                        Balance::ByWeights,
                    ),
                };
                Stored::Levels(round(&dense, entries, (bits, float), balance)?)
            }
        };
        let weight =
            Weight::new(matrix, (own.capacity(), own.threshold()?), own.dtype(), &own.device())?;
        Ok(Self { weight, bias: self.bias.clone() })
    }

    /// How its kept weights are stored.
    pub fn precision(&self) -> Precision {
        self.weight.precision()
    }

    /// Applies the layer.
    ///
    /// # Shapes
    /// `[.., d_input]` gives `[.., d_output]`.
    ///
    /// # Panics
    /// As Burn's own layers do, where [`try_forward`](Self::try_forward) gives an error.
    #[track_caller]
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        self.try_forward(input).unwrap_or_else(|error| panic!("SparseLinear got {error}"))
    }

    /// As [`forward`](Self::forward). On Flex the input may always be f32, and for a quantised layer any float type.
    ///
    /// # Errors
    /// If the input has another width, device or dtype, or a loaded record was damaged.
    pub fn try_forward<const D: usize>(&self, input: Tensor<D>) -> error::Result<Tensor<D>> {
        let ((outputs, inputs), mut dims) = (self.weight.dims, input.dims());
        let (device, dtype, own_device, own) =
            (input.device(), input.dtype(), self.weight.device(), self.weight.dtype());
        ensure!(
            dims.last() == Some(&inputs),
            "an input of shape {dims:?}: expected [.., {inputs}]"
        );
        ensure!(device == own_device, "an input on {device:?}: expected {own_device:?}");
        ensure!(
            dtype == own
                || dtype == DType::F32 && is_flex(&device)
                || self.precision() != Precision::Exact && float(dtype).is_ok(),
            "an input of dtype {}: expected {}",
            dtype.name(),
            own.name()
        );
        let tokens = input.shape().num_elements() / inputs;
        dims[D - 1] = outputs;
        if tokens == 0 {
            return Ok(Tensor::zeros(dims, (&device, dtype)));
        }
        let bias = self.bias.as_ref().map(Param::val);
        Ok(self.weight.multiply(input.reshape([tokens, inputs]), bias)?.reshape(dims))
    }

    /// The weights that the kernels use, with their zeros, in a layer that skips no input.
    ///
    /// # Errors
    /// If a loaded record was damaged.
    pub fn to_linear(&self) -> error::Result<Linear> {
        let ((outputs, inputs), device) = (self.weight.dims, self.weight.device());
        let columns = self.weight.to_stored()?.into_host().into_csr().transpose()?;
        let data = TensorData::new(columns.to_dense()?, [inputs, outputs]);
        let weight = Param::from_tensor(Tensor::from_data(data, (&device, self.weight.dtype())));
        Ok(Linear { weight, bias: self.bias.clone() })
    }

    /// How many weights it keeps.
    pub fn nnz(&self) -> usize {
        self.weight.nnz()
    }

    /// The bytes of its weight on its device. An input that takes gradients adds a list of the
    /// entries, and a backward pass the indices of the transpose.
    pub fn size_in_bytes(&self) -> usize {
        self.weight.size_in_bytes()
    }
}

impl ModuleDisplay for SparseLinear {
    fn custom_settings(&self) -> Option<DisplaySettings> {
        DisplaySettings::new().with_new_line_after_attribute(false).optional()
    }

    fn custom_content(&self, content: Content) -> Option<Content> {
        let (outputs, inputs) = self.weight.dims;
        let sizes = content.add("d_input", &inputs).add("d_output", &outputs);
        let content = sizes.add("bias", &self.bias.is_some()).add("nnz", &self.nnz());
        match self.precision() {
            Precision::Exact => content,
            quantized => content.add("precision", &quantized.to_string()),
        }
        .optional()
    }
}
