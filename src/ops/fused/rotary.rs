//! Rotary positions, and the way of a pass's keys and values into the cache.

use super::lent::{could_have_kernels, in_rows, lend, shaped_like};
use crate::cpu::rowwise::{self, Rows};
use crate::error::fail;
use crate::ops::derived::{Backward, derived};
use crate::ops::storage::upload;
use candle_core::{CpuStorage, DType, Device, InplaceOp1, Layout, Result, Tensor};
use half::{f16, slice::HalfFloatSliceExt};
use std::ops::Range;
use std::sync::{Arc, OnceLock};

/// A model's rotation of each pair of a head's values.
#[derive(Debug, Clone)]
pub struct Rotary {
    /// Radians a position.
    frequencies: Arc<[f64]>,
    /// The same in whole turns, where a kernel computes the waves.
    #[cfg(feature = "cuda")]
    turns: Option<Tensor>,
    gain: f64,
}

impl Rotary {
    #[cfg_attr(not(feature = "cuda"), allow(unused_variables))]
    pub fn new(frequencies: &[f64], gain: f64, device: &Device) -> Result<Self> {
        Ok(Self {
            frequencies: frequencies.into(),
            #[cfg(feature = "cuda")]
            turns: device
                .is_cuda()
                .then(|| {
                    Tensor::from_iter(
                        frequencies.iter().map(|radians| radians / std::f64::consts::TAU),
                        device,
                    )
                })
                .transpose()?,
            gain,
        })
    }

    pub fn at(&self, positions: Range<usize>) -> Rotation {
        Rotation { rotary: self.clone(), positions, lengths: None, waves: OnceLock::new() }
    }

    /// For texts that lie one after another, and each start at 0.
    pub fn in_texts(&self, lengths: &[usize]) -> Rotation {
        Rotation { lengths: Some(lengths.into()), ..self.at(0..lengths.iter().sum()) }
    }
}

/// That of the tokens of one pass.
#[derive(Debug, Clone)]
pub struct Rotation {
    rotary: Rotary,
    pub positions: Range<usize>,
    /// Of the texts that share the positions out among them.
    lengths: Option<Vec<usize>>,
    /// Cosines and sines, `[tokens, size / 2]`, once a layer has needed them.
    waves: OnceLock<[Tensor; 2]>,
}

/// Where a layer's keys and values go.
pub struct Slot<'a> {
    /// `[2, texts, key heads, capacity, size]`. On the CPU it may be f16 beside f32.
    pub cache: &'a Tensor,
    /// For a step that is replayed: its position, on the device.
    #[cfg_attr(not(feature = "cuda"), allow(dead_code))]
    pub position: Option<&'a Tensor>,
}

impl Rotation {
    fn waves(&self, device: &Device) -> Result<&[Tensor; 2]> {
        if self.waves.get().is_none() {
            let Rotary { frequencies, gain, .. } = &self.rotary;
            let ranges = self.lengths.as_ref().map_or(vec![self.positions.clone()], |all| {
                all.iter().map(|&length| 0..length).collect()
            });
            let angles = ranges.into_iter().flatten().flat_map(|position| {
                frequencies.iter().map(move |frequency| position as f64 * frequency)
            });
            let (sines, cosines) = angles
                .map(f64::sin_cos)
                .map(|(sin, cos)| ((gain * sin) as f32, (gain * cos) as f32))
                .unzip();
            let table = |values| {
                upload(values, (self.positions.len(), frequencies.len()), DType::F32, device)
            };
            self.waves.set([table(cosines)?, table(sines)?]).unwrap_or(());
        }
        Ok(self.waves.get().expect("it was just set"))
    }

