//! Speed against agreement, with a numbered dot for each row of `prune --min-agreement`, and a line at the least agreement.

use crate::picture::Picture;
use anyhow::{Context, Result};
use candle_sparse::pipeline::Trial;
use tiny_skia::{Color, FillRule, Paint, PathBuilder, Pixmap, Stroke, Transform};

const WIDTH: usize = 720;
const HEIGHT: usize = 400;
const MARGIN: usize = 48;
/// The height of a line of the legend, which lies below the axes.
const LINE: usize = 16;

/// Each trial has its label.
pub fn draw(rows: &[(String, Trial)], least: f64, unit: &str, file: &Picture) -> Result<()> {
    let fastest = rows.iter().fold(1e-12, |most, row| row.1.speed().max(most));
    let lowest = (10.0 * rows.iter().fold(least, |low, row| row.1.agreement().min(low)) - 0.5)
        .floor()
        .max(0.0)
        / 10.0;
    let span = |size: usize, share: f64| MARGIN as f32 + (size - 2 * MARGIN) as f32 * share as f32;
    let place = |speed: f64, agreement: f64| {
        (span(WIDTH, speed / fastest), span(HEIGHT, (1.0 - agreement) / (1.0 - lowest)))
    };
    let mut picture = Pixmap::new(WIDTH as u32, (HEIGHT + LINE * rows.len()) as u32)
        .context("no memory for the picture")?;
    picture.fill(Color::WHITE);
    let mut paint = Paint::default();
    for (points, shade) in [
        (&[(0.0, 1.0), (0.0, lowest), (fastest, lowest)][..], 96),
        (&[(0.0, least), (fastest, least)], 176),
    ] {
        let mut line = PathBuilder::new();
        for (x, y) in points.iter().map(|&(speed, agreement)| place(speed, agreement)) {
            if line.is_empty() { line.move_to(x, y) } else { line.line_to(x, y) }
        }
        paint.set_color_rgba8(shade, shade, shade, 255);
        line.finish().inspect(|line| {
            picture.stroke_path(line, &paint, &Stroke::default(), Transform::identity(), None)
        });
    }
    let mut labels = vec![
        ((MARGIN, MARGIN - 20), format!("agreement against {unit}: black dots keep {least}")),
        ((MARGIN - 28, MARGIN + 4), "1.0".into()),
        ((MARGIN - 28, HEIGHT - MARGIN + 4), format!("{lowest:.1}")),
        ((WIDTH - MARGIN - 20, HEIGHT - MARGIN + 16), format!("{fastest:.0}")),
    ];
    for (at, (label, trial)) in rows.iter().enumerate() {
        let ((x, y), shade) = (
            place(trial.speed(), trial.agreement()),
            if trial.agreement() >= least { 0 } else { 150 },
        );
        paint.set_color_rgba8(shade, shade, shade, 255);
        PathBuilder::from_circle(x, y, 4.0).inspect(|dot| {
            picture.fill_path(dot, &paint, FillRule::Winding, Transform::identity(), None)
        });
        labels.push(((x as usize + 7, y as usize + 4), at.to_string()));
        labels.push(((MARGIN, HEIGHT - 8 + LINE * at), format!("{at}: {label}")));
    }
    file.save(
        &Vec::from_iter(picture.pixels().iter().map(|pixel| pixel.red())),
        WIDTH,
        labels.into_iter(),
    )
}
