//! Convolutions and batch norm, against plain loops.

use crate::support::*;
use candle_core::{DType, Device, Module, ModuleT, Result, Tensor, Var};
use candle_nn::VarBuilder;
use candle_sparse::nn::{self, Conv1d, Conv1dConfig, Conv2d, Conv2dConfig};
use candle_sparse::{Pattern, Precision, pruned, quantized};
use rand::Rng;

on_every_device!(
    dense_convolutions_equal_the_loops,
    every_recipe_equals_the_loops_on_its_weights,
    gradients_are_the_adjoints,
    batch_norm_equals_candles,
);

const CPU: &Device = &Device::Cpu;

/// A 1-D one has no height.
#[derive(Debug, Clone)]
struct Case {
    x: Vec<usize>,
    weight: Vec<usize>,
    config: Conv2dConfig,
}

type Layer = (Box<dyn Module>, Tensor);

impl Case {
    fn new(x: &[usize], weight: &[usize], [stride, padding, dilation]: [usize; 3]) -> Self {
        let config = Conv2dConfig {
            stride,
            padding,
            dilation,
            groups: x[1] / weight[1],
            ..Default::default()
        };
        Self { x: x.into(), weight: weight.into(), config }
    }

    fn random(seed: u64) -> Self {
        let mut rng = seeded(seed);
        let (axes, groups) = (rng.random_range(1..3), [1, 1, 2, 5][rng.random_range(0..4)]);
        let [inputs, outputs] = [0; 2].map(|_| [1, 3, 8, 20][rng.random_range(0..4)]);
        let sliding @ [_, padding, dilation] =
            [rng.random_range(1..4), rng.random_range(0..4), rng.random_range(1..3)];
        let kernel = Vec::from_iter((0..axes).map(|_| rng.random_range(1..5usize)));
        let sides = kernel.iter().map(|size| {
            (dilation * (size - 1) + 1).saturating_sub(2 * padding).max(1) + rng.random_range(0..12)
        });
        let x =
            [1 + seed as usize % 3, groups * inputs].into_iter().chain(sides).collect::<Vec<_>>();
        Self::new(&x, &[&[groups * outputs, inputs], &kernel[..]].concat(), sliding)
    }

    /// The layer, and its weight.
    fn layer(&self, weight: Tensor, bias: Tensor) -> Layer {
        let Conv2dConfig { padding, stride, dilation, groups, cudnn_fwd_algo } = self.config;
        if self.x.len() == 3 {
            let layer = Conv1d::new(
                weight,
                Some(bias),
                Conv1dConfig { padding, stride, dilation, groups, cudnn_fwd_algo },
            );
            return (Box::new(layer.clone()), layer.weight().clone());
        }
        let layer = Conv2d::new(weight, Some(bias), self.config);
        (Box::new(layer.clone()), layer.weight().clone())
    }

    fn operands(&self, dtype: DType, device: &Device) -> Result<[Tensor; 3]> {
        let mut rng = seeded(5);
        let mut draw = |dims: &[usize]| random(&mut rng, dims, 1.0, dtype, device);
        Ok([draw(&self.x)?, draw(&self.weight)?, draw(&self.weight[..1])?])
    }

    fn loops(&self, x: &Tensor, weight: &Tensor, bias: &Tensor) -> Result<Tensor> {
        let (Conv2dConfig { padding, stride, dilation, groups, .. }, is_flat) =
            (self.config, self.x.len() == 3);
        let plane = |dims: &[usize]| if is_flat { [1, dims[2]] } else { [dims[2], dims[3]] };
        let (sides, kernel, paddings) =
            (plane(&self.x), plane(&self.weight), [if is_flat { 0 } else { padding }, padding]);
        let [height, width] = [0, 1].map(|axis| {
            (sides[axis] + 2 * paddings[axis] - dilation * (kernel[axis] - 1) - 1) / stride + 1
        });
        let ([x, weight, bias], [outputs, inputs]) =
            ([values(x)?, values(weight)?, values(bias)?], [self.weight[0], self.weight[1]]);
        let value = |at: usize| {
            let (image, output, place) = (
                at / (outputs * height * width),
                at / (height * width) % outputs,
                [at / width % height, at % width],
            );
            let mut sum = bias[output];
            for tap in 0..kernel[0] * kernel[1] {
                let source = |axis: usize| {
                    (place[axis] * stride + [tap / kernel[1], tap % kernel[1]][axis] * dilation)
                        .wrapping_sub(paddings[axis])
                };
                let [row, column] = [source(0), source(1)];
                for input in (0..inputs).filter(|_| row < sides[0] && column < sides[1]) {
                    let channel = image * self.x[1] + output / (outputs / groups) * inputs + input;
                    sum += x[(channel * sides[0] + row) * sides[1] + column]
                        * weight[(output * inputs + input) * kernel[0] * kernel[1] + tap];
                }
            }
            sum
        };
        let dims = if is_flat {
            vec![self.x[0], outputs, width]
        } else {
            vec![self.x[0], outputs, height, width]
        };
        Tensor::from_iter((0..dims.iter().product()).map(value), CPU)?.reshape(dims)
    }
}

