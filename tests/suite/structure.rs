//! A structure's operations and their gradients, against dense Candle and finite differences.

use crate::gradients::{exact_variable, gradients_of};
use crate::support::*;
use candle_core::{D, DType, Device, Result, Tensor, Var};
use candle_sparse::{SparseActivations, SparseMatrix, Structure};
use rand::Rng;

on_every_device!(
    products_equal_dense_ones,
    functions_of_rows_equal_dense_ones,
    gradients_equal_finite_differences,
    edges_say_where_they_went,
    empty_structures_pass_zeros,
    a_row_of_a_million_entries,
    infinite_scores_and_ties,
    a_batch_keeps_its_highest_values,
    activations_become_a_matrix,
);

/// A structure beside the dense forms of its operations, in f64 on the CPU.
struct Graph {
    sparse: Structure,
    /// Each entry's index in the dense matrix.
    places: Tensor,
}

impl Graph {
    /// Every third row is empty, row 1 is full, and so is column 0 in the others.
    fn new((rows, cols): (usize, usize), device: &Device) -> Result<Self> {
        let mut rng = seeded(1);
        let is_kept = |at: &usize| {
            at / cols == 1
                || (!(at / cols).is_multiple_of(3)
                    && (at.is_multiple_of(cols) || rng.random_bool(0.2)))
        };
        let places = Vec::from_iter((0..rows * cols).filter(is_kept).map(|at| at as u32));
        let (row_ids, col_ids): (Vec<_>, Vec<_>) =
            places.iter().map(|at| (at / cols as u32, at % cols as u32)).unzip();
        let sparse = Structure::from_edges((rows, cols), &row_ids, &col_ids, device)?.0;
        Ok(Self { sparse, places: Tensor::new(places, &Device::Cpu)? })
    }

    fn spread(&self, values: &Tensor) -> Result<Tensor> {
        let ((rows, cols), heads) = (self.sparse.dims(), &values.dims()[..values.rank() - 1]);
        let zeros = Tensor::zeros([heads, &[rows * cols]].concat(), DType::F64, &Device::Cpu)?;
        zeros
            .index_add(&self.places, &values.contiguous()?, D::Minus1)?
            .reshape([heads, &[rows, cols]].concat())
    }

    fn pick(&self, dense: &Tensor) -> Result<Tensor> {
        dense.flatten_from(D::Minus2)?.index_select(&self.places, D::Minus1)
    }
}

type Function<'a> = &'a dyn Fn(&[Tensor]) -> Result<Tensor>;

/// The result and every gradient are close to the dense ones, and repeat to the bit.
fn compare(inputs: &[Tensor], sparse: Function, dense: Function, case: &str) -> Result<()> {
    let run = |function: Function, variable: fn(&Tensor) -> Result<Var>| -> Result<Vec<Tensor>> {
        let inputs = Result::<Vec<_>>::from_iter(
            inputs.iter().map(|input| Ok(variable(input)?.into_inner())),
        )?;
        let y = function(&inputs)?;
        Ok([gradients_of(&y, &Vec::from_iter(&inputs))?, vec![y]].concat())
    };
    let (got, again) = (run(sparse, Var::from_tensor)?, run(sparse, Var::from_tensor)?);
    for (at, expected) in run(dense, exact_variable)?.iter().enumerate() {
        let case = (case, inputs, at);
        assert_within(
            &got[at].flatten_all()?.unsqueeze(1)?,
            &expected.flatten_all()?.unsqueeze(1)?,
            4.0 * tolerance(got[at].dtype()),
            case,
        );
        assert_eq!(got[at].dims(), expected.dims());
        assert_same(&got[at], &again[at], case);
    }
    Ok(())
}

const DIMS: [(usize, usize); 3] = [(5, 2500), (1900, 7), (70, 90)];

