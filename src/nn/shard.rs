//! One rank's part of a layer, for tensor-parallel models.

use super::linear::Linear;
use super::loaded::Loaded;
use super::request::Origin;
use crate::Pattern;
use crate::error::{ensure, fail, in_layer};
use crate::format::checkpoint::levels::Threshold;
use crate::format::checkpoint::{Form, Window, check_version_tensor};
use crate::io::Checkpoint;
use candle_core::{DType, Device, Result, Tensor};
use candle_nn::{VarBuilder, var_builder::Shard};
use std::ops::Range;

impl Checkpoint {
    /// Loads one rank's part of the layer `name`, as Candle's `ShardedVarBuilder` cuts it. It reads
    /// that part's values only, and a pruned layer's whole mask.
    ///
    /// Along `dim` 0 the ranks' outputs are concatenated, and each has its part of the bias. Along
    /// `dim` 1 each takes its part of the input, the outputs are summed, and rank 0 has the bias.
    ///
    /// # Errors
    /// If the layer is missing, or the world size does not divide that dimension, or a part would
    /// cut a group of inputs that share a scale.
    pub fn linear_shard(
        &self,
        name: &str,
        shard: Shard,
        dtype: DType,
        device: &Device,
    ) -> Result<Linear> {
        let load = || {
            let (form, window) = find(self, name, shard)?;
            let (size, count) = ([window.whole.0, window.whole.1][shard.dim], shard.world_size);
            ensure!(
                size.is_multiple_of(count),
                "{count} ranks: expected a number that divides {size}"
            );
            let has_bias = self.form(&format!("{name}.bias"))?.is_some();
            let bias =
                has_bias.then(|| bias_of(self, name, &window, (dtype, device))).transpose()?;
            let layer = Loaded::of(
                form.read_window(self.files(), &window)?,
                bias.flatten(),
                (dtype, device),
            )?;
            let threshold = Threshold::read(self.files(), &format!("{name}."))?;
            layer
                .requested(
                    threshold,
                    &Default::default(),
                    &[window.rows.len(), window.cols.len()],
                    (dtype, device),
                )?
                .packed_for(dtype, device)
        };
        load().map_err(in_layer(name))
    }
}

/// The part of a model's layer that has these dimensions. `pattern` is what it is yet to be pruned to.
pub(super) fn load(
    Origin { checkpoint, layer: name, packs, .. }: &Origin,
    shard: Shard,
    (dims, has_bias): ([usize; 2], bool),
    pattern: Option<Pattern>,
    vb: &VarBuilder,
) -> Result<(Loaded, Option<Threshold>)> {
    let (files, place) = (checkpoint.files(), (vb.dtype(), vb.device()));
    let (form, window) = find(checkpoint, name, shard)?;
    ensure!(
        window.dims() == dims.into(),
        "a stored weight of shape {:?}: expected one of which this rank has {dims:?}",
        window.whole
    );
    let groups =
        [pattern, files.pattern(name)].map(|pattern| pattern.and_then(|pattern| pattern.group()));
    for group in groups.into_iter().flatten() {
        window.check_groups(group, "N:M group")?;
    }
    // Other tools' files do not name their pattern.
    if let Err(error) = window.check_groups(4, "N:M group")
        && form.is_two_four(files, window.whole)?
    {
        return Err(error.into());
    }
    let bias = has_bias.then(|| bias_of(checkpoint, name, &window, place)).transpose()?.flatten();
    let part = form.read_window(files, &window)?;
    if !packs {
        return Ok((
            Loaded::Ready(candle_nn::Linear::new(part.into_tensor(place.0, place.1)?, bias).into()),
            None,
        ));
    }
    Ok((Loaded::of(part, bias, place)?, Threshold::read(files, &format!("{name}."))?))
}

/// The ranks' parts differ by one at most.
pub(crate) fn range_of(size: usize, rank: usize, count: usize) -> Range<usize> {
    let start = |rank: usize| size / count * rank + rank.min(size % count);
    start(rank)..start(rank + 1)
}

fn find(
    checkpoint: &Checkpoint,
    name: &str,
    Shard { dim, rank, world_size }: Shard,
) -> Result<(Form, Window)> {
    check_version_tensor(checkpoint.files())?;
    let form = Form::required(checkpoint.files(), &format!("{name}.weight"))?;
    let shape = form.header(checkpoint.files())?.0;
    let [rows, cols] = shape[..] else { fail!("a weight of shape {shape:?}: expected a matrix") };
    ensure!(dim < 2, "a shard along dimension {dim}: expected 0 or 1");
    ensure!(rank < world_size, "rank {rank}: expected one below the world size of {world_size}");
    let (own, all) = (range_of(shape[dim], rank, world_size), Window::all((rows, cols)));
    Ok((form, if dim == 0 { Window { rows: own, ..all } } else { Window { cols: own, ..all } }))
}

/// Of the parts whose outputs are summed, the first has it.
fn bias_of(
    checkpoint: &Checkpoint,
    name: &str,
    window: &Window,
    (dtype, device): (DType, &Device),
) -> Result<Option<Tensor>> {
    let bias = checkpoint.tensor(&format!("{name}.bias"), dtype, device)?;
    ensure!(
        bias.dims() == [window.whole.0],
        "a bias of shape {:?}: expected [{}]",
        bias.dims(),
        window.whole.0
    );
    (window.cols.start == 0)
        .then(|| bias.narrow(0, window.rows.start, window.rows.len()))
        .transpose()
}
