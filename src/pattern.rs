//! Which weights may be removed.

use crate::error::{Error, Result, ensure, fail};
use std::{fmt, str::FromStr};

/// Which weights of an `[outputs, inputs]` matrix compete with each other, and how many go.
///
/// A share removes `floor(count × sparsity)`. Among equal scores the lower row-major index stays.
///
/// ```
/// use candle_sparse::Pattern;
///
/// assert_eq!("50%".parse::<Pattern>()?, Pattern::unstructured(0.5)?);
/// assert_eq!(Pattern::block(16, 16, 0.75)?.to_string(), "block:16x16:0.75");
/// # Ok::<(), candle_sparse::Error>(())
/// ```
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Pattern(Rule);

#[derive(Debug, Clone, Copy, PartialEq)]
enum Rule {
    Unstructured(f64),
    PerRow(f64),
    NOfM(usize, usize),
    Block(usize, usize, f64),
    Within(usize, usize, f64),
}

/// What is ranked against what. Sizes are outputs × inputs, and never exceed the matrix.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Contest {
    /// All weights against each other.
    Weights,
    /// All blocks against each other.
    Blocks(usize, usize),
    /// The weights inside each tile.
    InsideTiles(usize, usize),
}

impl Pattern {
    /// Removes no weight. As text: `0`.
    pub const DENSE: Self = Self(Rule::Unstructured(0.0));

    /// Removes a share of the weights, ranked over the whole matrix. As text: `0.5` or `50%`.
    ///
    /// # Errors
    /// If `sparsity` is not between 0 and 1, here and in the other constructors.
    pub fn unstructured(sparsity: f64) -> Result<Self> {
        Ok(Self(Rule::Unstructured(share(sparsity)?)))
    }

    /// Removes the same share of every output's weights. As text: `row:0.5`.
    pub fn per_row(sparsity: f64) -> Result<Self> {
        Ok(Self(Rule::PerRow(share(sparsity)?)))
    }

    /// Keeps `n` of every `m` neighbouring inputs. As text: `2:4`.
    ///
    /// # Errors
    /// Unless `1 <= n <= m`.
    pub fn n_of_m(n: usize, m: usize) -> Result<Self> {
        ensure!(
            (1..=m).contains(&n),
            "cannot keep {n} of every {m}: expected N:M with 1 <= N <= M"
        );
        Ok(Self(Rule::NOfM(n, m)))
    }

    /// Removes a share of whole blocks, ranked by their mean. As text: `block:16x16:0.75`.
    ///
    /// # Errors
    /// If a side is 0.
    pub fn block(outputs: usize, inputs: usize, sparsity: f64) -> Result<Self> {
        check_sides(outputs, inputs)?;
        Ok(Self(Rule::Block(outputs, inputs, share(sparsity)?)))
    }

    /// Removes a share of the weights inside every tile. As text: `within:2x2:0.5`.
    ///
    /// # Errors
    /// If a side is 0.
    pub fn within_blocks(outputs: usize, inputs: usize, sparsity: f64) -> Result<Self> {
        check_sides(outputs, inputs)?;
        Ok(Self(Rule::Within(outputs, inputs, share(sparsity)?)))
    }

    /// The share of the weights that it removes, before rounding.
    pub fn sparsity(&self) -> f64 {
        match self.0 {
            Rule::NOfM(n, m) => (m - n) as f64 / m as f64,
            Rule::Unstructured(share)
            | Rule::PerRow(share)
            | Rule::Block(.., share)
            | Rule::Within(.., share) => share,
        }
    }

    pub(crate) fn contest(&self, (rows, cols): (usize, usize)) -> Contest {
        let (rows, cols) = (rows.max(1), cols.max(1));
        match self.0 {
            Rule::Unstructured(_) | Rule::Block(1, 1, _) => Contest::Weights,
            Rule::PerRow(_) => Contest::InsideTiles(1, cols),
            Rule::NOfM(_, m) => Contest::InsideTiles(1, m.min(cols)),
            Rule::Block(height, width, _) => Contest::Blocks(height.min(rows), width.min(cols)),
            Rule::Within(height, width, _) => {
                Contest::InsideTiles(height.min(rows), width.min(cols))
            }
        }
    }

    /// The M of N:M.
    pub(crate) fn group(&self) -> Option<usize> {
        if let Rule::NOfM(_, m) = self.0 { Some(m) } else { None }
    }

