//! A convolution's gradients, as dense products with the patches of a few images at a time.

use super::patches::{channels_last, fold, in_pieces, patches};
use crate::format::ConvShape;
use crate::ops::dense::product;
use crate::ops::transpose::row_major;
use candle_core::{DType, Result, Tensor};

/// The gradient of a piece's result, `[groups, tokens, outputs of a group]`.
fn by_token(gradient: &Tensor, first: usize, piece: &ConvShape) -> Result<Tensor> {
    let groups = piece.convolution.groups;
    let own = gradient.narrow(0, first, piece.images)?.reshape((
        piece.images,
        groups,
        piece.group_outputs(),
        (),
    ))?;
    row_major(&own.permute((1, 0, 3, 2))?)?.reshape((groups, piece.tokens(), ()))
}

pub fn of_input(shape: &ConvShape, matrix: &Tensor, gradient: &Tensor) -> Result<Tensor> {
    let matrix = matrix.to_dtype(gradient.dtype())?.contiguous()?.reshape((
        shape.convolution.groups,
        (),
        shape.cols(),
    ))?;
    let of_piece = |(first, piece): (usize, ConvShape)| {
        row_major(&fold(&piece, &product(&by_token(gradient, first, &piece)?, &matrix)?)?.t()?)
    };
    let pieces = in_pieces(shape, gradient.device()).map(of_piece).collect::<Result<Vec<_>>>()?;
    Tensor::cat(&pieces, 0)?.reshape(
        [&[shape.images, shape.channels], &shape.input[2 - shape.convolution.axes..]].concat(),
    )
}

pub fn of_matrix(shape: &ConvShape, x: &Tensor, gradient: &Tensor) -> Result<Tensor> {
    let mut sum = Tensor::zeros((shape.outputs, shape.cols()), DType::F32, x.device())?;
    for (first, piece) in in_pieces(shape, x.device()) {
        let patches = patches(
            &piece,
            &channels_last(&x.narrow(0, first, piece.images)?)?,
            piece.all_positions(),
        )?;
        let term = product(&by_token(gradient, first, &piece)?.t()?, &patches)?;
        sum = (sum + term.flatten_to(1)?.to_dtype(DType::F32)?)?;
    }
    sum.to_dtype(x.dtype())
}

pub fn of_bias(bias: &Tensor, gradient: &Tensor) -> Result<Tensor> {
    gradient.to_dtype(DType::F32)?.flatten_from(2)?.sum(2)?.sum(0)?.to_dtype(bias.dtype())
}
