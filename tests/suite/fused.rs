//! Attention, the norms and the activations, against their definitions in f64.

use crate::support::*;
use candle_core::{D, DType, Device, Module, Result, Tensor, Var};
use candle_sparse::nn::{self, ops};

on_every_device!(
    attention_equals_its_definition,
    masks_and_unequal_texts,
    rowwise_operators_equal_candles,
    fused_operators_pass_gradients,
    rowwise_gradients_equal_finite_differences,
    attentions_gradients_equal_finite_differences
);

/// The operands are `[batch, tokens, heads, size]`.
fn attention(
    [q, k, v]: [&Tensor; 3],
    scale: f32,
    (left, right): (Option<usize>, Option<usize>),
    bias: Option<&Tensor>,
) -> Result<Tensor> {
    let ((_, queries, heads, _), (_, keys, key_heads, _)) = (q.dims4()?, k.dims4()?);
    let owners =
        Tensor::from_iter((0..heads).map(|head| (head / (heads / key_heads)) as u32), q.device())?;
    let by_head = |x: &Tensor| x.transpose(1, 2)?.contiguous();
    let [k, v] = [k, v].map(|x| by_head(x).and_then(|x| x.index_select(&owners, 1)));
    let is_seen = |at: usize| {
        let behind = (at / keys + keys) as i64 - (at % keys + queries) as i64;
        f64::from(
            left.is_none_or(|left| behind <= left as i64)
                && right.is_none_or(|right| -behind <= right as i64),
        )
    };
    let seen = Tensor::from_iter((0..queries * keys).map(is_seen), q.device())?
        .reshape((queries, keys))?;
    let scores = (by_head(q)?.matmul(&k?.t()?)? * f64::from(scale))?;
    let weights = bias
        .map_or(Ok(scores.clone()), |bias| scores.broadcast_add(bias))?
        .exp()?
        .broadcast_mul(&seen)?;
    weights.broadcast_div(&(weights.sum_keepdim(3)? + 1e-100)?)?.matmul(&v?)?.transpose(1, 2)
}

fn operands(
    [batch, queries, keys, heads, key_heads, size]: [usize; 6],
    dtype: DType,
    device: &Device,
) -> Result<[Tensor; 3]> {
    let rng = &mut seeded((queries + keys) as u64);
    let mut draw = |tokens, heads| random(rng, &[batch, tokens, heads, size], 1.0, dtype, device);
    Ok([draw(queries, heads)?, draw(keys, key_heads)?, draw(keys, key_heads)?])
}

fn attention_equals_its_definition(device: &Device) -> Result<()> {
    let mut shapes = vec![
        [1, 1, 1, 1, 1, 8],
        [2, 1, 700, 6, 2, 64],
        [1, 3, 257, 4, 1, 128],
        [2, 17, 17, 3, 3, 32],
        [1, 49, 130, 4, 2, 80],
        [1, 200, 200, 2, 1, 16],
        [1, 70, 20, 2, 2, 5],
        [1, 2, 1, 2, 1, 21],
        [1, 65, 65, 1, 1, 256],
    ];
    // On a GPU, enough blocks for each to take twice the rows.
    shapes.extend(
        [[9, 260, 260, 16, 8, 128], [12, 200, 200, 12, 12, 40]]
            .into_iter()
            .filter(|_| device.is_cuda()),
    );
    for (index, shape) in shapes.into_iter().enumerate() {
        for (window, dtype) in
            [(None, None), (None, Some(0)), (Some(37), Some(0)), (Some(5), Some(70))]
                .into_iter()
                .zip(DTYPES.into_iter().cycle().skip(index))
        {
            let [q, k, v] = operands(shape, dtype, device)?;
            let expected = attention([&exact(&q)?, &exact(&k)?, &exact(&v)?], 0.7, window, None)?;
            assert_close(
                &nn::flash_attn_windowed(&q, &k, &v, 0.7, window.0, window.1)?,
                &expected,
                (shape, window, dtype),
            );
            let [q, k, v] = [&q, &k, &v].map(|x| inside_wider_buffer(x).unwrap());
            assert_close(
                &nn::flash_attn_windowed(&q, &k, &v, 0.7, window.0, window.1)?,
                &expected,
                (shape, window, dtype, "views"),
            );
        }
    }
    let [q, k, v] = operands([1, 4, 4, 3, 2, 8], DType::F32, device)?;
    assert_error(nn::flash_attn(&q, &k, &v, 1.0, true), &["heads", "divide"]);
    Ok(())
}

