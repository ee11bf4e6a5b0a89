//! From a file of texts to a file of vectors.

use super::event::Event;
use super::lines::{BLOCK_LINES, Lines, in_blocks};
use super::macros::{results, settings};
use super::vectors::Vectors;
use crate::io::check_apart;
use crate::models::Embedder;
use candle_core::{Device, Result};
use std::path::Path;
use std::time::Instant;

settings! {
    /// Embeds a file of any size. For texts in memory, see [`Embedder`].
    pub struct Embedding {
        /// Puts one of the model's prompts, such as `query`, before each text.
        with_prompt_name => prompt_name: String,
        /// Cuts each text to so many tokens, in place of the model's own limit.
        with_max_tokens => max_tokens: usize,
        /// How many lines are embedded together: 512 unless set.
        with_lines_at_once => lines_at_once: usize,
        /// Replaces an output file that something else wrote.
        with_force => force: bool,
    }
}

results! {
    /// What an [`Embedding`] wrote.
    pub struct Embedded {
        /// The rows.
        texts: usize,
        /// The numbers in each.
        width: usize,
        /// The texts that were longer than the limit.
        cut: usize,
        /// That limit.
        max_tokens: usize,
        /// From the first line that was read to the last vector.
        texts_per_second: f64,
    }
}

impl Embedding {
    /// Writes a row of f32 for each of the [`Lines`] of `text`, into an `.npy` or a `.safetensors` file.
    ///
    /// # Errors
    /// As for [`Embedder::load`], and if the output is a part of the model or may not be replaced.
    pub fn run(
        &self,
        model: impl AsRef<Path>,
        text: impl AsRef<Path>,
        output: impl AsRef<Path>,
        device: &Device,
        mut listener: impl FnMut(Event),
    ) -> Result<Embedded> {
        let (lines, output) = (Lines::open(&text)?, output.as_ref());
        // An earlier output may lie in the model's folder.
        check_apart(output, &[text.as_ref()])?;
        let mut vectors = Vectors::create(output, false).or_else(|_| {
            check_apart(output, &[model.as_ref()])?;
            Vectors::create(output, self.force == Some(true))
        })?;
        let embedder = self
            .max_tokens
            .into_iter()
            .try_fold(Embedder::load(model, device)?, Embedder::with_max_tokens)?;
        let embedder = self
            .prompt_name
            .as_deref()
            .into_iter()
            .try_fold(embedder, Embedder::with_prompt_name)?;
        let (start, mut cut, most) =
            (Instant::now(), 0, self.lines_at_once.unwrap_or(BLOCK_LINES).max(1));
        let texts = in_blocks(lines, most, ("embedding texts", &mut listener), |block| {
            let (rows, more) = embedder.embed_and_count_cuts(block)?;
            cut += more;
            vectors.add(&rows)
        })?;
        let (width, texts_per_second) =
            (embedder.width(), texts as f64 / start.elapsed().as_secs_f64());
        vectors.finish(width)?;
        Ok(Embedded { texts, width, cut, max_tokens: embedder.max_tokens(), texts_per_second })
    }
}