fn products_equal_dense_ones(device: &Device) -> Result<()> {
    let rng = &mut seeded(2);
    let heads: [[&[usize]; 2]; 4] = [[&[], &[]], [&[3], &[3]], [&[], &[2]], [&[2], &[]]];
    for (index, n) in [1, 2, 7, 8, 16, 20, 33, 64, 70, 128, 136, 300].into_iter().enumerate() {
        for (shift, dims @ (rows, cols)) in DIMS.into_iter().enumerate() {
            let (graph, [first, second]) = (Graph::new(dims, device)?, heads[(index + shift) % 4]);
            let mut draw = |heads: &[usize], own: &[usize]| {
                random(rng, &[heads, own].concat(), 1.0, DTYPES[(index + shift) % 3], device)
            };
            let (own, a, b) = (
                draw(first, &[graph.sparse.nnz()])?,
                draw(first, &[rows, n])?,
                draw(second, &[cols, n])?,
            );
            compare(
                &[own, b.clone()],
                &|x| graph.sparse.matmul(&x[0], &x[1]),
                &|x| graph.spread(&x[0])?.broadcast_matmul(&x[1]),
                "matmul",
            )?;
            compare(
                &[a, b],
                &|x| graph.sparse.sampled(&x[0], &x[1]),
                &|x| graph.pick(&x[0].broadcast_matmul(&x[1].t()?)?),
                "sampled",
            )?;
        }
    }
    let graph = Graph::new((70, 90), device)?;
    let (own, x) = (
        random(rng, &[graph.sparse.nnz(), 2], 1.0, DType::F32, device)?.t()?,
        random(rng, &[2, 90, 5], 1.0, DType::F32, device)?,
    );
    assert_close(
        &graph.sparse.matmul(&own, &inside_wider_buffer(&x)?)?,
        &graph.spread(&exact(&own)?)?.matmul(&exact(&x)?)?,
        "strided",
    );
    Ok(())
}

fn functions_of_rows_equal_dense_ones(device: &Device) -> Result<()> {
    for (dims, dtype) in DIMS.into_iter().flat_map(|dims| DTYPES.map(|dtype| (dims, dtype))) {
        let graph = Graph::new(dims, device)?;
        for shape in [&[graph.sparse.nnz()][..], &[3, graph.sparse.nnz()]] {
            let own = [random(&mut seeded(3), shape, 1.0, dtype, device)?];
            let softmax = |x: &[Tensor]| {
                let powers = graph.spread(&x[0].exp()?)?;
                graph.pick(&powers.broadcast_div(&(powers.sum_keepdim(D::Minus1)? + 1e-30)?)?)
            };
            // Most gradients of a long row are too small for f16's normal numbers.
            compare(
                &own,
                &|x| graph.sparse.softmax(&x[0])? * 64.0,
                &|x| softmax(x)? * 64.0,
                "softmax",
            )?;
            for dim in 0..2 {
                let along = shape.len() - 1 + dim;
                compare(
                    &own,
                    &|x| graph.sparse.sum(&x[0], dim),
                    &|x| graph.spread(&x[0])?.sum(along),
                    "sum",
                )?;
                let highest = |x: &[Tensor]| {
                    let raised = graph.spread(&(&x[0] + 2.0)?)?;
                    let first = raised.argmax_keepdim(along)?;
                    graph.spread(&x[0])?.gather(&first, along)?.squeeze(along)
                };
                compare(&own, &|x| graph.sparse.max(&x[0], dim), &highest, "max")?;
            }
            let transposed = |x: &[Tensor]| {
                graph.sparse.t(&x[0]).and_then(|(transpose, own)| transpose.sum(&own, 1))
            };
            compare(&own, &transposed, &|x| graph.spread(&x[0])?.sum(D::Minus2), "t")?;
        }
    }
    Ok(())
}

fn gradients_equal_finite_differences(device: &Device) -> Result<()> {
    const STEP: f64 = 1e-2;
    let (graph, rng) = (Graph::new((8, 11), device)?.sparse, &mut seeded(4));
    let shapes: [&[usize]; 4] = [&[2, 8, 3], &[2, 11, 3], &[graph.nnz()], &[2, 11, 4]];
    let mut draw = || {
        Result::<Vec<_>>::from_iter(shapes.map(|shape| random(rng, shape, 1.0, DType::F32, device)))
    };
    let loss = |x: &[Tensor]| {
        let shares = graph.softmax(&graph.sampled(&x[0], &x[1])?.broadcast_add(&x[2])?)?;
        graph.matmul(&shares, &x[3])?.sqr()?.sum_all()? + graph.sum(&shares, 0)?.sqr()?.sum_all()?
    };
    let inputs =
        Result::<Vec<_>>::from_iter(draw()?.iter().map(|x| Ok(Var::from_tensor(x)?.into_inner())))?;
    let gradients = loss(&inputs)?.backward()?;
    for (at, direction) in draw()?.iter().enumerate() {
        let moved = |step: f64| -> Result<f64> {
            let mut inputs = inputs.clone();
            inputs[at] = (&inputs[at] + (direction * step)?)?;
            Ok(values(&loss(&inputs)?)?[0])
        };
        let slope = values(&(gradients.get(&inputs[at]).unwrap() * direction)?.sum_all()?)?[0];
        let expected = (moved(STEP)? - moved(-STEP)?) / (2.0 * STEP);
        assert!(
            (slope - expected).abs() < 2e-3 * (1.0 + expected.abs()),
            "{at}: {slope} against {expected}"
        );
    }
    Ok(())
}

