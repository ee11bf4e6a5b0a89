//! The gradients of attention's queries, keys and values. The scores are computed again, so memory stays linear in
//! the tokens.

use super::lent::{could_have_kernels, lend, shaped_like};
use super::scores::{Lengths, ScoreBias, Scores};
use crate::cpu::InstructionSet;
use crate::cpu::attention::Bias;
use crate::cpu::training::{into_softmax, through_softmax};
use crate::format::Geometry;
use crate::ops::derived::Backward;
use candle_core::{DType, Result, Tensor};
use faer::linalg::matmul::matmul;
use faer::{Accum, MatMut, MatRef, Par};
use rayon::prelude::*;
use std::ops::Range;

/// How many queries' scores exist at once on each core.
const QUERIES: usize = 64;

pub struct Gradient {
    pub geometry: Geometry,
    pub lengths: Option<Lengths>,
    /// In f32, with the index of its first value and its strides.
    pub bias: Option<(Tensor, usize, [isize; 4])>,
}

impl Gradient {
    pub fn has_kernels([q, k, v]: [&Tensor; 3], scores: &Scores) -> bool {
        #[cfg(feature = "cuda")]
        if q.device().is_cuda()
            && !crate::cuda::attention_gradient::takes_gradient(q.dtype(), q.dims()[3])
        {
            return false;
        }
        let trains =
            |(ScoreBias::Full(bias) | ScoreBias::Relative(bias)): &ScoreBias| bias.track_op();
        could_have_kernels(q, [k, v])
            && scores.position.is_none()
            && !scores.bias.is_some_and(trains)
    }

    pub fn of(&self, backward: &Backward<3>) -> Result<[Tensor; 3]> {
        let [q, k, v] = &backward.inputs;
        #[cfg(feature = "cuda")]
        if q.device().is_cuda() {
            use crate::cuda::attention::{Attention, is_aligned};
            let readable = |tensor: &Tensor| {
                if tensor.is_contiguous() && is_aligned(tensor.layout()) {
                    Ok(tensor.clone())
                } else {
                    tensor.force_contiguous()
                }
            };
            let (queries, keys, values) = (readable(q)?, readable(k)?, readable(v)?);
            let (y, of_y) = (&backward.result, readable(&backward.gradient)?);
            let (starts, table) = (
                self.lengths.as_ref().map(|lengths| &lengths.on_device),
                self.bias.as_ref().map(|bias| &bias.0),
            );
            super::lent::inputs!(queries, keys, values, y, of_y; starts?, table?);
            let bias = table.zip(self.bias.as_ref()).map(|(table, bias)| (table, bias.1, bias.2));
            let attention = Attention {
                geometry: self.geometry,
                operands: [queries, keys, values],
                starts,
                position: None,
                bias,
            };
            // SAFETY: the forward pass checked the geometry, the starts and the bias.
            let [of_q, of_k, of_v] = unsafe { attention.gradients(y, of_y) }?;
            return Ok([(of_q, q), (of_k, k), (of_v, v)]
                .map(|(storage, like)| super::lent::cuda_like(storage, like)));
        }
        let plain = |tensor: &Tensor| tensor.to_dtype(DType::F32)?.contiguous();
        let all = [plain(q)?, plain(k)?, plain(v)?, plain(&backward.gradient)?];
        let (lent, table) =
            (all.each_ref().map(lend), self.bias.as_ref().map(|bias| lend(&bias.0)));
        let bias = table.as_ref().zip(self.bias.as_ref()).map(|(table, &(_, first, strides))| {
            table.slice().map(|values| Bias { values, first, strides })
        });
        let operands = [lent[0].slice()?, lent[1].slice()?, lent[2].slice()?, lent[3].slice()?];
        let host = Host {
            geometry: self.geometry,
            operands,
            bias: bias.transpose()?,
            set: InstructionSet::current(),
        };
        let [of_q, of_k, of_v] = host.run(&self.texts());
        Ok([shaped_like(of_q, q)?, shaped_like(of_k, k)?, shaped_like(of_v, v)?])
    }

    /// Each text's queries and keys, among all.
    fn texts(&self) -> Vec<[Range<usize>; 2]> {
        let Geometry { texts, queries, keys, .. } = self.geometry;
        let even = |text: usize| [queries, keys].map(|count| text * count..(text + 1) * count);
        (0..texts)
            .map(|text| self.lengths.as_ref().map_or(even(text), |lengths| lengths.starts.of(text)))
            .collect()
    }
}

struct Host<'a> {
    geometry: Geometry,
    /// Queries, keys, values and the result's gradient, each `[all tokens][heads][size]`.
    operands: [&'a [f32]; 4],
    bias: Option<Bias<'a>>,
    set: InstructionSet,
}

