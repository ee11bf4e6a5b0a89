//! One call of a layer, whose matrix serves as a linear layer or as a convolution.

use crate::format::Convolution;
use candle_core::{Result, Tensor};

#[derive(Clone, Copy)]
pub(crate) struct Input<'a> {
    pub x: &'a Tensor,
    pub convolution: Option<Convolution>,
}

impl<'a> Input<'a> {
    pub fn linear(x: &'a Tensor) -> Self {
        Self { x, convolution: None }
    }

    /// What a matrix of these dimensions multiplies, `[tokens, inputs]`, or a sample of a convolution's patches. There
    /// is none if the call has no token, or will fail.
    pub fn tokens(&self, dims: (usize, usize)) -> Result<Option<Tensor>> {
        match self.convolution {
            _ if self.x.elem_count() == 0 => Ok(None),
            Some(convolution) => convolution.sample(self.x, dims).map(Some),
            None if self.x.dims().last() == Some(&dims.1) => {
                self.x.detach().reshape(((), dims.1)).map(Some)
            }
            None => Ok(None),
        }
    }

    /// The bytes of `tokens`.
    pub fn token_bytes(&self, dims: (usize, usize)) -> Result<usize> {
        let shape = self.convolution.map(|own| own.shape(self.x.dims(), dims)).transpose()?;
        let count = shape.map_or(self.x.elem_count(), |shape| {
            shape.sample().count * shape.taps() * shape.channels
        });
        Ok(count * self.x.dtype().size_in_bytes())
    }
}

/// A layer in any of its states.
pub(crate) trait Apply {
    fn apply(&self, input: Input) -> Result<Tensor>;
}