fn masks_and_unequal_texts(device: &Device) -> Result<()> {
    for (dtype, queries) in DTYPES.into_iter().flat_map(|dtype| [(dtype, 2), (dtype, 50)]) {
        let [q, k, v] = operands([2, queries, 150, 4, 2, 32], dtype, device)?;
        for dims in [[2, 4, queries, 150], [2, 1, 1, 150], [1, 1, queries, 150]] {
            let mask = random(&mut seeded(1), &dims, 1.0, DType::F32, device)?;
            let mask = mask.maximum(0f32)?.log()?.to_dtype(dtype)?;
            let expected = attention(
                [&exact(&q)?, &exact(&k)?, &exact(&v)?],
                0.3,
                (None, Some(0)),
                Some(&exact(&mask)?),
            )?;
            let [q, k, v] = [&q, &k, &v].map(|x| x.transpose(1, 2).unwrap().contiguous().unwrap());
            assert_close(
                &ops::sdpa(&q, &k, &v, Some(&mask), true, 0.3, 1.0)?.transpose(1, 2)?,
                &expected,
                (dtype, dims),
            );
        }
        let (of_queries, of_keys) =
            ([0, 1, 1, queries as u32 - 1, queries as u32], [0, 70, 75, 149, 150u32]);
        let [q, k, v] = [q.get(0)?, k.get(0)?, v.get(0)?];
        let starts = [Tensor::new(&of_queries, device)?, Tensor::new(&of_keys, device)?];
        let got =
            nn::flash_attn_varlen(&q, &k, &v, &starts[0], &starts[1], queries, 74, 0.3, true)?;
        for text in (0..4).filter(|&text| of_queries[text] < of_queries[text + 1]) {
            let part = |x: &Tensor, starts: [u32; 5]| {
                x.narrow(0, starts[text] as usize, (starts[text + 1] - starts[text]) as usize)?
                    .unsqueeze(0)
            };
            let own = [
                exact(&part(&q, of_queries)?)?,
                exact(&part(&k, of_keys)?)?,
                exact(&part(&v, of_keys)?)?,
            ];
            assert_close(
                &part(&got, of_queries)?,
                &attention(own.each_ref(), 0.3, (None, Some(0)), None)?,
                (dtype, queries, text),
            );
        }
        assert_error(
            nn::flash_attn_varlen(&q, &k, &v, &starts[1], &starts[1], 1, 1, 0.3, true),
            &["end at", "queries"],
        );
    }
    Ok(())
}

type Operator = fn(&Tensor, &Tensor) -> Result<Tensor>;

/// Ours and Candle's, of an input and a vector as wide.
const OPERATORS: [(Operator, Operator); 8] = [
    (|x, w| ops::rms_norm(x, w, 1e-5), |x, w| candle_nn::ops::rms_norm_slow(x, w, 1e-5)),
    (|x, w| ops::layer_norm(x, w, w, 1e-5), |x, w| candle_nn::ops::layer_norm_slow(x, w, w, 1e-5)),
    (|x, _| ops::softmax_last_dim(x), |x, _| candle_nn::ops::softmax(x, D::Minus1)),
    (|x, _| ops::silu(x), |x, _| x.silu()),
    (|x, _| ops::swiglu(&Tensor::cat(&[x, x], D::Minus1)?), |x, _| x.silu()? * x),
    (|x, _| nn::Activation::Gelu.forward(x), |x, _| x.gelu_erf()),
    (|x, _| nn::Activation::NewGelu.forward(x), |x, _| x.gelu()),
    (|x, _| nn::Activation::Relu.forward(x), |x, _| x.relu()),
];

fn rowwise_operators_equal_candles(device: &Device) -> Result<()> {
    let rng = &mut seeded(2);
    for (dims, dtype) in [[1, 1, 7], [2, 3, 384], [1, 300, 131], [1, 2, 4096]]
        .into_iter()
        .flat_map(|dims| DTYPES.map(|dtype| (dims, dtype)))
    {
        let (x, weight) = (
            (random(rng, &dims, 1.0, dtype, device)? * 8.0)?,
            random(rng, &dims[2..], 1.0, dtype, device)?,
        );
        for (index, (ours, theirs)) in OPERATORS.into_iter().enumerate() {
            let expected = theirs(&exact(&x)?, &exact(&weight)?)?;
            let tolerance = tolerance(dtype) * if index == 2 { 4.0 } else { 1.0 };
            for x in [x.clone(), inside_wider_buffer(&x)?, x.t()?.contiguous()?.t()?] {
                assert_within(&ours(&x, &weight)?, &expected, tolerance, (index, dims, dtype));
            }
        }
    }
    let extremes = Tensor::new(&[-1e30f32, -200.0, 200.0, 1e18, f32::NAN], device)?;
    for (ours, _) in &OPERATORS[5..] {
        let y = values(&ours(&extremes, &extremes)?)?;
        assert!(
            y[0].abs() < 1e-6
                && y[1].abs() < 1e-6
                && y[2] == 200.0
                && y[3] == f64::from(1e18f32)
                && y[4].is_nan(),
            "{y:?}"
        );
    }
    Ok(())
}

