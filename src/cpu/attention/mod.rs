//! Attention whose memory is linear in the tokens.

mod many;
mod operands;
mod single;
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
        // SAFETY: the result has room for every query, and either kernel stores them all.
        unsafe {
            match geometry.queries {
                ..=MOST_SINGLE => single::run(self, set, y),
                #[cfg(target_arch = "x86_64")]
                _ if set.has_tiles() && tiles::suits(self) => tiles::run(self, y),
                _ => many::run(self, set, y),
            }
            result.set_len(count);
        }
        Ok(result)
    }
}
