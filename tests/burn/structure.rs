use crate::support::*;
use burn::prelude::*;
use candle_sparse::burn::Structure;
use rand::{Rng, SeedableRng, rngs::StdRng};

on_every_backend!(
    attention_equals_dense_attention,
    a_row_of_a_million_entries,
    empty_structures_and_wrong_operands
);

/// Every third row is empty, and row 1 and column 0 are long enough to get a cube each.
fn edges((rows, cols): (usize, usize)) -> (Vec<u32>, Vec<u32>) {
    let mut rng = StdRng::seed_from_u64(1);
    let all = (0..cols as u32).flat_map(|col| (0..rows as u32).map(move |row| (row, col)));
    all.filter(|&(row, col)| row == 1 || (row % 3 != 0 && (col == 0 || rng.random_bool(0.1))))
        .unzip()
}

fn attention_equals_dense_attention(device: Device) -> Result {
    for (dims @ (rows, cols), heads, n) in [((7, 1100), 1, 1), ((1700, 9), 2, 3), ((30, 41), 3, 70)]
    {
        let (row_ids, col_ids) = edges(dims);
        let run = |device: Device,
                   is_sparse: bool|
         -> std::result::Result<_, candle_sparse::Error> {
            let device = device.autodiff();
            let [q, k, v] = [(rows, 1), (cols, 2), (cols, 3)]
                .map(|(height, seed)| random([heads, height, n], seed, &device).require_grad());
            let y = if is_sparse {
                let (graph, _) = Structure::from_edges(dims, &row_ids, &col_ids, &device)?;
                let scores: Tensor<2> = graph.sampled(q.clone(), k.clone())?;
                graph.matmul(graph.softmax(scores)?, v.clone())?
            } else {
                let mut mask = vec![0f32; rows * cols];
                row_ids
                    .iter()
                    .zip(&col_ids)
                    .for_each(|(&row, &col)| mask[row as usize * cols + col as usize] = 1.0);
                let mask = Tensor::<3>::from_data(TensorData::new(mask, [1, rows, cols]), &device);
                let powers = q.clone().matmul(k.clone().transpose()).exp() * mask;
                (powers.clone() / powers.sum_dim(2).clamp_min(1e-12)).matmul(v.clone())
            };
            let gradients = (y.clone() * random(y.dims(), 4, &device)).sum().backward();
            Ok([
                y,
                q.grad(&gradients).unwrap(),
                k.grad(&gradients).unwrap(),
                v.grad(&gradients).unwrap(),
            ]
            .map(values))
        };
        let got = run(device.clone(), true)?;
        assert_eq!(got, run(device.clone(), true)?, "the bits repeat");
        for (got, expected) in got.iter().zip(run(Device::flex(), false)?) {
            assert_within(got, &expected, 5e-5, dims);
        }
    }
    Ok(())
}

fn a_row_of_a_million_entries(device: Device) -> Result {
    const LONG: usize = 1_000_000;
    let (graph, _) =
        Structure::from_edges((3, LONG), &vec![1; LONG], &Vec::from_iter(0..LONG as u32), &device)?;
    let (scores, x) = (random([LONG], 1, &device), random([LONG, 2], 2, &device) + 2.0);
    let y = graph.matmul(graph.softmax(scores.clone())?, x.clone())?;
    let (powers, x) =
        (Vec::from_iter(values(scores).into_iter().map(|score| f64::from(score).exp())), values(x));
    let mean = |column: usize| {
        let terms = powers.iter().zip(x.chunks(2)).map(|(power, x)| power * f64::from(x[column]));
        (terms.sum::<f64>() / powers.iter().sum::<f64>()) as f32
    };
    assert_within(&values(y), &[0.0, 0.0, mean(0), mean(1), 0.0, 0.0], 1e-4, "the mean");
    Ok(())
}

fn empty_structures_and_wrong_operands(device: Device) -> Result {
    let device = device.autodiff();
    let (none, _) = Structure::from_edges((2, 3), &[], &[], &device)?;
    let x = random([3, 2], 1, &device).require_grad();
    let scores: Tensor<1> = none.sampled(random([2, 2], 2, &device), x.clone())?;
    let y = none.matmul(none.softmax(scores)?, x.clone())?;
    assert_eq!(values(x.grad(&y.clone().sum().backward()).unwrap()), [0.0; 6]);
    assert_eq!(values(y), [0.0; 4]);

    let (graph, entries) = Structure::from_edges((2, 3), &[1, 0, 1, 0], &[2, 1, 2, 0], &device)?;
    let ids = [entries, graph.row_ids(), graph.col_ids()]
        .map(|ids| Vec::from_iter(ids.into_data().iter::<i32>()));
    assert_eq!(ids, [vec![2, 1, 2, 0], vec![0, 0, 1], vec![0, 1, 2]]);
    let (own, twice) = (random([3], 3, &device), Tensor::stack::<3>(vec![x.clone(); 2], 0));
    assert_eq!(
        values(graph.matmul(own.clone(), twice)?),
        values(graph.matmul(own.clone(), x.clone())?).repeat(2)
    );
    assert_error(Structure::from_edges((2, 3), &[2], &[0], &device), &["2", "row"]);
    assert_error(graph.softmax(random([4], 1, &device)), &["[4]", "[3]"]);
    assert_error(graph.matmul(own, random([2, 2], 1, &device)), &["[2, 2]", "[3, n]"]);
    assert_error(
        graph.matmul(random([2, 3], 1, &device), random([3, 3, 1], 1, &device)),
        &["heads"],
    );
    assert_error(graph.sampled::<2, 1>(random([2, 5], 1, &device), x), &["one width"]);
    Ok(())
}
