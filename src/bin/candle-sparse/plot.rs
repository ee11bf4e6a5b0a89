//! A picture of matrices' non-zeros: a panel for each, darker where more of a pixel is non-zero.

use anyhow::{Context, Result, bail, ensure};
use base64::Engine;
use candle_sparse::SparseMatrix;
use std::io::Write;
use std::path::{Path, PathBuf};

const SIDE: usize = 256;
const GAP: usize = 24;
const ACROSS: usize = 7;
const BACKGROUND: u8 = 224;

pub struct Plot {
    path: PathBuf,
    is_svg: bool,
    panels: Vec<Panel>,
}

struct Panel {
    name: String,
    width: usize,
    shades: Vec<u8>,
}

impl Plot {
    pub fn new(path: &Path) -> Result<Self> {
        let is_svg = match path.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
            Some("svg") => true,
            Some("png") => false,
            _ => bail!("{path:?}: expected a name that ends in .svg or .png"),
        };
        Ok(Self { path: std::path::absolute(path)?, is_svg, panels: Vec::new() })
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
        let mut contents = Vec::new();
        png::Encoder::new(&mut contents, width as u32, height as u32)
            .write_header()?
            .write_image_data(&pixels)?;
        if self.is_svg {
            let label = |((x, y), panel): ((usize, usize), &Panel)| {
                format!(
                    "<text x=\"{x}\" y=\"{}\">{}</text>\n",
                    y - 5,
                    html_escape::encode_text(&panel.name.escape_debug().to_string())
                )
            };
            let labels: String = (0..).map(corner).zip(&self.panels).map(label).collect();
            let (size, image) = (
                format!("width=\"{width}\" height=\"{height}\""),
                base64::prelude::BASE64_STANDARD.encode(&contents),
            );
            contents = format!(
                "<svg xmlns=\"http://www.w3.org/2000/svg\" {size} font-family=\"sans-serif\" font-size=\"11\">\n\
                 <image {size} href=\"data:image/png;base64,{image}\"/>\n{labels}</svg>\n"
            )
            .into();
        }
        self.write(&contents).with_context(|| format!("{:?}", self.path))
    }

    fn write(&self, contents: &[u8]) -> Result<()> {
        let folder = self.path.parent().context("expected a file's name")?;
        let mut file =
            tempfile::Builder::new().make_in(folder, |name| std::fs::File::create_new(name))?;
        file.write_all(contents)?;
        if let Ok(earlier) = self.path.metadata() {
            file.as_file().set_permissions(earlier.permissions())?;
        }
        Ok(file.persist(&self.path).map(drop)?)
    }
}