/// Those that take several pieces, panels, bands or tiles.
fn large_cases() -> [Case; 7] {
    [
        Case::new(&[3, 32, 19, 17], &[40, 32, 1, 1], [1, 0, 1]),
        Case::new(&[2, 16, 23, 21], &[24, 16, 3, 3], [1, 1, 1]),
        Case::new(&[1, 128, 7, 7], &[150, 128, 3, 3], [2, 1, 1]),
        Case::new(&[2, 32, 900], &[32, 16, 3], [2, 1, 1]),
        Case::new(&[1, 2, 70, 75], &[2, 1, 7, 7], [1, 3, 1]),
        Case::new(&[1, 2, 9000], &[4, 1, 5], [2, 40, 30]),
        Case::new(&[1, 3, 5, 5], &[4, 3, 2, 2], [7, 6, 9]),
    ]
}

/// The same values with their channels last in memory.
fn channels_last(x: &Tensor) -> Result<Tensor> {
    let rank = x.rank();
    let (there, back): (Vec<_>, Vec<_>) = (
        [0].into_iter().chain(2..rank).chain([1]).collect(),
        [0, rank - 1].into_iter().chain(1..rank - 1).collect(),
    );
    x.permute(there)?.contiguous()?.permute(back)
}

fn dense_convolutions_equal_the_loops(device: &Device) -> Result<()> {
    for (index, case) in (0..60).map(Case::random).chain(large_cases()).enumerate() {
        let [x, weight, bias] = case.operands(DTYPES[index % 6 / 2 * (index % 2)], device)?;
        let (expected, (layer, held)) =
            (case.loops(&x, &weight, &bias)?, case.layer(weight.clone(), bias));
        assert_eq!(held.id(), weight.id());
        for x in [channels_last(&x)?, inside_wider_buffer(&x)?, x] {
            let y = layer.forward(&x)?;
            assert!(y.is_contiguous() && y.dtype() == x.dtype());
            assert_close(&y, &expected, &case);
        }
    }
    Ok(())
}

fn compressed(
    case: &Case,
    [weight, bias]: [Tensor; 2],
    pattern: &str,
    precision: Precision,
) -> Result<Layer> {
    let (dtype, device, pattern) =
        (weight.dtype(), weight.device().clone(), pattern.parse::<Pattern>()?);
    let vb = VarBuilder::from_tensors([("conv.weight".into(), weight)].into(), dtype, &device);
    let vb = quantized(pruned(vb, move |_| Some(pattern)), move |_| Some(precision));
    Ok(case.layer(vb.get(&case.weight[..], "conv.weight")?, bias))
}

fn every_recipe_equals_the_loops_on_its_weights(device: &Device) -> Result<()> {
    let precisions = [Precision::Exact, Precision::Int8, Precision::Int4, Precision::Fp8];
    let patterns = Vec::from_iter(PATTERNS.into_iter().chain(["4:16", "block:16x4:0.5"]));
    let small = (100..).map(Case::random).filter(|case| case.weight[1] > 3 && case.weight[0] > 3);
    let mut cases = small
        .zip(large_cases()[..4].to_vec().into_iter().cycle())
        .flat_map(|(small, large)| [small.clone(), small, large]);
    for (index, pattern) in patterns.into_iter().enumerate() {
        for (precision, case) in precisions.into_iter().zip(&mut cases) {
            let [x, weight, bias] = case.operands(DTYPES[index % 3], device)?;
            let (layer, held) = compressed(&case, [weight, bias.clone()], pattern, precision)?;
            let expected = case.loops(&x, &held, &bias)?;
            let bound = if precision == Precision::Exact { tolerance(x.dtype()) } else { 5e-2 };
            for x in [channels_last(&x)?, x] {
                assert_within(&layer.forward(&x)?, &expected, bound, (&case, pattern, precision));
            }
        }
    }
    Ok(())
}

#[test]
fn groups_of_a_pattern_lie_along_the_input_channels() -> Result<()> {
    let case = Case::new(&[1, 8, 4, 4], &[5, 8, 3, 3], [1, 1, 1]);
    let [_, weight, bias] = case.operands(DType::F32, CPU)?;
    let held = compressed(&case, [weight, bias], "2:4", Precision::Exact)?.1;
    let kept = held.ne(0f32)?.reshape((5, 2, 4, 9))?.sum(2)?;
    assert_eq!(kept.flatten_all()?.to_vec1::<u8>()?, [2; 90]);
    Ok(())
}

