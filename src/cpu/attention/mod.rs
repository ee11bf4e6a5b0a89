//! Attention whose memory is linear in the tokens.

#[cfg(target_arch = "x86_64")]
mod integers;
mod many;
mod operands;
#[cfg(target_arch = "x86_64")]
mod rounded;
mod single;
#[cfg(test)]
mod tests;
#[cfg(target_arch = "x86_64")]
mod tiles;

use super::simd::InstructionSet;
use super::threads::Shared;
use crate::element::Element;
use crate::error::{Result, reserved};
pub use operands::{Attention, Bias, Heads};

/// Up to this many queries, each goes through the keys by itself.
const MOST_SINGLE: usize = 3;

impl<T: Element> Attention<'_, T> {
    /// `[all queries][heads][size]`. A query that sees no key gives zeros.
    pub fn run(&self) -> Result<Vec<f32>> {
        let (geometry, set) = (self.geometry, InstructionSet::current());
        let ([last, _], first_row) = self.text(geometry.texts - 1);
        let count = (first_row + last.len()) * geometry.heads * geometry.size;
        let mut result = reserved::<f32>(count)?;
        let y = Shared::new(result.as_mut_ptr());
        // SAFETY: the result has room for every query, and each kernel stores them all.
        unsafe {
            match geometry.queries {
                ..=MOST_SINGLE => single::run(self, set, y),
                #[cfg(target_arch = "x86_64")]
                _ if set.has_tiles() && tiles::suits(self) => tiles::run(self, y),
                #[cfg(target_arch = "x86_64")]
                _ if set.has_wide_dots() && integers::suits(self) => integers::run(self, y),
                _ => many::run(self, set, y),
            }
            result.set_len(count);
        }
        Ok(result)
    }
}
