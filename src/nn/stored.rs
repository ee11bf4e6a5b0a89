//! Reads the tensors that pruning tools store in place of a weight or a bias.
//!
//! | For `fc.weight` | Written by |
//! |---|---|
//! | `fc.shape`, `fc.compressed`, `fc.bitmask`, `fc.row_offsets` | us, and compressed-tensors from 0.9 |
//! | the same without offsets, with zeros among the values | its `sparse-24-bitmask` |
//! | `fc.weight.shape` and so on, for any tensor | compressed-tensors up to 0.8 |
//! | `fc.weight_orig`, `fc.weight_mask` | `torch.nn.utils.prune` |

use super::SparseLinear;
use crate::SparseMatrix;
use crate::error::ensure;
use crate::format::{Host, StoredBits};
use crate::ops::held::bitmask_of;
use crate::ops::storage::upload;
use candle_core::{DType, Device, Result, Tensor};
use candle_nn::VarBuilder;

pub const BITMASK_PARTS: [&str; 4] = ["shape", "compressed", "bitmask", "row_offsets"];

/// How a tensor is stored, where that is not as itself.
pub enum Form {
    /// The parts' names start with this.
    Bitmask(String),
    OriginalAndMask,
}

impl Form {
    /// `name` is a whole name, such as `fc.weight`.
    pub fn of(name: &str, contains: impl Fn(&str) -> bool) -> Option<Self> {
        if contains(name) {
            return None;
        }
        let layer =
            name.strip_suffix("weight").filter(|start| start.is_empty() || start.ends_with('.'));
        let mut starts = layer.map(String::from).into_iter().chain([format!("{name}.")]);
        let bitmask = starts.find(|start| contains(&format!("{start}bitmask")));
        bitmask
            .map(Self::Bitmask)
            .or_else(|| contains(&format!("{name}_mask")).then_some(Self::OriginalAndMask))
    }
}

/// Loads a tensor by its whole name, onto the CPU.
pub trait Parts {
    fn has(&self, name: &str) -> bool;
    fn part(&self, name: &str, dtype: DType) -> Result<Tensor>;

    /// The dense shape of the bitmask whose parts' names have this start.
    fn stored_shape(&self, start: &str) -> Result<Vec<usize>> {
        let sizes =
            self.part(&format!("{start}shape"), DType::I64)?.flatten_all()?.to_vec1::<i64>()?;
        let is_valid = (1..=2).contains(&sizes.len()) && sizes.iter().all(|&size| size > 0);
        ensure!(
            is_valid,
            "a stored shape of {:?}: expected one or two positive sizes",
            &sizes[..sizes.len().min(8)]
        );
        Ok(sizes.into_iter().map(|size| size as usize).collect())
    }

    /// The shape and the checked bits of a bitmask with `values` values.
    fn bits(&self, start: &str, values: usize) -> Result<(Vec<usize>, StoredBits)> {
        let part = |name: &str, dtype| self.part(&format!("{start}{name}"), dtype)?.flatten_all();
        let shape = self.stored_shape(start)?;
        let dims = if let [rows, cols] = shape[..] { (rows, cols) } else { (1, shape[0]) };
        let bits = StoredBits::new(dims, part("bitmask", DType::U8)?.to_vec1()?, values)?;
        if self.has(&format!("{start}row_offsets")) {
            bits.check_row_offsets(&part("row_offsets", DType::I64)?.to_vec1()?)?;
        }
        Ok((shape, bits))
    }

    /// The shape and the values of the tensor `name`, which is stored in `form`.
    fn matrix(&self, name: &str, form: &Form) -> Result<(Vec<usize>, Host)> {
        let (shape, host) = match form {
            Form::Bitmask(start) => {
                let values = self.part(&format!("{start}compressed"), DType::F32)?.flatten_all()?;
                let (shape, bits) = self.bits(start, values.elem_count())?;
                (shape, bits.with_values(values.to_vec1()?))
            }
            Form::OriginalAndMask => {
                let [original, mask] =
                    ["orig", "mask"].map(|part| self.part(&format!("{name}_{part}"), DType::F32));
                let masked = (original? * mask?)?;
                let matrix = if masked.rank() == 2 {
                    masked.clone()
                } else {
                    masked.flatten_all()?.unsqueeze(0)?
                };
                (masked.dims().to_vec(), Host::Bitmask(bitmask_of(&matrix, None)?))
            }
        };
        host.check_finite()?;
        Ok((shape, host))
    }

    /// The tensor `name` with its zeros.
    fn expanded(&self, name: &str, form: &Form, dtype: DType, device: &Device) -> Result<Tensor> {
        let (shape, host) = self.matrix(name, form)?;
        upload(host.into_csr().to_dense()?, shape, DType::F32, &Device::Cpu)?
            .to_dtype(dtype)?
            .to_device(device)
    }
}

/// The builder is a root on the CPU.
impl Parts for VarBuilder<'_> {
    fn has(&self, name: &str) -> bool {
        self.contains_tensor(name)
    }

    fn part(&self, name: &str, dtype: DType) -> Result<Tensor> {
        self.get_unchecked_dtype(name, dtype)
    }
}

/// The builder's layer, if its weight is not stored as itself.
pub(super) fn layer(
    (rows, cols): (usize, usize),
    has_bias: bool,
    vb: &VarBuilder,
) -> Result<Option<SparseLinear>> {
    let (parts, prefix) = (vb.root().set_device(Device::Cpu), vb.prefix());
    let [weight, bias] = ["weight", "bias"]
        .map(|name| if prefix.is_empty() { name.to_string() } else { format!("{prefix}.{name}") });
    let Some(form) = Form::of(&weight, |name| parts.has(name)) else { return Ok(None) };
    let (shape, host) = parts.matrix(&weight, &form)?;
    ensure!(shape == [rows, cols], "a stored weight of shape {shape:?}: expected [{rows}, {cols}]");
    let load_bias = || match Form::of(&bias, |name| parts.has(name)) {
        Some(form) => parts.expanded(&bias, &form, vb.dtype(), vb.device()),
        None => vb.get(rows, "bias"),
    };
    let matrix = SparseMatrix::from_host(host, vb.dtype(), vb.device())?;
    SparseLinear::new(matrix, has_bias.then(load_bias).transpose()?).map(Some)
}
