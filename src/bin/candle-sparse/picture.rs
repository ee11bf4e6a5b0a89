//! A file for a picture in shades of grey. As SVG it has labels too.

use anyhow::{Result, bail, ensure};
use base64::Engine;
use candle_sparse::io::{check_apart, write_file};
use std::path::{Path, PathBuf};

pub struct Picture {
    path: PathBuf,
    is_svg: bool,
}

impl Picture {
    /// It is no part of the `inputs`.
    pub fn new(path: &Path, inputs: &[&Path]) -> Result<Self> {
        check_apart(path, inputs)?;
        let is_svg = match path.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
            Some("svg") => true,
            Some("png") => false,
            _ => bail!("{path:?}: expected a name that ends in .svg or .png"),
        };
        let path = std::path::absolute(path)?;
        ensure!(
            path.parent().is_some_and(Path::is_dir),
            "{path:?}: expected a name in a folder that exists"
        );
        Ok(Self { path, is_svg })
    }

    /// Each label has the place where its baseline starts.
    pub fn save(
        &self,
        pixels: &[u8],
        width: usize,
        labels: impl Iterator<Item = ((usize, usize), String)>,
    ) -> Result<()> {
        let (mut contents, height) = (Vec::new(), pixels.len() / width);
        png::Encoder::new(&mut contents, width as u32, height as u32)
            .write_header()?
            .write_image_data(pixels)?;
        if self.is_svg {
            let label = |((x, y), text): (_, String)| {
                format!(
                    "<text x=\"{x}\" y=\"{y}\">{}</text>\n",
                    html_escape::encode_text(&text.escape_debug().to_string())
                )
            };
            let labels: String = labels.map(label).collect();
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
        Ok(write_file(&self.path, &contents)?)
    }
}
