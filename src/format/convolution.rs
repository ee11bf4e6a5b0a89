//! The sizes of a convolution.
//!
//! ```text
//! x       [images][channels][height][width]      planar, as Candle has it. A 1-D signal is one row
//! kernel  [outputs][channels of a group][taps]   the dense weight, as Candle has it
//! matrix  [outputs][taps][channels of a group]   the compressed weight, whose N:M groups lie along the channels
//! patch   [taps][channels of a group]            what one position of the result reads: a token of that matrix
//! ```

use crate::error::{Result, ensure, fail};

/// Each pair is along the height, and along the width.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Convolution {
    /// 1 or 2.
    pub axes: usize,
    pub kernel: [usize; 2],
    pub stride: [usize; 2],
    pub padding: [usize; 2],
    pub dilation: [usize; 2],
    pub groups: usize,
}

/// A convolution of one input. Only the number of images may be zero.
#[derive(Debug, Clone, Copy)]
pub struct ConvShape {
    pub convolution: Convolution,
    pub images: usize,
    pub channels: usize,
    pub outputs: usize,
    pub input: [usize; 2],
    pub output: [usize; 2],
}

/// Some positions of the result, counted through all images: `first`, and each `step`th after it, in a circle.
#[derive(Debug, Clone, Copy)]
pub struct Positions {
    pub first: usize,
    pub step: usize,
    pub count: usize,
}

/// The rows and columns of the matrix of a weight of this shape.
pub fn matrix_dims(kernel: &[usize]) -> (usize, usize) {
    let (&rows, others) = kernel.split_first().unwrap_or((&1, &[]));
    (rows, others.iter().fold(1, |cols, &size| cols.saturating_mul(size)))
}

/// Transposes each of some matrices whose elements are `size` items, which turns a kernel into a matrix and back.
pub fn each_transposed<T: Copy>(items: &[T], (rows, cols): (usize, usize), size: usize) -> Vec<T> {
    let mut result = Vec::with_capacity(items.len());
    for matrix in items.chunks_exact((rows * cols * size).max(1)) {
        for column in 0..cols {
            for row in 0..rows {
                result.extend_from_slice(&matrix[(row * cols + column) * size..][..size]);
            }
        }
    }
    result
}

impl Convolution {
    /// The sizes of a kernel along its axes.
    pub fn kernel_sizes(&self) -> &[usize] {
        &self.kernel[2 - self.axes..]
    }

    /// For an input of shape `x`, and a matrix of these dimensions.
    pub fn shape(&self, x: &[usize], (outputs, cols): (usize, usize)) -> Result<ConvShape> {
        const LARGEST: usize = 1 << 30;
        let Self { kernel, stride, padding, dilation, groups, .. } = *self;
        ensure!(
            [kernel, stride, dilation, [groups, outputs]]
                .as_flattened()
                .iter()
                .all(|size| (1..LARGEST).contains(size))
                && padding.iter().all(|&size| size < LARGEST)
                && cols > 0,
            "a convolution of {outputs} outputs with a kernel of {:?}, stride {}, dilation {}, padding {} and {groups} \
             groups: expected sizes below 2^30, of which only the padding may be 0",
            self.kernel_sizes(),
            stride[1],
            dilation[1],
            padding[1]
        );
        ensure!(
            outputs.is_multiple_of(groups),
            "{groups} groups: expected a number that divides the {outputs} outputs"
        );
        let channels = cols / (kernel[0] * kernel[1]) * groups;
        let (images, input) = match (x, self.axes) {
            (&[images, own, width], 1) if own == channels => (images, [1, width]),
            (&[images, own, height, width], 2) if own == channels => (images, [height, width]),
            (_, 1) => fail!("an input of shape {x:?}: expected [batch, {channels}, length]"),
            _ => fail!("an input of shape {x:?}: expected [batch, {channels}, height, width]"),
        };
        let mut output = [0; 2];
        for axis in 0..2 {
            let (padded, reach) =
                (input[axis] + 2 * padding[axis], dilation[axis] * (kernel[axis] - 1) + 1);
            ensure!(
                (1..LARGEST).contains(&input[axis]) && padded >= reach,
                "an input of shape {x:?}: expected sides below 2^30 that, with their padding, hold a kernel that reaches over {reach}"
            );
            output[axis] = (padded - reach) / stride[axis] + 1;
        }
        let count = [images, outputs, output[0], output[1]]
            .iter()
            .try_fold(1usize, |count, &size| count.checked_mul(size));
        ensure!(
            count.is_some_and(|count| count < 1 << 40),
            "the result for an input of shape {x:?} is too large"
        );
        Ok(ConvShape { convolution: *self, images, channels, outputs, input, output })
    }
}

