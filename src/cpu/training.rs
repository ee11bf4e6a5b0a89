//! What only training needs: the gradients of `rowwise`, and the loss between two models' logits.

use super::dense::dot;
use super::math::{gated_slope, gelu_slope};
use super::rowwise::{Curve, Norm, Rows, build, exponentiate, highest, total, written};
use super::simd::{InstructionSet, vectorized};
use super::threads::Shared;
use crate::error::Result;
use std::f32::consts::LOG2_E;
use std::mem::MaybeUninit;

impl Norm<'_> {
    /// The gradient of the input, from that of the result.
    pub fn gradient(&self, x: Rows, gradient: Rows) -> Result<Vec<f32>> {
        let (set, count) = (InstructionSet::current(), x.width as f32);
        let fill = |row: usize, [to]: [&mut [MaybeUninit<f32>]; 1]| {
            // SAFETY: the set is enabled, and the rows are equally long.
            vectorized!(set, V => unsafe {
                let x = x.row(row);
                let mean = if self.removes_mean { total::<V, false>(x, 0.0) / count } else { 0.0 };
                let scale = 1.0 / (total::<V, true>(x, -mean) / count + self.epsilon).sqrt();
                let pulls = written(to, gradient.row(row).iter().zip(self.weight).map(|(pull, gain)| pull * gain));
                let sum = total::<V, false>(pulls, 0.0);
                let slope = (dot::<V, f32>(pulls, x) - mean * sum) / count * scale * scale;
                let shift = if self.removes_mean { sum / count } else { 0.0 };
                for (pull, x) in pulls.iter_mut().zip(x) {
                    *pull = scale * (*pull - shift - (x - mean) * slope);
                }
            })
        };
        // SAFETY: it writes the whole row.
        unsafe { build(x, 6, fill) }.map(|[result]| result)
    }
}

/// The gradient of an activation's input, from that of its result with any factors.
pub fn activate_gradient(
    curve: Curve,
    x: Rows,
    factors: Option<Rows>,
    gradient: Rows,
) -> Result<Vec<f32>> {
    const GAIN: f32 = 1.595_769_2;
    let set = InstructionSet::current();
    let fill = |row: usize, [to]: [&mut [MaybeUninit<f32>]; 1]| {
        vectorized!(set, V => {
            let pulls = written(to, gradient.row(row).iter().copied());
            macro_rules! times {
                ($x:ident in $values:expr => $factor:expr) => {
                    for (pull, &$x) in pulls.iter_mut().zip($values) {
                        *pull *= $factor;
                    }
                };
            }
            match curve {
                Curve::Gelu => times!(x in x.row(row) => gelu_slope::<V>(x)),
                Curve::Silu => times!(x in x.row(row) => gated_slope::<V>(x, x, 1.0)),
                Curve::Relu => times!(x in x.row(row) => f32::from(x > 0.0)),
                Curve::TanhGelu => times!(x in x.row(row) => {
                    gated_slope::<V>(x, GAIN * x * (1.0 + 0.044_715 * x * x), GAIN * (1.0 + 0.134_145 * x * x))
                }),
            }
            if let Some(factors) = factors {
                times!(factor in factors.row(row) => factor);
            }
        })
    };
    // SAFETY: it writes the whole row.
    unsafe { build(x, 12, fill) }.map(|[result]| result)
}

/// Turns scores into their softmax, and returns the logarithm of the total that it divided by.
pub fn into_softmax(set: InstructionSet, scores: &mut [f32]) -> f32 {
    // SAFETY: the set is enabled.
    vectorized!(set, V => unsafe {
        let top = highest::<V>(scores, f32::MIN);
        let total = exponentiate::<V>(scores, top, LOG2_E);
        let share = if total == 0.0 { 0.0 } else { 1.0 / total };
        scores.iter_mut().for_each(|score| *score *= share);
        top + total.ln()
    })
}

/// Turns the gradient of a softmax's result into that of its scores, times a scale.
pub fn through_softmax(set: InstructionSet, shares: &[f32], pulls: &mut [f32], scale: f32) {
    assert_eq!(shares.len(), pulls.len());
    vectorized!(set, V => {
        // SAFETY: the set is enabled, and the two are equally long.
        let mean = unsafe { dot::<V, f32>(shares, pulls) };
        pulls.iter_mut().zip(shares).for_each(|(pull, share)| *pull = scale * share * (*pull - mean));
    })
}

/// The gradient of each row's Kullback-Leibler divergence from the teacher's likelihoods, and those.
pub fn diverge(student: Rows, teacher: Rows) -> Result<[Vec<f32>; 2]> {
    let (set, mut losses) = (InstructionSet::current(), vec![0.0; student.count]);
    let of_rows = Shared::new(losses.as_mut_ptr());
    let fill = |row: usize, [to]: [&mut [MaybeUninit<f32>]; 1]| {
        let (own, mut wanted) =
            (written(to, student.row(row).iter().copied()), teacher.row(row).to_vec());
        let offset = into_softmax(set, own) - into_softmax(set, &mut wanted);
        vectorized!(set, V => {
            let logits = teacher.row(row).iter().zip(student.row(row));
            for ((own, wanted), (of_teacher, of_student)) in own.iter_mut().zip(&mut wanted).zip(logits) {
                *own -= *wanted;
                *wanted = if *wanted == 0.0 { 0.0 } else { *wanted * (of_teacher - of_student + offset) };
            }
            // SAFETY: the set is enabled, and each row has a place of its own.
            unsafe { *of_rows.at(row) = total::<V, false>(&wanted, 0.0) };
        })
    };
    // SAFETY: it writes the whole row.
    let [gradient] = unsafe { build(student, 30, fill) }?;
    Ok([gradient, losses])
}
