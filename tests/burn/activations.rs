use crate::support::*;
use burn::prelude::*;
use candle_sparse::burn::SparseActivations;

on_every_backend!(top_k_equals_a_stable_sort, products_and_gradients_equal_dense_ones);

fn top_k_equals_a_stable_sort(device: Device) -> Result {
    for (width, k) in [(1, 1), (7, 0), (7, 7), (300, 41), (1000, 999), (66_000, 64)] {
        // Few distinct values make many ties.
        let mut all: Vec<_> = values(random([2 * width], 1, &Device::flex()))
            .iter()
            .map(|v| (4.0 * v).round())
            .collect();
        (all[width / 2], all[2 * width - 1]) = (-f32::NAN, f32::NEG_INFINITY);
        let x = Tensor::<2>::from_data(TensorData::new(all.clone(), [2, width]), &device);
        for is_signed in [false, true] {
            let key = |value: f32| {
                (
                    value.is_nan(),
                    if value.is_nan() {
                        0.0
                    } else if is_signed {
                        value
                    } else {
                        value.abs()
                    },
                )
            };
            let sorted = |token: &[f32]| {
                let mut order: Vec<_> = (0..width as i32).collect();
                order.sort_by(|&a, &b| {
                    key(token[b as usize]).partial_cmp(&key(token[a as usize])).unwrap()
                });
                order.truncate(k);
                order.sort();
                order
            };
            let select =
                if is_signed { SparseActivations::top_k_signed } else { SparseActivations::top_k };
            let got: Vec<i32> = select(x.clone(), k)?.indices().into_data().iter().collect();
            assert_eq!(
                got,
                all.chunks(width).flat_map(sorted).collect::<Vec<_>>(),
                "{width}, {is_signed}"
            );
        }
    }
    assert_eq!(
        SparseActivations::keep_ratio(random([2, 10], 1, &device), 0.25)?.values().dims(),
        [2, 3]
    );
    assert_error(SparseActivations::top_k(random([4], 1, &device), 5), &["5", "4"]);
    assert_error(SparseActivations::keep_ratio(random([4], 1, &device), 1.5), &["1.5"]);
    Ok(())
}

fn products_and_gradients_equal_dense_ones(device: Device) -> Result {
    for k in [3, 30] {
        let run = |device: Device, is_sparse: bool| {
            let device = device.autodiff();
            let (x, matrix) = (
                random([2, 2, 40], 1, &device).require_grad(),
                random([40, 9], 2, &device).require_grad(),
            );
            let kept = SparseActivations::top_k(x.clone(), k).unwrap();
            let masked = || x.clone() * kept.to_dense().detach().not_equal_elem(0.0).float();
            let y = if is_sparse {
                kept.matmul(matrix.clone()).unwrap()
            } else {
                masked().matmul(matrix.clone().unsqueeze())
            };
            let gradients = y.clone().square().sum().backward();
            [
                values(y),
                values(x.grad(&gradients).unwrap()),
                values(matrix.grad(&gradients).unwrap()),
            ]
        };
        for (got, expected) in run(device.clone(), true).iter().zip(run(Device::flex(), false)) {
            assert_close(got, &expected, k);
        }
    }
    Ok(())
}