impl ConvShape {
    pub fn taps(&self) -> usize {
        self.convolution.kernel[0] * self.convolution.kernel[1]
    }

    /// The channels that one group reads.
    pub fn group_channels(&self) -> usize {
        self.channels / self.convolution.groups
    }

    pub fn group_outputs(&self) -> usize {
        self.outputs / self.convolution.groups
    }

    /// The length of a patch.
    pub fn cols(&self) -> usize {
        self.taps() * self.group_channels()
    }

    /// Of one image of the input.
    pub fn pixels(&self) -> usize {
        self.input[0] * self.input[1]
    }

    /// Of one image of the result.
    pub fn positions(&self) -> usize {
        self.output[0] * self.output[1]
    }

    pub fn tokens(&self) -> usize {
        self.images * self.positions()
    }

    pub fn result_dims(&self) -> Vec<usize> {
        [&[self.images, self.outputs], &self.output[2 - self.convolution.axes..]].concat()
    }

    /// Whether each patch is one pixel.
    pub fn reads_single_pixels(&self) -> bool {
        let Convolution { kernel, padding, groups, .. } = self.convolution;
        (kernel, padding, groups) == ([1; 2], [0; 2], 1)
    }

    /// Whether its patches are all the pixels.
    pub fn is_pointwise(&self) -> bool {
        self.reads_single_pixels() && self.convolution.stride == [1; 2]
    }

    /// The place along an axis of the input that a tap reads for a place of the result, unless that is padding.
    #[inline(always)]
    pub fn source(&self, axis: usize, place: usize, tap: usize) -> Option<usize> {
        let Convolution { stride, padding, dilation, .. } = &self.convolution;
        let at = (place * stride[axis] + tap * dilation[axis]).wrapping_sub(padding[axis]);
        (at < self.input[axis]).then_some(at)
    }

    /// The places along an axis of the result for which a tap reads no padding.
    pub fn inside(&self, axis: usize, tap: usize) -> std::ops::Range<usize> {
        let Convolution { stride, padding, dilation, .. } = &self.convolution;
        let first_at = |edge: usize| {
            edge.saturating_sub(tap * dilation[axis]).div_ceil(stride[axis]).min(self.output[axis])
        };
        first_at(padding[axis])..first_at(padding[axis] + self.input[axis])
    }

    pub fn all_positions(&self) -> Positions {
        Positions { first: 0, step: 1, count: self.tokens() }
    }

    /// Enough positions to fit the weights to, spread over all images and all their parts.
    pub fn sample(&self) -> Positions {
        let (tokens, wanted) =
            (self.tokens(), (8 * self.cols()).max(8192).div_ceil(self.convolution.groups));
        if tokens <= wanted {
            return self.all_positions();
        }
        // The golden ratio falls in step with no width, and a step with no factor in common repeats no position.
        let is_coprime = |&step: &usize| {
            let euclid =
                std::iter::successors(Some((tokens, step)), |&(a, b)| (b > 0).then(|| (b, a % b)));
            euclid.last() == Some((1, 0))
        };
        let step = ((0.618_034 * tokens as f64) as usize..).find(is_coprime).unwrap_or(1);
        Positions { first: 0, step, count: wanted }
    }
}
