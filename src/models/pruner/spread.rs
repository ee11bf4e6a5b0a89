//! Spreads a share of skipped inputs over the layers, by what skipping costs each.

use std::collections::BTreeMap;

/// The shares whose costs are measured. A layer skips none or at least the first, since less would not pay for the
/// slower kernel.
pub const MEASURED: [f64; 4] = [0.2, 0.4, 0.6, 0.8];
/// The steps from one of those to the next.
const STEPS: usize = 10;

/// Layers that share their inputs.
pub struct Costs {
    pub layers: Vec<String>,
    pub weights: usize,
    /// At each measured share, the mean square of the error in the residual stream, relative to that stream's.
    pub errors: [f64; MEASURED.len()],
}

impl Costs {
    /// Each step's price for a weight that it leaves unread, and its size. The prices never fall.
    fn steps(&self) -> Vec<(f64, f64)> {
        let errors = self.errors.map(|error| error.clamp(1e-30, 1e30));
        let mut steps = vec![(errors[0] / MEASURED[0], MEASURED[0])];
        for (ends, shares) in errors.windows(2).zip(MEASURED.windows(2)) {
            // Errors grow about exponentially.
            let error =
                |step: usize| ends[0] * (ends[1] / ends[0]).powf(step as f64 / STEPS as f64);
            let size = (shares[1] - shares[0]) / STEPS as f64;
            for step in 0..STEPS {
                steps.push((
                    ((error(step + 1) - error(step)) / size).max(steps[steps.len() - 1].0),
                    size,
                ));
            }
        }
        steps.into_iter().map(|(price, size)| (price / self.weights as f64, size)).collect()
    }
}

/// Each layer's share, such that `share` of all their weights stay unread at the least cost. It is at most the
/// last measured one.
pub fn spread(all: &[Costs], share: f64) -> BTreeMap<String, f64> {
    let of_group =
        |(group, costs): (usize, &Costs)| costs.steps().into_iter().map(move |step| (group, step));
    let mut steps = Vec::from_iter(all.iter().enumerate().flat_map(of_group));
    steps.sort_by(|a, b| a.1.0.total_cmp(&b.1.0));
    let mut left = share * all.iter().map(|costs| costs.weights as f64).sum::<f64>();
    let mut shares = vec![0.0; all.len()];
    for (group, (_, size)) in steps {
        if left >= 1.0 {
            let taken = size.min(left / all[group].weights as f64);
            shares[group] += taken;
            left -= taken * all[group].weights as f64;
        }
    }
    let named = all
        .iter()
        .zip(shares)
        .flat_map(|(costs, share)| costs.layers.iter().map(move |name| (name.clone(), share)));
    named.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cheap_and_large_layers_skip_more_and_the_whole_keeps_its_share() {
        let layer = |name: &str, weights, price: f64| Costs {
            layers: vec![name.into()],
            weights,
            errors: MEASURED.map(|share| price * share.powi(3)),
        };
        let all =
            [layer("usual", 1000, 1.0), layer("large", 2000, 1.0), layer("touchy", 1000, 1e3)];
        let shares = spread(&all, 0.4);
        assert!(shares["touchy"] == 0.0 && shares["usual"] + 0.1 < shares["large"], "{shares:?}");
        assert!((shares["usual"] + 2.0 * shares["large"] - 1.6).abs() < 1e-3, "{shares:?}");
    }
}
