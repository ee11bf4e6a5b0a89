//! The losses of a recovery against its steps, from zero up: a grey line for each batch, and a black one held out.

use crate::picture::Picture;
use anyhow::{Context, Result};
use candle_sparse::pipeline::Recovered;
use tiny_skia::{Color, Paint, PathBuilder, Pixmap, Stroke, Transform};

const WIDTH: usize = 720;
const HEIGHT: usize = 400;
const MARGIN: usize = 48;

pub fn draw(result: &Recovered, file: &Picture) -> Result<()> {
    let (batches, held_out) =
        (Vec::from_iter(result.losses().into_iter().enumerate()), result.held_out_losses());
    let (steps, top) = (
        batches.len().max(1),
        batches.iter().chain(&held_out).fold(1e-12, |top, point| point.1.max(top)),
    );
    let span = |size: usize, share: f64| MARGIN as f32 + (size - 2 * MARGIN) as f32 * share as f32;
    let mut picture =
        Pixmap::new(WIDTH as u32, HEIGHT as u32).context("no memory for the picture")?;
    picture.fill(Color::WHITE);
    for (points, shade) in
        [(&[(0, top), (0, 0.0), (steps, 0.0)][..], 96), (&batches, 176), (&held_out, 0)]
    {
        let (mut line, mut paint) = (PathBuilder::new(), Paint::default());
        for &(step, loss) in points {
            let go = if line.is_empty() { PathBuilder::move_to } else { PathBuilder::line_to };
            go(&mut line, span(WIDTH, step as f64 / steps as f64), span(HEIGHT, 1.0 - loss / top));
        }
        paint.set_color_rgba8(shade, shade, shade, 255);
        if let Some(line) = line.finish() {
            picture.stroke_path(&line, &paint, &Stroke::default(), Transform::identity(), None);
        }
    }
    let labels = [
        ((MARGIN, MARGIN - 20), "loss: grey on each batch, and black on held-out text".into()),
        ((4, MARGIN + 4), format!("{top:.3}")),
        ((MARGIN - 12, HEIGHT - MARGIN + 14), "0".into()),
        ((WIDTH - MARGIN - 30, HEIGHT - MARGIN + 16), format!("step {}", batches.len())),
    ];
    file.save(
        &Vec::from_iter(picture.pixels().iter().map(|pixel| pixel.red())),
        WIDTH,
        labels.into_iter(),
    )
}
