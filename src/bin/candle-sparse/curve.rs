//! The losses of a recovery against its steps, from zero up: a grey line for each batch, and a black one held out.

use crate::picture::Picture;
use anyhow::Result;
use candle_sparse::tuning::History;

const WIDTH: usize = 720;
const HEIGHT: usize = 400;
const MARGIN: usize = 48;

pub fn draw(history: &History, file: &Picture) -> Result<()> {
    let batches = Vec::from_iter(history.losses.iter().copied().enumerate());
    let (steps, top) = (
        batches.len().max(1),
        batches.iter().chain(&history.judgements).fold(1e-12, |top, point| point.1.max(top)),
    );
    let place = |&(step, loss): &(usize, f64)| {
        let span = |size: usize, share: f64| {
            MARGIN as f64 + (size - 2 * MARGIN) as f64 * share.clamp(0.0, 1.0)
        };
        [span(WIDTH, step as f64 / steps as f64), span(HEIGHT, 1.0 - loss / top)]
    };
    let mut pixels = vec![255; WIDTH * HEIGHT];
    for (points, shade) in
        [(&[(0, top), (0, 0.0), (steps, 0.0)][..], 96), (&batches, 176), (&history.judgements, 0)]
    {
        for [from, to] in points.windows(2).map(|pair| [place(&pair[0]), place(&pair[1])]) {
            let length = (to[0] - from[0]).hypot(to[1] - from[1]).ceil().max(1.0);
            for share in (0..=length as usize).map(|at| at as f64 / length) {
                let [x, y] = [0, 1]
                    .map(|axis| (from[axis] + share * (to[axis] - from[axis])).round() as usize);
                pixels[y * WIDTH + x] = shade;
            }
        }
    }
    let labels = [
        ((MARGIN, MARGIN - 20), "loss: grey on each batch, and black on held-out text".into()),
        ((4, MARGIN + 4), format!("{top:.3}")),
        ((MARGIN - 12, HEIGHT - MARGIN + 14), "0".into()),
        ((WIDTH - MARGIN - 30, HEIGHT - MARGIN + 16), format!("step {}", batches.len())),
    ];
    file.save(&pixels, WIDTH, labels.into_iter())
}
