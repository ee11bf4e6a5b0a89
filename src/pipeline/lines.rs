//! Text files: as one text a line, or as prose.

use super::event::{Event, Listener};
use crate::error::{ensure, fail};
use crate::format::text::without_bom;
use crate::io::files::at;
use crate::models::Tokenizer;
use candle_core::Result;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use utf8_chars::BufReadCharsExt;

pub(super) const BLOCK_LINES: usize = 512;
const BLOCK_BYTES: usize = 8 << 20;
const LONGEST_LINE: usize = 256 << 20;

/// `-` is the standard input.
fn open(path: &Path) -> Result<BufReader<impl Read + use<>>> {
    let source: Box<dyn Read> = if path == Path::new("-") {
        Box::new(std::io::stdin())
    } else {
        Box::new(File::open(path).map_err(at(path))?)
    };
    Ok(BufReader::new(without_bom(source).map_err(at(path))?))
}

/// The lines of a UTF-8 file, which is read as they are taken.
///
/// Lines end in LF, with any CRs before it, or else all of them end in CR. A file that mixes the two is an error,
/// since tools disagree on its lines. So is a line of over 256 MiB.
pub struct Lines {
    source: Box<dyn BufRead>,
    path: PathBuf,
    count: usize,
    bytes_read: usize,
    /// Whether its lines end in LF, once one has ended.
    ends_in_feed: Option<bool>,
    /// The empty lines that a run of CRs has left to give.
    blanks: usize,
}

impl Lines {
    /// Opens a file or, for `-`, the standard input.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Ok(Self {
            source: Box::new(open(path)?),
            path: path.into(),
            count: 0,
            bytes_read: 0,
            ends_in_feed: None,
            blanks: 0,
        })
    }

    /// The next lines, up to so many or about 8 MiB. There are none at the end of the file.
    fn block(&mut self, most: usize) -> Result<Vec<String>> {
        let (mut block, start) = (Vec::new(), self.bytes_read);
        while block.len() < most
            && self.bytes_read - start < BLOCK_BYTES
            && let Some(line) = self.line()?
        {
            block.push(line);
        }
        Ok(block)
    }

    /// How many lines the whole file has, judged by those so far.
    fn estimated_count(&self) -> Option<usize> {
        let size =
            self.path.metadata().ok().filter(|about| about.is_file() && self.bytes_read > 0)?.len();
        Some((self.count as f64 * size as f64 / self.bytes_read as f64) as usize)
    }

    /// Passes over the bytes up to the first that `stops`, which it returns, and shows them to `keep`.
    fn take_until(
        &mut self,
        stops: impl Fn(u8) -> bool,
        mut keep: impl FnMut(&[u8]) -> bool,
    ) -> Result<Option<u8>> {
        loop {
            let ready = self.source.fill_buf().map_err(at(&self.path))?;
            let count = ready.iter().position(|&byte| stops(byte)).unwrap_or(ready.len());
            let stop = ready.get(count).copied();
            ensure!(
                keep(&ready[..count]),
                "{:?}, line {}: expected one of at most {LONGEST_LINE} bytes",
                self.path,
                self.count + 1
            );
            self.source.consume(count);
            self.bytes_read += count;
            if stop.is_some() || count == 0 {
                return Ok(stop);
            }
        }
    }

    fn line(&mut self) -> Result<Option<String>> {
        let (mut bytes, mut returns) = (Vec::new(), 0);
        if self.blanks > 0 {
            (self.blanks, self.count) = (self.blanks - 1, self.count + 1);
            return Ok(Some(String::new()));
        }
        let stop = self.take_until(
            |byte| b"\r\n".contains(&byte),
            |part| {
                bytes.extend(part);
                bytes.len() <= LONGEST_LINE
            },
        )?;
        if stop.is_none() && bytes.is_empty() {
            return Ok(None);
        }
        let next = self.take_until(
            |byte| byte != b'\r',
            |part| {
                returns += part.len();
                true
            },
        )?;
        self.count += 1;
        let (path, number, is_feed) = (&self.path, self.count, next == Some(b'\n'));
        if next.is_some() {
            ensure!(
                *self.ends_in_feed.get_or_insert(is_feed) == is_feed,
                "{path:?}, line {number}: both LF and a lone carriage return (CR) end lines: expected one kind of ending"
            );
        }
        if is_feed {
            self.source.consume(1);
            self.bytes_read += 1;
        } else if self.ends_in_feed != Some(true) {
            self.blanks = returns.saturating_sub(1);
        }
        ensure!(
            !bytes.contains(&0),
            "{path:?}, line {number} holds NUL bytes, as UTF-16 does: expected UTF-8"
        );
        match String::from_utf8(bytes) {
            Ok(line) => Ok(Some(line)),
            Err(error) => fail!("{path:?}, line {number}: expected UTF-8: {error}"),
        }
    }
}

impl Iterator for Lines {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Result<String>> {
        self.line().transpose()
    }
}

impl std::fmt::Debug for Lines {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Lines({:?}, {} read)", self.path, self.count)
    }
}

/// The lines of a file that are not blank.
pub(super) fn texts(path: &Path) -> Result<impl Iterator<Item = Result<String>>> {
    Ok(Lines::open(path)?.filter(|line| !line.as_ref().is_ok_and(|line| line.trim().is_empty())))
}

/// The first tokens of a file of prose, or all that it has. CRLF and CR read as LF.
pub fn first_tokens(path: &Path, tokenizer: &Tokenizer, most: usize) -> Result<Vec<u32>> {
    let (mut source, mut fault, mut last) = (open(path)?, None, '\n');
    let letters = source.chars().map_while(|letter| {
        match letter {
            Ok('\0') => fault = Some("it holds NUL bytes, as UTF-16 does".into()),
            Ok(letter) => return Some(letter),
            Err(error) => fault = Some(error.to_string()),
        }
        None
    });
    let letters = letters
        .fuse()
        .filter(|&letter| (std::mem::replace(&mut last, letter), letter) != ('\r', '\n'));
    let tokens = tokenizer
        .first_tokens(letters.map(|letter| if letter == '\r' { '\n' } else { letter }), most)?;
    match fault {
        Some(fault) => fail!("{path:?}: {fault}: expected UTF-8"),
        None => Ok(tokens),
    }
}

/// As much of a text as any model reads, for one that is kept.
pub(super) fn clipped(line: String) -> String {
    line[..line.floor_char_boundary(1 << 16)].into()
}

/// Gives `each` the blocks of a file's lines, and returns how many lines there were.
pub(super) fn in_blocks(
    mut lines: Lines,
    most: usize,
    (task, listener): (&'static str, Listener),
    mut each: impl FnMut(&[&str]) -> Result<()>,
) -> Result<usize> {
    loop {
        listener(Event::Progress { task, done: lines.count, total: lines.estimated_count() });
        let block = lines.block(most)?;
        if block.is_empty() {
            return Ok(lines.count);
        }
        each(&Vec::from_iter(block.iter().map(String::as_str)))?;
    }
}
