//! A picture of matrices' non-zeros: a panel for each, darker where more of a pixel is non-zero.

use crate::picture::Picture;
use anyhow::{Result, ensure};
use candle_sparse::SparseMatrix;
use std::path::Path;

const SIDE: usize = 256;
const GAP: usize = 24;
const ACROSS: usize = 7;
const BACKGROUND: u8 = 224;

pub struct Plot {
    file: Picture,
    panels: Vec<Panel>,
}

struct Panel {
    name: String,
    width: usize,
    shades: Vec<u8>,
}

impl Plot {
    pub fn new(path: &Path, input: &Path) -> Result<Self> {
        Ok(Self { file: Picture::new(path, &[input])?, panels: Vec::new() })
    }

    pub fn add(&mut self, name: &str, matrix: &SparseMatrix) -> Result<()> {
        let ((rows, cols), (row_ids, col_ids, _)) = (matrix.dims(), matrix.to_coo()?);
        // A pixel is a square of elements or, for a small matrix, an element a square of pixels.
        let longest = rows.max(cols).max(1);
        let (shrink, grow) = (longest.div_ceil(SIDE), (SIDE / longest).max(1));
        let (height, width) = (rows.div_ceil(shrink).max(1), cols.div_ceil(shrink).max(1));
        let mut counts = vec![0f64; height * width];
        for (row, column) in row_ids.into_iter().zip(col_ids) {
            counts[row as usize / shrink * width + column as usize / shrink] += 1.0;
        }
        let shade = |at: usize| {
            let (down, across) = (at / (width * grow) / grow, at % (width * grow) / grow);
            let area = (rows - down * shrink).min(shrink) as f64
                * (cols - across * shrink).min(shrink) as f64;
            // A single non-zero stays visible.
            if counts[down * width + across] == 0.0 {
                255
            } else {
                (200.0 * (1.0 - counts[down * width + across] / area)) as u8
            }
        };
        let shades = (0..height * width * grow * grow).map(shade).collect();
        self.panels.push(Panel { name: name.into(), width: width * grow, shades });
        Ok(())
    }

    pub fn save(self) -> Result<()> {
        ensure!(!self.panels.is_empty(), "no matrix to draw");
        let corner = |index: usize| {
            (GAP + index % ACROSS * (SIDE + GAP), GAP + index / ACROSS * (SIDE + GAP))
        };
        let count = self.panels.len();
        let (width, height) =
            (GAP + count.min(ACROSS) * (SIDE + GAP), GAP + count.div_ceil(ACROSS) * (SIDE + GAP));
        let mut pixels = vec![BACKGROUND; width * height];
        for ((left, top), panel) in (0..).map(corner).zip(&self.panels) {
            for (line, shades) in
                pixels[top * width..].chunks_mut(width).zip(panel.shades.chunks(panel.width))
            {
                line[left..][..panel.width].copy_from_slice(shades);
            }
        }
        let label = |((x, y), panel): ((usize, usize), &Panel)| ((x, y - 5), panel.name.clone());
        self.file.save(&pixels, width, (0..).map(corner).zip(&self.panels).map(label))
    }
}
