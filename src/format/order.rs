//! Which of a rounded matrix's weights lie together once it is packed.

use super::Rounded;
use crate::precision::Bits;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Order {
    /// Whatever suits its mask.
    Usual,
    /// Each input's weights, for a product that skips inputs. Every weight is an entry.
    ByInput,
    /// Each row, for a product of which only some outputs are wanted. Every weight is an entry.
    ByOutput,
}

impl Order {
    /// The inputs that share a scale, in a matrix that lies by output, are a multiple of this.
    pub const GROUP_UNIT: usize = 64;

    /// Whether an MLP that skips neurons gains from holding this matrix in another order than the usual one, which is
    /// smaller for a pruned matrix.
    pub fn suits_neurons(matrix: &Rounded) -> bool {
        matrix.bits() != Bits::Fp8
            && matrix.scales().group.is_multiple_of(Self::GROUP_UNIT)
            && 4 * matrix.mask().count() > 3 * matrix.levels().len()
    }
}