fn fused_operators_pass_gradients(device: &Device) -> Result<()> {
    let [q, k, v] = operands([1, 5, 9, 4, 2, 8], DType::F32, device)?;
    let compare = |inputs: &[&Tensor],
                   ours: &dyn Fn(&[Var]) -> Result<Tensor>,
                   theirs: &dyn Fn(&[Var]) -> Result<Tensor>| {
        let gradients = |inputs: Vec<Tensor>, function: &dyn Fn(&[Var]) -> Result<Tensor>| {
            let variables = inputs.iter().map(Var::from_tensor).collect::<Result<Vec<_>>>()?;
            let y = function(&variables)?;
            let store = (y.sqr()? * random(&mut seeded(3), y.dims(), 1.0, y.dtype(), y.device())?)?
                .sum_all()?
                .backward()?;
            Ok::<_, candle_core::Error>(Vec::from_iter(
                variables.iter().map(|variable| store.get(variable).cloned()),
            ))
        };
        let got = gradients(inputs.iter().copied().cloned().collect(), ours)?;
        for (got, expected) in
            got.iter().zip(gradients(inputs.iter().map(|x| exact(x).unwrap()).collect(), theirs)?)
        {
            assert_eq!(got.is_some(), expected.is_some());
            got.iter()
                .zip(expected)
                .for_each(|(got, expected)| assert_within(got, &expected, 1e-4, "a gradient"));
        }
        Ok::<_, candle_core::Error>(())
    };
    for (ours, theirs) in OPERATORS {
        compare(&[&q, &v.get(0)?.get(0)?.get(0)?.copy()?], &|x| ours(&x[0], &x[1]), &|x| {
            theirs(&x[0], &x[1])
        })?;
    }
    compare(&[&q, &k, &v], &|x| nn::flash_attn(&x[0], &x[1], &x[2], 0.5, true), &|x| {
        attention([&x[0], &x[1], &x[2]], 0.5, (None, Some(0)), None)
    })
}

/// Holds the gradient of each input against the slope of `plain` in f64, along a few directions, and against
/// Candle's gradient of that.
fn check_gradients(
    inputs: &[Tensor],
    ours: &dyn Fn(&[Tensor]) -> Result<Tensor>,
    plain: &dyn Fn(&[Tensor]) -> Result<Tensor>,
    case: impl std::fmt::Debug,
) -> Result<()> {
    const STEP: f64 = 1e-7;
    let (dtype, rng) = (inputs[0].dtype(), &mut seeded(3));
    let variables = |inputs: &[Tensor]| {
        inputs.iter().map(|x| Ok(Var::from_tensor(x)?.into_inner())).collect::<Result<Vec<_>>>()
    };
    let (own, wide) =
        (variables(inputs)?, variables(&inputs.iter().map(exact).collect::<Result<Vec<_>>>()?)?);
    let y = ours(&own)?;
    let pulls = random(rng, y.dims(), 1.0, dtype, y.device())?;
    let loss = |inputs: &[Tensor]| (plain(inputs)? * exact(&pulls)?)?.sum_all();
    let (got, expected) = ((y * &pulls)?.sum_all()?.backward()?, loss(&wide)?.backward()?);
    for (index, (own, exact_input)) in own.iter().zip(&wide).enumerate() {
        let (gradient, tolerance) = (got.get(own).unwrap(), 3.0 * tolerance(dtype));
        assert_within(gradient, expected.get(exact_input).unwrap(), tolerance, (index, &case));
        let direction = random(rng, own.dims(), 1.0, DType::F64, &Device::Cpu)?;
        let moved = |step: f64| {
            let mut inputs: Vec<_> = wide.iter().map(Tensor::detach).collect();
            inputs[index] = (&inputs[index] + (&direction * step)?)?;
            loss(&inputs)?.to_scalar::<f64>()
        };
        let (slope, terms) = (
            (moved(STEP)? - moved(-STEP)?) / (2.0 * STEP),
            values(&(exact(gradient)? * &direction)?)?,
        );
        let (sum, size) =
            (terms.iter().sum::<f64>(), terms.iter().map(|term| term * term).sum::<f64>().sqrt());
        assert!(
            (sum - slope).abs() <= 4.0 * tolerance * size + 1e-6,
            "{case:?}, input {index}: {sum} against {slope}"
        );
    }
    Ok(())
}

