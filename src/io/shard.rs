//! One rank's part of a layer, for tensor-parallel models.

use super::Checkpoint;
use crate::element::{Element, with_element};
use crate::error::{ensure, fail};
use crate::format::Host;
use crate::nn::stored::{Form, Parts};
use crate::nn::{Linear, in_layer};
use crate::{SparseLinear, SparseMatrix};
use candle_core::{DType, Device, Result};
use candle_nn::var_builder::Shard;
use std::ops::Range;

impl Checkpoint {
    /// Loads one rank's part of the layer `name`, as Candle's `ShardedVarBuilder` cuts it. Of a
    /// compressed layer it reads the bitmask and that part's values only.
    ///
    /// Along `dim` 0 the ranks' outputs are concatenated, and each has its part of the bias. Along
    /// `dim` 1 each takes its part of the input, the outputs are summed, and rank 0 has the bias.
    ///
    /// # Errors
    /// If the layer is missing, or the world size does not divide that dimension.
    pub fn linear_shard(
        &self,
        name: &str,
        shard: Shard,
        dtype: DType,
        device: &Device,
    ) -> Result<Linear> {
        self.load_shard(name, shard, dtype, device).map_err(in_layer(name))
    }

    fn load_shard(
        &self,
        name: &str,
        shard: Shard,
        dtype: DType,
        device: &Device,
    ) -> Result<Linear> {
        let (weight, bias) = (format!("{name}.weight"), format!("{name}.bias"));
        let has_bias =
            (self.has(&bias) || self.form(&bias).is_some()) && (shard.dim == 0 || shard.rank == 0);
        let load_bias = |rows: &Range<usize>| {
            let part = || self.tensor(&bias, dtype, device)?.narrow(0, rows.start, rows.len());
            has_bias.then(part).transpose()
        };
        let Some(Form::Bitmask(start)) = self.form(&weight) else {
            let whole = self.tensor(&weight, dtype, &Device::Cpu)?;
            let [rows, cols] = window(whole.dims(), shard)?;
            let part =
                whole.narrow(0, rows.start, rows.len())?.narrow(1, cols.start, cols.len())?;
            return Ok(Linear::new(part.force_contiguous()?.to_device(device)?, load_bias(&rows)?));
        };
        let values = self.view(&format!("{start}compressed"))?;
        let (shape, bits) = self.bits(&start, values.shape().iter().product())?;
        let [rows, cols] = window(&shape, shard)?;
        let part = with_element!(DType::try_from(values.dtype())?.try_into()?, T => {
            let bytes = |at: usize| &values.data()[at * size_of::<T>()..][..size_of::<T>()];
            Host::Csr(bits.window(rows.clone(), cols, |at| bytemuck::pod_read_unaligned::<T>(bytes(at)).widen()))
        });
        part.check_finite()?;
        Ok(SparseLinear::new(SparseMatrix::from_host(part, dtype, device)?, load_bias(&rows)?)?
            .into())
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
