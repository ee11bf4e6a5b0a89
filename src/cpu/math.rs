//! Functions of one number with no branch and no call, so that loops over them are vectorised.

use super::simd::{Lanes, ROUNDER};
use std::f32::consts::{LN_2, LOG2_E};

#[inline(always)]
fn mul_add<V: Lanes>(a: f32, b: f32, c: f32) -> f32 {
    if V::HAS_FMA { a.mul_add(b, c) } else { a * b + c }
}

/// The highest power comes first.
#[inline(always)]
fn polynomial<V: Lanes, const N: usize>(x: f32, coefficients: [f32; N]) -> f32 {
    let mut value = coefficients[0];
    for &coefficient in &coefficients[1..] {
        value = mul_add::<V>(value, x, coefficient);
    }
    value
}

/// Where either is NaN, `b`.
#[inline(always)]
pub fn larger(a: f32, b: f32) -> f32 {
    if a > b { a } else { b }
}

/// To 3e-7 of its value, for x below 127. Below -100 it is zero, so that no product with it is subnormal.
#[inline(always)]
pub fn exp2<V: Lanes>(x: f32) -> f32 {
    // Its low bits then hold the nearest whole number, plus the bias of an exponent.
    const SHIFT: f32 = ROUNDER + 127.0;
    let shifted = x + SHIFT;
    let near_one = polynomial::<V, 6>(
        x - (shifted - SHIFT),
        [0.001_326_472_7, 0.009_671_513, 0.055_507_336, 0.240_222_42, LN_2, 1.0],
    );
    if x < -100.0 { 0.0 } else { near_one * f32::from_bits(shifted.to_bits() << 23) }
}

/// `x / (1 + 2^exponent)`.
#[inline(always)]
fn gated<V: Lanes>(x: f32, exponent: f32) -> f32 {
    x / (1.0 + exp2::<V>(if exponent > 126.0 { 126.0 } else { exponent }))
}

#[inline(always)]
pub fn silu<V: Lanes>(x: f32) -> f32 {
    gated::<V>(x, -LOG2_E * x)
}

/// The approximation by tanh.
#[inline(always)]
pub fn tanh_gelu<V: Lanes>(x: f32) -> f32 {
    const SLOPE: f32 = -1.595_769_2 * LOG2_E;
    gated::<V>(x, x * mul_add::<V>(x * x, 0.044_715 * SLOPE, SLOPE))
}

/// The normal distribution's share below x. Its tail is two to the power of a polynomial that falls for ever, whose
/// minimax fit leaves the share and GELU off by 7e-7 at most.
#[inline(always)]
fn normal<V: Lanes>(x: f32) -> f32 {
    let tail = exp2::<V>(polynomial::<V, 6>(
        x.abs(),
        [-0.000_502_870_77, 0.007_300_679_6, -0.052_388_065, -0.459_368_2, -1.151_070_1, -1.0],
    ));
    if x > 0.0 { 1.0 - tail } else { tail }
}

#[inline(always)]
pub fn gelu<V: Lanes>(x: f32) -> f32 {
    x * normal::<V>(x)
}

#[inline(always)]
pub fn gelu_slope<V: Lanes>(x: f32) -> f32 {
    normal::<V>(x) + 0.398_942_3 * x * exp2::<V>(x * x * (-0.5 * LOG2_E))
}

/// The slope of `x × sigmoid(inner)`, where `inner` has the slope `rise`.
#[inline(always)]
pub fn gated_slope<V: Lanes>(x: f32, inner: f32, rise: f32) -> f32 {
    let gate = gated::<V>(1.0, -LOG2_E * inner);
    gate * (1.0 + x * (1.0 - gate) * rise)
}