    /// `[texts, tokens, heads × size]`, rotated.
    pub fn of(&self, x: &Tensor) -> Result<Tensor> {
        let ([cosines, sines], size) = (self.waves(x.device())?, 2 * self.rotary.frequencies.len());
        if could_have_kernels(x, []) {
            let waves = [cosines.clone(), sines.clone()];
            return derived(
                turn(x, [cosines, sines])?,
                [x],
                move |Backward { gradient, .. }| {
                    Ok([Some(turn(&gradient, [&waves[0], &waves[1].neg()?])?)])
                },
            );
        }
        let (texts, tokens, _) = x.dims3()?;
        let heads = x.reshape((texts, tokens, (), size))?.transpose(1, 2)?;
        let [cosines, sines] = [cosines.to_dtype(x.dtype())?, sines.to_dtype(x.dtype())?];
        candle_nn::rotary_emb::rope_slow(&heads, &cosines, &sines)?
            .transpose(1, 2)?
            .reshape(x.shape())
    }

    /// Returns the rotated queries, and puts the rotated keys and the values into the cache, which has
    /// room for them and the same texts. No gradient passes through it.
    pub fn store(&self, [q, k, v]: [&Tensor; 3], slot: Slot) -> Result<Tensor> {
        let (cache, start) = (slot.cache, self.positions.start);
        #[cfg(feature = "cuda")]
        if let Some(turns) =
            self.rotary.turns.as_ref().filter(|_| super::lent::have_kernels(q, [k, v, cache]))
        {
            let (queries, keys, values, position) =
                (in_rows(q)?, in_rows(k)?, in_rows(v)?, slot.position);
            super::lent::inputs!(queries, keys, values, cache, turns; position?);
            let rotated = crate::cuda::rowwise::rotate(
                [queries, keys, values],
                cache,
                (turns, self.rotary.gain as f32),
                (start, position),
            )?;
            return Ok(crate::ops::storage::tensor_of(
                candle_core::Storage::Cuda(rotated),
                q.shape(),
            ));
        }
        let (_, texts, key_heads, _, size) = cache.dims5()?;
        for (which, new) in [self.of(&k.detach())?, v.detach()].iter().enumerate() {
            if cache.device().is_cpu() && matches!(cache.dtype(), DType::F32 | DType::F16) {
                cache.inplace_op1(&Store { new: lend(&in_rows(new)?).rows()?, which, start })?;
            } else {
                let heads =
                    new.reshape((texts, (), key_heads, size))?.transpose(1, 2)?.contiguous()?;
                cache.get(which)?.slice_set(&heads, 2, start)?;
            }
        }
        self.of(q)
    }
}

fn turn(x: &Tensor, [cosines, sines]: [&Tensor; 2]) -> Result<Tensor> {
    let (rows, size) = (in_rows(x)?, 2 * cosines.dim(1)?);
    #[cfg(feature = "cuda")]
    if x.device().is_cuda() {
        super::lent::inputs!(rows, cosines, sines;);
        return Ok(super::lent::cuda_like(crate::cuda::training::turn(rows, [cosines, sines])?, x));
    }
    let waves = [lend(cosines), lend(sines)];
    shaped_like(
        rowwise::rotate(lend(&rows).rows()?, [waves[0].slice()?, waves[1].slice()?], size)?,
        x,
    )
}

struct Store<'a> {
    new: Rows<'a>,
    which: usize,
    start: usize,
}

impl InplaceOp1 for Store<'_> {
    fn name(&self) -> &'static str {
        "store-in-cache"
    }

    fn cpu_fwd(&self, cache: &mut CpuStorage, layout: &Layout) -> Result<()> {
        let (_, texts, heads, capacity, size) = layout.shape().dims5()?;
        let tokens = self.new.count / texts;
        for row in 0..self.new.count {
            for (head, values) in self.new.row(row).chunks(size).enumerate() {
                let at = (((self.which * texts + row / tokens) * heads + head) * capacity
                    + self.start
                    + row % tokens)
                    * size;
                match cache {
                    CpuStorage::F32(cache) => cache[at..][..size].copy_from_slice(values),
                    CpuStorage::F16(cache) => {
                        cache[at..][..size].convert_from_f32_slice(values);
                        // An infinity would spoil every later token. It is one above the largest number.
                        let saturate = |value: &mut f16| {
                            *value =
                                f16::from_bits(value.to_bits() - u16::from(value.is_infinite()))
                        };
                        cache[at..][..size].iter_mut().for_each(saturate);
                    }
                    _ => fail!("a cache of another type: expected f32 or f16"),
                }
            }
        }
        Ok(())
    }
}