fn edges_say_where_they_went(device: &Device) -> Result<()> {
    let (graph, entries) = Structure::from_edges((3, 4), &[2, 0, 2, 0], &[1, 3, 1, 0], device)?;
    assert_eq!(
        [values(&entries)?, values(&graph.row_ids()?)?, values(&graph.col_ids()?)?],
        [vec![2., 1., 2., 0.], vec![0., 0., 2.], vec![0., 3., 1.]]
    );
    let own = Tensor::zeros(3, DType::F32, device)?.index_add(
        &entries,
        &Tensor::new(&[1f32, 2., 4., 0.], device)?,
        0,
    )?;
    let (rows, cols, kept) = graph.with_values(&own)?.to_coo()?;
    assert_eq!((rows, cols, values(&kept)?), (vec![0, 2], vec![3, 1], vec![2., 5.]));
    assert_eq!(
        values(&graph.matmul(&own, &Tensor::new(&[1f32, 10., 100., 1000.], device)?)?)?,
        [2000., 0., 50.]
    );
    Ok(())
}

fn empty_structures_pass_zeros(device: &Device) -> Result<()> {
    for dims @ (rows, cols) in [(0, 0), (0, 3), (3, 0), (3, 4)] {
        let (graph, _) = Structure::from_edges(dims, &[], &[], device)?;
        let (a, b) = (
            Var::zeros((2, rows, 5), DType::F32, device)?,
            Var::zeros((2, cols, 5), DType::F32, device)?,
        );
        let shares = graph.softmax(&graph.sampled(&a, &b)?)?;
        let y = graph.matmul(&shares, &b)?;
        assert_eq!((shares.dims(), y.dims()), (&[2, 0][..], &[2, rows, 5][..]));
        assert_eq!(values(&graph.max(&shares, 0)?)?, vec![0.0; 2 * cols]);
        assert_eq!(values(&graph.sum(&shares, 1)?)?, vec![0.0; 2 * rows]);
        assert_eq!(graph.t(&shares)?.0.dims(), (cols, rows));
        if rows * cols > 0 {
            assert_eq!(values(&gradients_of(&y, &[&b])?[0])?, [0.0; 40]);
        }
    }
    Ok(())
}

/// A dense form of this structure would take 4 TB.
fn a_row_of_a_million_entries(device: &Device) -> Result<()> {
    const LONG: usize = 1_000_000;
    let (graph, _) = Structure::from_edges(
        (LONG, LONG),
        &vec![5; LONG],
        &Vec::from_iter(0..LONG as u32),
        device,
    )?;
    let rng = &mut seeded(5);
    let inputs = [
        random(rng, &[LONG, 2], 1.0, DType::F32, device)?,
        (random(rng, &[LONG, 2], 1.0, DType::F32, device)? + 1.0)?,
    ];
    let sparse = |x: &[Tensor]| {
        graph.matmul(&graph.softmax(&graph.sampled(&x[0], &x[1])?)?, &x[1])?.narrow(0, 5, 1)
    };
    let dense = |x: &[Tensor]| {
        candle_nn::ops::softmax(&x[0].narrow(0, 5, 1)?.matmul(&x[1].t()?)?, 1)?.matmul(&x[1])
    };
    let run = |function: Function, variable: fn(&Tensor) -> Result<Var>| -> Result<_> {
        let x = [variable(&inputs[0])?.into_inner(), variable(&inputs[1])?.into_inner()];
        let y = function(&x)?;
        let gradients = gradients_of(&y, &[&x[0], &x[1]])?;
        Tensor::cat(
            &[y, gradients[0].narrow(0, 5, 1)?, (gradients[1].narrow(0, LONG - 9, 9)? * 1e6)?],
            0,
        )
    };
    assert_within(
        &run(&sparse, Var::from_tensor)?,
        &run(&dense, exact_variable)?,
        1e-4,
        "attention",
    );
    let scores = inputs[0].narrow(1, 0, 1)?.squeeze(1)?;
    assert_eq!(values(&graph.max(&scores, 1)?)?[5], values(&exact(&scores)?.max(0)?)?[0]);
    Ok(())
}

