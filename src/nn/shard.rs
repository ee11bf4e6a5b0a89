//! One rank's part of a layer, for tensor-parallel models.

use super::loaded::Loaded;
use super::{Linear, SparseLinear};
use crate::error::{ensure, fail, in_layer};
use crate::format::checkpoint::levels::Threshold;
use crate::format::checkpoint::{Form, Values};
use crate::io::Checkpoint;
use candle_core::{DType, Device, Result};
use candle_nn::var_builder::Shard;
use std::ops::Range;

impl Checkpoint {
    /// Loads one rank's part of the layer `name`, as Candle's `ShardedVarBuilder` cuts it. Of a
    /// dense or pruned layer it reads the values of that part's rows only.
    ///
    /// Along `dim` 0 the ranks' outputs are concatenated, and each has its part of the bias. Along
    /// `dim` 1 each takes its part of the input, the outputs are summed, and rank 0 has the bias.
    ///
    /// # Errors
    /// If the layer is missing, or the world size does not divide that dimension, or a part would
    /// start inside a group of 32 inputs that share a scale.
    pub fn linear_shard(
        &self,
        name: &str,
        shard: Shard,
        dtype: DType,
        device: &Device,
    ) -> Result<Linear> {
        let load = || {
            let (files, bias) = (self.files(), format!("{name}.bias"));
            let form = Form::required(files, &format!("{name}.weight"))?;
            let [rows, cols] = window(&form.header(files)?.0, shard)?;
            let has_bias = self.form(&bias)?.is_some() && (shard.dim == 0 || shard.rank == 0);
            let load_bias = || self.tensor(&bias, dtype, device)?.narrow(0, rows.start, rows.len());
            let bias = has_bias.then(load_bias).transpose()?;
            let part = form.read_window(files, rows, cols)?;
            let layer = match part.values {
                Values::Rounded(levels, _) => Loaded::Levels(levels, bias, None),
                Values::Dense(_) => {
                    Loaded::Ready(Linear::new(part.into_tensor(dtype, device)?, bias))
                }
                _ => {
                    Loaded::Ready(SparseLinear::new(part.into_matrix(dtype, device)?, bias)?.into())
                }
            };
            layer
                .requested(
                    Threshold::read(files, &format!("{name}."))?,
                    &Default::default(),
                    (dtype, device),
                )?
                .packed_for(dtype, device)
        };
        load().map_err(in_layer(name))
    }
}

fn window(shape: &[usize], Shard { dim, rank, world_size }: Shard) -> Result<[Range<usize>; 2]> {
    let &[rows, cols] = shape else { fail!("a weight of shape {shape:?}: expected a matrix") };
    ensure!(dim < 2, "a shard along dimension {dim}: expected 0 or 1");
    ensure!(rank < world_size, "rank {rank}: expected one below the world size of {world_size}");
    let size = shape[dim];
    ensure!(
        size.is_multiple_of(world_size),
        "{world_size} ranks: expected a number that divides {size}"
    );
    let mut ranges = [0..rows, 0..cols];
    ranges[dim] = size / world_size * rank..size / world_size * (rank + 1);
    Ok(ranges)
}
