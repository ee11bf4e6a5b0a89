//! Balances each input against its weights before they are rounded, as SmoothQuant and AWQ do.
//!
//! A layer stores `weight / scale` and multiplies `input × scale`, with one scale an input. A model that moves a
//! factor from an input to its weights moves the scale by as much, so it rounds as before.

use crate::element::Float;
use crate::format::{InputScales, Rounded};
use crate::precision::Bits;
use rayon::prelude::*;

/// An input counts as adding at least this share of what a typical one adds to the outputs. One that the samples
/// hardly show may still come later, and must then not drown the others.
const LEAST_CONTRIBUTION: f32 = 0.1;
/// Scales within this factor of one gain less than it costs to apply them.
const NEGLIGIBLE: f32 = 1.4;

/// How large the weights of each input are, over all the layers that share those inputs.
pub struct ColumnSizes {
    squares: Vec<f64>,
    counts: Vec<u32>,
}

fn median(values: impl Iterator<Item = f32>) -> Option<f32> {
    let mut positive = Vec::from_iter(values.filter(|&value| value > 0.0));
    let middle = positive.len().checked_sub(1)? / 2;
    Some(*positive.select_nth_unstable_by(middle, f32::total_cmp).1)
}

/// About the geometric mean of the non-zeros' magnitudes, since a float's bits are about its logarithm. Unlike a
/// norm, it does not follow a few large columns.
fn typical_magnitude(row: &[f32]) -> f32 {
    let bits: u64 = row.iter().map(|weight| u64::from(weight.abs().to_bits())).sum();
    let count = row.iter().filter(|&&weight| weight != 0.0).count().max(1);
    f32::from_bits((bits / count as u64) as u32).max(f32::MIN_POSITIVE)
}

impl ColumnSizes {
    pub fn new(cols: usize) -> Self {
        Self { squares: vec![0.0; cols], counts: vec![0; cols] }
    }

    /// Adds the non-zeros of row-major, finite weights. Each row counts alike, since it gets a scale of its own.
    pub fn add(&mut self, weights: &[f32]) {
        /// The bands' sums are added in their order, so that the result does not depend on the threads.
        const BAND_ROWS: usize = 256;
        let cols = self.counts.len();
        let of_band = |band: &[f32]| {
            let mut own = Self::new(cols);
            for row in band.chunks(cols) {
                let unit = 1.0 / f64::from(typical_magnitude(row));
                for ((square, count), &weight) in
                    own.squares.iter_mut().zip(&mut own.counts).zip(row)
                {
                    *square += (f64::from(weight) * unit).powi(2);
                    *count += u32::from(weight != 0.0);
                }
            }
            own
        };
        for band in weights.par_chunks(BAND_ROWS * cols).map(of_band).collect::<Vec<_>>() {
            self.squares.iter_mut().zip(band.squares).for_each(|(sum, more)| *sum += more);
            self.counts.iter_mut().zip(band.counts).for_each(|(sum, more)| *sum += more);
        }
    }

    /// The root mean square of each column's non-zeros, or zero.
    fn sizes(&self) -> Vec<f32> {
        let size = |(square, &count): (&f64, &u32)| {
            (square / f64::from(count.max(1))).sqrt().min(1e30) as f32
        };
        self.squares.iter().zip(&self.counts).map(size).collect()
    }

    /// The inputs' sizes, each raised to where it adds at least `share` of what a typical one does.
    pub fn raised(&self, inputs: &[f32], share: f32) -> Vec<f32> {
        let sizes = self.sizes();
        let typical =
            median(sizes.iter().zip(inputs).map(|(size, input)| size * input)).unwrap_or(1.0);
        let raised = |(&size, &input): (&f32, &f32)| match size > 0.0 {
            true => input.max(share * typical / size),
            false => input,
        };
        sizes.iter().zip(inputs).map(raised).collect()
    }

    /// The scales for a layer of some type, given the root mean square of each input where that is known. There are
    /// none if they would change little.
    pub fn input_scales(
        &self,
        inputs: Option<&[f32]>,
        (bits, float): (Bits, Float),
    ) -> Option<InputScales> {
        let scales = match inputs {
            Some(inputs) if bits == Bits::Eight => self.shared_with(inputs, 0.5)?,
            // Four bits lose far more than the inputs' eight, and a fit mends the errors of large inputs best.
            Some(inputs) if bits == Bits::Four => self.shared_with(inputs, 0.25)?,
            // FP8's exponent makes up for all but large differences.
            _ if bits == Bits::Fp8 => self.of_outliers(16.0, 16.0)?,
            // The largest columns of real models often have the largest inputs too, which a scale would raise.
            _ => self.of_outliers(2.0, 8.0)?,
        };
        // A GPU applies them in the layer's own 16 bits.
        let most = if float == Float::F16 { 16384.0 } else { 1e12 };
        let stored = |scale: &f32| Float::BF16.round(scale.clamp(1.0 / most, most));
        let is_worthwhile =
            scales.iter().any(|scale| !(1.0 / NEGLIGIBLE..NEGLIGIBLE).contains(scale));
        is_worthwhile.then(|| scales.iter().map(stored).collect())
    }

    /// A column of weights ends at its product with its input, to the power `share`, and the input has the rest.
    fn shared_with(&self, inputs: &[f32], share: f32) -> Option<Vec<f32>> {
        let (sizes, inputs) = (self.sizes(), self.raised(inputs, LEAST_CONTRIBUTION));
        let ratio = |(&size, &input): (&f32, &f32)| {
            if size > 0.0 { size.powf(1.0 - share) / input.powf(share) } else { 0.0 }
        };
        let scales = Vec::from_iter(sizes.iter().zip(&inputs).map(ratio));
        let typical = median(scales.iter().copied())?;
        let typical_input = median(scales.iter().zip(&inputs).map(|(scale, input)| scale * input))?;
        // An input that has no weights must only keep out of the others' way.
        let scale = |(&scale, &input): (&f32, &f32)| match scale > 0.0 {
            true => scale / typical,
            false => (typical_input / input / typical).min(1.0),
        };
        Some(scales.iter().zip(&inputs).map(scale).collect())
    }

    /// With nothing known of the inputs, only columns that are more than a factor `below` or `above` the typical
    /// size are brought to it. A column of few weights must be further off, since its size is largely chance.
    fn of_outliers(&self, below: f32, above: f32) -> Option<Vec<f32>> {
        let sizes = self.sizes();
        let typical = median(sizes.iter().copied())?;
        let scale = |(size, &count): (&f32, &u32)| {
            let (ratio, chance) = (size / typical, (16.0 / count as f32).exp2());
            if count > 0 && (ratio / above).max(1.0 / (ratio * below)) > chance {
                ratio
            } else {
                1.0
            }
        };
        Some(sizes.iter().zip(&self.counts).map(scale).collect())
    }
}

/// Where the input scales of a matrix that is rounded by itself come from.
#[derive(Clone)]
pub enum Balance {
    ByWeights,
    Given(Option<InputScales>),
}

impl Balance {
    /// A matrix that is rounded again keeps its scales, which calibration may have chosen.
    pub fn as_in(earlier: Option<&Rounded>) -> Self {
        earlier.map_or(Self::ByWeights, |own| Self::Given(own.scales().inputs.clone()))
    }

    /// For row-major weights.
    pub fn input_scales(
        self,
        weights: &[f32],
        cols: usize,
        values: (Bits, Float),
    ) -> Option<InputScales> {
        if let Self::Given(scales) = self {
            return scales;
        }
        let mut sizes = ColumnSizes::new(cols);
        sizes.add(weights);
        sizes.input_scales(None, values)
    }
}