fn rowwise_gradients_equal_finite_differences(device: &Device) -> Result<()> {
    let rng = &mut seeded(2);
    for (dims, dtype) in [[1, 2, 14], [2, 3, 384], [1, 300, 130]]
        .into_iter()
        .flat_map(|dims| DTYPES.map(|dtype| (dims, dtype)))
    {
        let x = (random(rng, &dims, 1.0, dtype, device)? * 3.0)?;
        // At zero, ReLU has no slope.
        let (x, weight) =
            ((&x + (x.sign()? * 0.01)?)?, random(rng, &dims[2..], 1.0, dtype, device)?);
        // The softmax has no kernel for its gradient.
        for (index, (ours, plain)) in OPERATORS
            .into_iter()
            .enumerate()
            .filter(|operator| operator.0 != 2 || dtype == DType::F32)
        {
            let wide = exact(&weight)?;
            check_gradients(
                std::slice::from_ref(&x),
                &|x| ours(&x[0], &weight),
                &|x| plain(&x[0], &wide),
                (index, dims, dtype),
            )?;
        }
        let halves =
            |x: &[Tensor]| x[0].chunk(2, 2).and_then(|halves| halves[0].silu()? * &halves[1]);
        check_gradients(&[x], &|x| ops::swiglu(&x[0]), &halves, ("swiglu", dims, dtype))?;
    }
    Ok(())
}

fn attentions_gradients_equal_finite_differences(device: &Device) -> Result<()> {
    let cases = [
        ([2, 5, 9, 4, 2, 8], (None, Some(0))),
        ([1, 131, 131, 3, 1, 64], (None, Some(0))),
        ([2, 70, 150, 2, 2, 32], (None, None)),
        ([1, 150, 70, 2, 1, 128], (Some(20), Some(3))),
        ([1, 66, 66, 1, 1, 136], (Some(40), None)),
    ];
    for ((sizes, window), dtype) in
        cases.into_iter().flat_map(|case| DTYPES.map(|dtype| (case, dtype)))
    {
        let ours =
            |x: &[Tensor]| nn::flash_attn_windowed(&x[0], &x[1], &x[2], 0.5, window.0, window.1);
        let plain = |x: &[Tensor]| attention([&x[0], &x[1], &x[2]], 0.5, window, None);
        check_gradients(&operands(sizes, dtype, device)?, &ours, &plain, (sizes, dtype))?;
    }
    for dtype in DTYPES {
        let (all, bias) = (
            operands([1, 90, 90, 2, 1, 16], dtype, device)?,
            random(&mut seeded(4), &[1, 2, 90, 90], 1.0, dtype, device)?,
        );
        let ours = |x: &[Tensor]| {
            let [q, k, v] = [0, 1, 2].map(|at| x[at].transpose(1, 2));
            ops::sdpa(&q?, &k?, &v?, Some(&bias), false, 0.5, 1.0)?.transpose(1, 2)
        };
        let plain = |x: &[Tensor]| {
            attention([&x[0], &x[1], &x[2]], 0.5, (None, None), Some(&exact(&bias)?))
        };
        check_gradients(&all, &ours, &plain, ("a bias", dtype))?;

        let starts = Tensor::new(&[0u32, 3, 3, 90], device)?;
        let ours = |x: &[Tensor]| {
            nn::flash_attn_varlen(
                &x[0].get(0)?,
                &x[1].get(0)?,
                &x[2].get(0)?,
                &starts,
                &starts,
                87,
                87,
                0.5,
                false,
            )?
            .unsqueeze(0)
        };
        let plain = |x: &[Tensor]| {
            let of_text = |first, count| {
                let [q, k, v] = [0, 1, 2].map(|at| x[at].narrow(1, first, count));
                attention([&q?, &k?, &v?], 0.5, (None, None), None)
            };
            Tensor::cat(&[of_text(0, 3)?, of_text(3, 87)?], 1)
        };
        check_gradients(&all, &ours, &plain, ("unequal texts", dtype))?;
    }
    Ok(())
}
