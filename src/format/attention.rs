//! The sizes of an attention, and which keys each query sees.

use std::ops::Range;

/// A text's queries are the last of its positions, and its keys all of them. No size is zero.
#[derive(Debug, Clone, Copy)]
pub struct Geometry {
    pub texts: usize,
    pub heads: usize,
    /// It divides `heads`.
    pub key_heads: usize,
    pub size: usize,
    /// Of the longest text.
    pub queries: usize,
    pub keys: usize,
    pub scale: f32,
    pub window: Window,
}

/// How many positions before its own a query sees, and how many after.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Window {
    pub before: usize,
    pub after: usize,
}

impl Window {
    /// Further than any text is long, and small enough for 32-bit sums.
    pub const FAR: usize = 1 << 29;
    pub const ALL: Self = Self { before: Self::FAR, after: Self::FAR };

    pub fn new(before: Option<usize>, after: Option<usize>) -> Self {
        let [before, after] =
            [before, after].map(|reach| reach.map_or(Self::FAR, |reach| reach.min(Self::FAR)));
        Self { before, after }
    }

    /// The keys that some queries see between them, in a text of so many queries and keys.
    #[inline]
    pub fn keys_of(self, some: Range<usize>, (queries, keys): (usize, usize)) -> Range<usize> {
        let end = (some.end + keys + self.after).saturating_sub(queries).min(keys);
        (some.start + keys).saturating_sub(queries + self.before).min(end)..end
    }
}

/// Where texts of unequal length start among all queries and all keys, and where the last ends.
#[derive(Debug, Clone)]
pub struct Starts {
    pub queries: Vec<u32>,
    pub keys: Vec<u32>,
}

impl Starts {
    /// The queries and the keys of a text.
    pub fn of(&self, text: usize) -> [Range<usize>; 2] {
        [&self.queries, &self.keys].map(|starts| starts[text] as usize..starts[text + 1] as usize)
    }

    pub fn texts(&self) -> usize {
        self.queries.len() - 1
    }
}