/// A convolution is linear in each operand, so a gradient's product with any direction is the change along it.
fn gradients_are_the_adjoints(device: &Device) -> Result<()> {
    let dot = |a: &Tensor, b: &Tensor| (exact(a)? * exact(b)?)?.sum_all()?.to_scalar::<f64>();
    let pieces = Case::new(&[5, 16, 90, 90], &[2, 16, 3, 3], [1, 1, 1]);
    for (index, case) in
        (200..230).map(Case::random).chain([large_cases()[0].clone(), pieces]).enumerate()
    {
        let operands = case.operands(DType::F32, device)?;
        let [x, weight, bias] =
            operands.clone().map(|own| Var::from_tensor(&own).unwrap().into_inner());
        let is_packed = index % 3 == 2 && case.weight[1] > 1;
        let (layer, held) = match is_packed {
            true => {
                compressed(&case, [operands[1].clone(), bias.clone()], "0.5", Precision::Exact)?
            }
            false => case.layer(weight.clone(), bias.clone()),
        };
        let y = layer.forward(&x)?;
        let pull = random(&mut seeded(1), y.dims(), 1.0, DType::F32, device)?;
        let gradients = (y * &pull)?.sum_all()?.backward()?;
        for (which, variable) in
            [&x, &weight, &bias].into_iter().enumerate().filter(|own| own.0 != 1 || !is_packed)
        {
            let direction = random(&mut seeded(2), variable.dims(), 1.0, DType::F32, device)?;
            let change = match which {
                0 => case.loops(&direction, &held, &bias.zeros_like()?),
                1 => case.loops(&x, &direction, &bias.zeros_like()?),
                _ => case.loops(&x.zeros_like()?, &held, &direction),
            }?;
            let (got, expected) =
                (dot(gradients.get(variable).unwrap(), &direction)?, dot(&change, &pull)?);
            assert!(
                (got - expected).abs() <= 1e-4 * dot(&change, &change)?.sqrt(),
                "{case:?} {which}: {got} for {expected}"
            );
        }
    }
    Ok(())
}

fn batch_norm_equals_candles(device: &Device) -> Result<()> {
    for (index, dims) in
        [&[3, 5][..], &[2, 5, 7], &[2, 5, 6, 6], &[4, 5, 1, 1], &[1, 1, 3], &[2, 5, 2, 3, 4]]
            .into_iter()
            .enumerate()
    {
        let (mut rng, dtype) = (seeded(3), DTYPES[index % 3]);
        let [mean, variance, weight, bias] = [0.0, 1.5, 0.0, 0.0].map(|shift| {
            (random(&mut rng, &dims[1..2], 1.0, dtype, device).unwrap() + shift).unwrap()
        });
        let x = Var::from_tensor(&random(&mut rng, dims, 1.0, dtype, device)?)?;
        let theirs = candle_nn::BatchNorm::new(
            dims[1],
            exact(&mean)?,
            exact(&variance)?,
            exact(&weight)?,
            exact(&bias)?,
            1e-3,
        )?;
        let (ours, wide) = (
            nn::BatchNorm::new(dims[1], mean, variance, weight, bias, 1e-3)?,
            Var::from_tensor(&exact(&x)?)?,
        );
        let (y, expected) = (ours.forward_t(&x, false)?, theirs.forward_t(&wide, false)?);
        assert_close(&y, &expected, dims);
        assert_same(&ours.forward_t(&channels_last(&x.detach())?, false)?, &y, dims);
        let [got, expected] = [(y, &x), (expected, &wide)].map(|(y, x)| {
            y.sqr().unwrap().sum_all().unwrap().backward().unwrap().get(x).unwrap().clone()
        });
        assert_within(&got, &expected, 2.0 * tolerance(dtype), dims);
    }
    Ok(())
}

#[test]
fn bad_convolutions_are_refused() -> Result<()> {
    let (vb, config) = (VarBuilder::zeros(DType::F32, CPU), Conv2dConfig::default());
    let run = |config, dims: &[usize]| {
        nn::conv2d(4, 6, 3, config, vb.pp("conv"))?.forward(&Tensor::zeros(dims, DType::F32, CPU)?)
    };
    assert_eq!(run(config, &[0, 4, 5, 5])?.dims(), [0, 6, 3, 3]);
    assert_error(run(config, &[1, 5, 5, 5]), &["[batch, 4, height, width]"]);
    assert_error(run(config, &[1, 4, 2, 5]), &["reaches over 3"]);
    assert_error(run(Conv2dConfig { stride: 0, ..config }, &[1, 4, 5, 5]), &["stride 0"]);
    assert_error(run(Conv2dConfig { padding: 1 << 29, ..config }, &[1, 4, 5, 5]), &["too large"]);
    for groups in [0, 4] {
        assert_error(run(Conv2dConfig { groups, ..config }, &[1, 4, 5, 5]), &["conv", "groups"]);
    }
    assert_error(
        nn::conv2d(4, 6, 3, config, nn::with_sparse_inputs(vb.clone(), |_| Some(0.5))),
        &["skip inputs"],
    );
    let x = Tensor::zeros((1, 4, 5, 5), DType::F32, CPU)?;
    assert_error(
        Conv2d::new(vb.get((6, 4), "weight")?, None, config).forward(&x),
        &["expected 4 sizes"],
    );
    Ok(())
}