fn infinite_scores_and_ties(device: &Device) -> Result<()> {
    const NEVER: f32 = f32::NEG_INFINITY;
    let (graph, _) = Structure::from_edges(
        (4, 2),
        &[0, 0, 1, 1, 2, 2, 3, 3],
        &[0, 1, 0, 1, 0, 1, 0, 1],
        device,
    )?;
    let scores = Var::new(&[NEVER, NEVER, NEVER, -900.0, 1e30, 1e30, 1.0, f32::NAN], device)?;
    let (shares, highest) = (values(&graph.softmax(&scores)?)?, graph.max(&scores, 1)?);
    assert_eq!(shares[..6], [0.0, 0.0, 0.0, 1.0, 0.5, 0.5]);
    assert!(shares[7].is_nan() && values(&highest)?[3].is_nan());
    assert_eq!(values(&highest)?[..3], [NEVER, -900.0, 1e30].map(f64::from));
    assert_eq!(
        values(highest.sum_all()?.backward()?.get(&scores).unwrap())?,
        [1., 0., 0., 1., 1., 0., 0., 1.]
    );
    Ok(())
}

fn a_batch_keeps_its_highest_values(device: &Device) -> Result<()> {
    for (k, lead, dtype) in
        [(0, 0.0, DType::F32), (3, 0.0, DType::BF16), (5, 3.0, DType::F32), (90, 0.0, DType::F16)]
    {
        // With a lead, one token has nearly all of the winners.
        let leads =
            Tensor::from_iter((0..12).map(|token| if token == 7 { lead } else { 0f32 }), device)?
                .reshape((3, 4, 1))?;
        let x = Var::from_tensor(
            &random(&mut seeded(6), &[3, 4, 90], 1.0, DType::F32, device)?
                .broadcast_add(&leads)?
                .to_dtype(dtype)?,
        )?;
        let (all, mut order) = (values(&x)?, Vec::from_iter(0..12 * 90));
        order.sort_by(|&a, &b| all[b].total_cmp(&all[a]));
        order.truncate(12 * k);
        order.sort();
        let (structure, kept) = SparseActivations::batch_top_k(&x, k)?;
        let places = values(&structure.row_ids()?)?.into_iter().zip(values(&structure.col_ids()?)?);
        assert_eq!(Vec::from_iter(places.map(|(row, col)| (90.0 * row + col) as usize)), order);
        assert_eq!(values(&kept)?, Vec::from_iter(order.iter().map(|&at| all[at])));
        if k > 0 {
            let is_kept = Vec::from_iter((0..all.len()).map(|at| f64::from(order.contains(&at))));
            assert_eq!(
                values(structure.sum(&kept, 1)?.sum_all()?.backward()?.get(&x).unwrap())?,
                is_kept
            );
        }
    }
    assert_error(
        SparseActivations::batch_top_k(&Tensor::zeros((2, 3), DType::F32, device)?, 4),
        &["4", "3"],
    );
    Ok(())
}

fn activations_become_a_matrix(device: &Device) -> Result<()> {
    let folder = tempfile::tempdir()?;
    for (k, dtype) in [0, 9, 200].into_iter().zip(DTYPES) {
        let kept = SparseActivations::top_k(
            &random(&mut seeded(7), &[2, 3, 200], 0.5, dtype, device)?,
            k,
        )?;
        let (dense, path) = (kept.to_dense()?.reshape((6, 200))?, folder.path().join("kept.npz"));
        assert_same(&kept.to_matrix()?.to_dense()?, &dense, k);
        kept.save(&path)?;
        assert_same(&SparseMatrix::load(&path, dtype, device)?.to_dense()?, &dense, k);
    }
    Ok(())
}