    /// The most weights that stay, whatever their scores are.
    #[cfg(feature = "burn")]
    pub(crate) fn most_kept(&self, (rows, cols): (usize, usize)) -> usize {
        match self.contest((rows, cols)) {
            Contest::Weights => self.kept(rows * cols),
            Contest::Blocks(height, width) => {
                (self.kept(rows.div_ceil(height) * cols.div_ceil(width)) * height * width)
                    .min(rows * cols)
            }
            Contest::InsideTiles(height, width) => {
                let band = |height: usize| {
                    cols / width * self.kept(height * width) + self.kept(height * (cols % width))
                };
                rows / height * band(height) + band(rows % height)
            }
        }
    }

    /// How many of `count` competitors stay.
    pub(crate) fn kept(&self, count: usize) -> usize {
        match self.0 {
            Rule::NOfM(n, _) => n.min(count),
            _ => count - floor_of_share(count, self.sparsity(), 0.0),
        }
    }
}

/// `floor(count × share + offset)`, for the decimal share that the user wrote: 0.29 is stored a
/// little below itself, yet 0.29 of 100 is 29.
fn floor_of_share(count: usize, share: f64, offset: f64) -> usize {
    (((count as f64 * share + offset) * (1.0 + 2.0 * f64::EPSILON)) as usize).min(count)
}

/// How many of `width` entries a ratio keeps: rounded half up, and at least one unless it is 0.
pub(crate) fn kept_by_ratio(width: usize, ratio: f64) -> Result<usize> {
    ensure!((0.0..=1.0).contains(&ratio), "ratio {ratio}: expected a share from 0 to 1");
    Ok(floor_of_share(width, ratio, 0.5).max(usize::from(ratio > 0.0)).min(width))
}

fn share(sparsity: f64) -> Result<f64> {
    ensure!((0.0..=1.0).contains(&sparsity), "sparsity {sparsity}: expected a share from 0 to 1");
    Ok(sparsity.abs())
}

pub(crate) fn check_sides(outputs: usize, inputs: usize) -> Result<()> {
    ensure!(outputs > 0 && inputs > 0, "block {outputs}x{inputs}: expected sides of at least 1");
    Ok(())
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&match self.0 {
            Rule::Unstructured(share) => share.to_string(),
            Rule::PerRow(share) => format!("row:{share}"),
            Rule::NOfM(n, m) => format!("{n}:{m}"),
            Rule::Block(height, width, share) => format!("block:{height}x{width}:{share}"),
            Rule::Within(height, width, share) => format!("within:{height}x{width}:{share}"),
        })
    }
}

impl FromStr for Pattern {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match parse(&text.to_ascii_lowercase()) {
            Some(Ok(pattern)) => Ok(pattern),
            Some(Err(error)) => fail!("pattern {text:?}: {error}"),
            None => fail!(
                "pattern {text:?}: expected one like 0.5, 50%, row:0.5, 2:4, block:16x16:0.75 \
                 or within:2x2:0.5"
            ),
        }
    }
}

/// `None` for text of no known form, and an error for a known form with impossible numbers.
fn parse(text: &str) -> Option<Result<Pattern>> {
    let count = |text: &str| text.trim().parse::<usize>().ok();
    let sides = |text: &str| text.split_once('x').and_then(|(a, b)| count(a).zip(count(b)));
    // Shifting the exponent in the text gives the same number as writing the share would.
    let share = |text: &str| match text.strip_suffix('%') {
        Some(percent) => format!("{}e-2", percent.trim()).parse::<f64>().ok(),
        None => text.parse().ok(),
    };
    Some(match text.splitn(3, ':').map(str::trim).collect::<Vec<_>>()[..] {
        [sparsity] => Pattern::unstructured(share(sparsity)?),
        ["row", sparsity] => Pattern::per_row(share(sparsity)?),
        [n, m] => Pattern::n_of_m(count(n)?, count(m)?),
        [kind @ ("block" | "within"), size, sparsity] => {
            let (outputs, inputs) = sides(size)?;
            let build = if kind == "block" { Pattern::block } else { Pattern::within_blocks };
            build(outputs, inputs, share(sparsity)?)
        }
        _ => return None,
    })
}

/// As its text, for Burn's configs.
#[cfg(feature = "burn")]
impl serde::Serialize for Pattern {
    fn serialize<S: serde::Serializer>(&self, to: S) -> std::result::Result<S::Ok, S::Error> {
        to.collect_str(self)
    }
}

#[cfg(feature = "burn")]
impl<'de> serde::Deserialize<'de> for Pattern {
    fn deserialize<D: serde::Deserializer<'de>>(from: D) -> std::result::Result<Self, D::Error> {
        String::deserialize(from)?.parse().map_err(serde::de::Error::custom)
    }
}