impl Host<'_> {
    fn run(&self, texts: &[[Range<usize>; 2]]) -> [Vec<f32>; 3] {
        let Geometry { heads, key_heads, size, .. } = self.geometry;
        let part = |job: usize| {
            self.of_key_head(job / key_heads, &texts[job / key_heads], job % key_heads)
        };
        let parts: Vec<_> = (0..texts.len() * key_heads).into_par_iter().map(part).collect();
        std::array::from_fn(|which| {
            let (width, mut all) =
                (if which == 0 { heads / key_heads * size } else { size }, Vec::new());
            for (text, parts) in texts.iter().zip(parts.chunks(key_heads)) {
                for token in 0..text[which.min(1)].len() {
                    parts.iter().for_each(|part| {
                        all.extend_from_slice(&part[which][token * width..][..width])
                    });
                }
            }
            all
        })
    }

    /// Some tokens of one head of an operand.
    fn head(&self, operand: usize, head: usize, tokens: Range<usize>) -> MatRef<'_, f32> {
        let Geometry { heads, key_heads, size, .. } = self.geometry;
        let width = size * if operand == 1 || operand == 2 { key_heads } else { heads };
        let rows = &self.operands[operand][tokens.start * width..tokens.end * width];
        MatRef::from_row_major_slice(rows, tokens.len(), width).subcols(head * size, size)
    }

    /// The gradients of one text, for one head of keys and its group of queries.
    fn of_key_head(
        &self,
        text: usize,
        [queries, keys]: &[Range<usize>; 2],
        key_head: usize,
    ) -> [Vec<f32>; 3] {
        let Geometry { heads, key_heads, size, scale, window, .. } = self.geometry;
        let (group, lengths) = (heads / key_heads, (queries.len(), keys.len()));
        let [mut of_q, mut of_k, mut of_v] =
            [lengths.0 * group, lengths.1, lengths.1].map(|rows| vec![0.0; rows * size]);
        let (mut shares, mut pulls) =
            (vec![0.0; QUERIES * lengths.1], vec![0.0; QUERIES * lengths.1]);
        for (member, first) in (0..group)
            .flat_map(|member| (0..lengths.0).step_by(QUERIES).map(move |first| (member, first)))
        {
            let (head, own) = (key_head * group + member, first..lengths.0.min(first + QUERIES));
            let seen = window.keys_of(own.clone(), lengths);
            if seen.is_empty() {
                continue;
            }
            let [q, of_y] = [0, 3].map(|which| {
                self.head(which, head, queries.start + own.start..queries.start + own.end)
            });
            let [k, v] = [1, 2].map(|which| {
                self.head(which, key_head, keys.start + seen.start..keys.start + seen.end)
            });
            let (shares, pulls) =
                (&mut shares[..own.len() * seen.len()], &mut pulls[..own.len() * seen.len()]);
            matmul(rows(shares, seen.len()), Accum::Replace, q, k.transpose(), scale, Par::Seq);
            matmul(rows(pulls, seen.len()), Accum::Replace, of_y, v.transpose(), 1.0, Par::Seq);
            for (query, (shares, pulls)) in
                own.clone().zip(shares.chunks_mut(seen.len()).zip(pulls.chunks_mut(seen.len())))
            {
                if let Some(bias) = &self.bias {
                    for (score, key) in shares.iter_mut().zip(seen.clone()) {
                        *score += bias.values[bias.index([text, head, query, key])];
                    }
                }
                let visible = window.keys_of(query..query + 1, lengths);
                let [start, end] = [visible.start, visible.end]
                    .map(|key| key.clamp(seen.start, seen.end) - seen.start);
                shares[..start].fill(f32::NEG_INFINITY);
                shares[end..].fill(f32::NEG_INFINITY);
                into_softmax(self.set, shares);
                through_softmax(self.set, shares, pulls, scale);
            }
            let [shares, pulls] = [&*shares, &*pulls]
                .map(|all| MatRef::from_row_major_slice(all, own.len(), seen.len()));
            let own_part = rows(&mut of_q, group * size).submatrix_mut(
                own.start,
                member * size,
                own.len(),
                size,
            );
            matmul(own_part, Accum::Replace, pulls, k, 1.0, Par::Seq);
            matmul(
                rows(&mut of_k, size).subrows_mut(seen.start, seen.len()),
                Accum::Add,
                pulls.transpose(),
                q,
                1.0,
                Par::Seq,
            );
            matmul(
                rows(&mut of_v, size).subrows_mut(seen.start, seen.len()),
                Accum::Add,
                shares.transpose(),
                of_y,
                1.0,
                Par::Seq,
            );
        }
        [of_q, of_k, of_v]
    }
}

fn rows(values: &mut [f32], width: usize) -> MatMut<'_, f32> {
    let count = values.len() / width;
    MatMut::from_row_major_slice_mut(values, count, width)
}
