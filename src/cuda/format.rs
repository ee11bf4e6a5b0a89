//! The formats of `kernels/tiles/`.

pub const TILE_ROWS: usize = 16;
pub const TILE_COLS: usize = 64;

/// Its `Debug` name is the one in the kernels' names.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    TwoFour,
    Bitmap,
    Scatter,
    Blocks,
    DenseInt8,
    DenseInt4,
    DenseFp8,
    TwoFourInt8,
    TwoFourInt4,
    TwoFourFp8,
    BitmapInt8,
    BitmapInt4,
    BitmapFp8,
    /// The layout of `by_input.rs`, which only `Warpgroups` reads.
    ByInputInt8,
    ByInputInt4,
}

impl Format {
    pub fn is_quantized(self) -> bool {
        !matches!(self, Self::TwoFour | Self::Bitmap | Self::Scatter | Self::Blocks)
    }

    pub fn is_two_four(self) -> bool {
        matches!(self, Self::TwoFour | Self::TwoFourInt8 | Self::TwoFourInt4 | Self::TwoFourFp8)
    }

    /// Whether all its tiles have one size.
    pub fn is_regular(self) -> bool {
        self.is_two_four() || matches!(self, Self::DenseInt8 | Self::DenseInt4 | Self::DenseFp8)
    }

    /// Whether the tensor cores can take its bytes as they are, beside an x that is rounded alike.
    pub fn has_regular_bytes(self) -> bool {
        self.is_regular_int8() || matches!(self, Self::DenseFp8 | Self::TwoFourFp8)
    }

    pub fn is_regular_int8(self) -> bool {
        matches!(self, Self::DenseInt8 | Self::TwoFourInt8)
    }

    /// Whether a lane holds runs of eight columns.
    pub fn is_bitmap(self) -> bool {
        matches!(self, Self::Bitmap | Self::BitmapInt8 | Self::BitmapInt4 | Self::BitmapFp8)
    }

    /// The bytes of one input in a strip, if it lies by input.
    pub fn input_bytes(self) -> Option<usize> {
        match self {
            Self::ByInputInt8 => Some(TILE_ROWS),
            Self::ByInputInt4 => Some(TILE_ROWS / 2),
            _ => None,
        }
    }
}
