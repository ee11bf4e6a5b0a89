//! A file of one text a line, read a block at a time.

use anyhow::{Context, Result, ensure};
use std::io::{BufRead, BufReader};
use std::path::Path;

/// A block has this many lines, or fewer that have this many bytes.
pub const BLOCK_LINES: usize = 512;
const BLOCK_BYTES: usize = 8 << 20;
const LONGEST_LINE: usize = 256 << 20;

pub struct Lines {
    source: Box<dyn BufRead>,
    name: String,
    /// Where it is known.
    size: Option<usize>,
    bytes_read: usize,
    pub count: usize,
    pub block_lines: usize,
    follows_return: bool,
}

impl Lines {
    /// `-` is the standard input.
    pub fn open(path: &Path) -> Result<Self> {
        let (source, size): (Box<dyn BufRead>, _) = if path == Path::new("-") {
            (Box::new(std::io::stdin().lock()), None)
        } else {
            let file = std::fs::File::open(path).with_context(|| format!("{path:?}"))?;
            let size = file
                .metadata()
                .ok()
                .filter(|about| about.is_file())
                .map(|about| about.len() as usize);
            (Box::new(BufReader::new(file)), size)
        };
        Ok(Self {
            source,
            name: format!("{path:?}"),
            size,
            bytes_read: 0,
            count: 0,
            block_lines: BLOCK_LINES,
            follows_return: false,
        })
    }

    pub fn all(path: &Path) -> Result<Vec<String>> {
        let mut lines = Self::open(path)?;
        std::iter::from_fn(|| lines.line().transpose()).collect()
    }

    /// It ends at LF, CRLF or CR.
    pub fn line(&mut self) -> Result<Option<String>> {
        let (mut bytes, number) = (Vec::new(), self.count + 1);
        loop {
            let ready = self.source.fill_buf().with_context(|| self.name.clone())?;
            let skipped = usize::from(
                std::mem::take(&mut self.follows_return) && ready.first() == Some(&b'\n'),
            );
            let end = ready
                .iter()
                .skip(skipped)
                .position(|byte| b"\r\n".contains(byte))
                .map(|at| at + skipped);
            let (is_over, taken) = (ready.is_empty(), end.map_or(ready.len(), |end| end + 1));
            bytes.extend(&ready[skipped..end.unwrap_or(taken)]);
            self.follows_return = end.is_some_and(|end| ready[end] == b'\r');
            self.source.consume(taken);
            self.bytes_read += taken;
            ensure!(
                bytes.len() <= LONGEST_LINE,
                "{}, line {number}: expected one of at most {LONGEST_LINE} bytes",
                self.name
            );
            if is_over && (bytes.is_empty() || number == 1 && bytes == "\u{feff}".as_bytes()) {
                return Ok(None);
            }
            if is_over || end.is_some() {
                break;
            }
        }
        let mut line = String::from_utf8(bytes)
            .with_context(|| format!("{}, line {number}: expected UTF-8", self.name))?;
        ensure!(
            !line.contains('\0'),
            "{}, line {number} holds NUL bytes, as UTF-16 does: expected UTF-8",
            self.name
        );
        if number == 1 && line.starts_with('\u{feff}') {
            line.remove(0);
        }
        self.count = number;
        Ok(Some(line))
    }

    /// Gives `each` one block after another, and shows the progress.
    pub fn in_blocks(
        &mut self,
        what: &'static str,
        mut each: impl FnMut(&[&str]) -> Result<()>,
    ) -> Result<()> {
        let mut progress = crate::output::Progress::open_ended(what);
        loop {
            let (mut block, start) = (Vec::new(), self.bytes_read);
            while block.len() < self.block_lines
                && self.bytes_read - start < BLOCK_BYTES
                && let Some(line) = self.line()?
            {
                block.push(line);
            }
            if block.is_empty() {
                return Ok(());
            }
            each(&Vec::from_iter(block.iter().map(String::as_str)))?;
            if let Some(size) = self.size {
                progress
                    .expect((self.count as f64 * size as f64 / self.bytes_read as f64) as usize);
            }
            progress.advance(block.len());
        }
    }
}
