//! The encoders of BERT's kind, which differ in their names and in how they count positions.

use super::attention::{Attention, Positions};
use super::config::{Config, Family, Fields};
use super::sublayer::{self, Layer, Mixer, Norm, Projections, Stream, Sublayer};
use super::vocabulary::Table;
use crate::error::ensure;
use crate::ops::fused::{self, Lengths, ScoreBias};
use crate::ops::storage::with_floats;
use candle_core::{DType, Result, Tensor};
use candle_nn::VarBuilder;

/// What an architecture calls its parts.
struct Names {
    root: &'static str,
    blocks: &'static str,
    /// For the attention and for the MLP: the input projections, the output projection, and the norm.
    halves: [(&'static [&'static str], &'static str, &'static str); 2],
}

const BERT: Names = Names {
    root: "bert",
    blocks: "encoder.layer",
    halves: [
        (
            &["attention.self.query", "attention.self.key", "attention.self.value"],
            "attention.output.dense",
            "attention.output.LayerNorm",
        ),
        (&["intermediate.dense"], "output.dense", "output.LayerNorm"),
    ],
};

fn names(family: Family) -> Names {
    match family {
        Family::Roberta => Names { root: "roberta", ..BERT },
        Family::DistilBert => Names {
            root: "distilbert",
            blocks: "transformer.layer",
            halves: [
                (
                    &["attention.q_lin", "attention.k_lin", "attention.v_lin"],
                    "attention.out_lin",
                    "sa_layer_norm",
                ),
                (&["ffn.lin1"], "ffn.lin2", "output_layer_norm"),
            ],
        },
        Family::MpNet => Names {
            root: "mpnet",
            halves: [
                (
                    &["attention.attn.q", "attention.attn.k", "attention.attn.v"],
                    "attention.attn.o",
                    "attention.LayerNorm",
                ),
                BERT.halves[1],
            ],
            ..BERT
        },
        _ => BERT,
    }
}

/// A BERT, RoBERTa, XLM-RoBERTa, DistilBERT or MPNet encoder, without a pooler or a head. On the CPU,
/// load it as f32.
#[derive(Debug, Clone)]
pub struct Bert {
    embeddings: Embeddings,
    sublayers: Vec<Sublayer>,
}

/// The tokens of one text, and their types. Where there are fewer types, the others are 0.
#[derive(Debug, Clone, Default)]
pub(crate) struct Text {
    pub tokens: Vec<u32>,
    pub types: Vec<u32>,
}

/// Runs of texts, each of no more than so many tokens unless it is one text.
pub(super) fn in_batches(mut texts: &[Text], most_tokens: usize) -> impl Iterator<Item = &[Text]> {
    std::iter::from_fn(move || {
        let mut total = 0;
        let fits = |text: &&Text| {
            total += text.tokens.len();
            total <= most_tokens
        };
        texts.split_off(..texts.iter().take_while(fits).count().max(1))
    })
}

impl Bert {
    /// Loads the layers one after another, each as its builder asks. The tensors' names may start
    /// with the architecture's, as `bert.`.
    ///
    /// # Errors
    /// If the config is a decoder's, or a tensor is missing or has another shape.
    pub fn load(vb: VarBuilder, config: &Config) -> Result<Self> {
        ensure!(
            !config.is_decoder(),
            "a {:?} model: expected an encoder, such as BERT",
            config.0.family
        );
        let sublayers = (0..2 * config.0.blocks)
            .map(|index| load_sublayer(&vb, &config.0, index)?.with_joined_projections());
        Ok(Self {
            embeddings: Embeddings::load(&vb, &config.0)?,
            sublayers: sublayers.collect::<Result<_>>()?,
        })
    }

    /// With its dense layers in our own CPU kernels.
    #[cfg(feature = "embed")]
    pub(super) fn packed(self) -> Result<Self> {
        Ok(Self {
            sublayers: self.sublayers.into_iter().map(Sublayer::packed).collect::<Result<_>>()?,
            ..self
        })
    }

    /// The last layer's state for every token. `attention_mask` is zero for padding. Architectures
    /// without token types pass over those.
    ///
    /// # Shapes
    /// All three are `[batch, tokens]`, and the result is `[batch, tokens, hidden]`.
    ///
    /// # Errors
    /// If their shapes differ, an id is out of range, or the text is longer than the model's context.
    pub fn forward(
        &self,
        tokens: &Tensor,
        token_types: &Tensor,
        attention_mask: Option<&Tensor>,
    ) -> Result<Tensor> {
        for other in attention_mask.into_iter().chain([token_types]) {
            let (got, expected) = (other.dims(), tokens.dims());
            ensure!(got == expected, "types or a mask of shape {got:?}: expected {expected:?}");
        }
        let ((batch, count), listed) =
            (tokens.dims2()?, |ids: &Tensor| ids.to_dtype(DType::U32)?.to_vec2::<u32>());
        ensure!(batch * count > 0, "tokens of shape {:?}: expected at least one", tokens.dims());
        let texts: Vec<_> = listed(tokens)?
            .into_iter()
            .zip(listed(token_types)?)
            .map(|(tokens, types)| Text { tokens, types })
            .collect();
        let stream = self.embeddings.look_up(&texts)?.reshape((batch, count, ()))?;
        let mut bias = self.embeddings.relative.clone().map(ScoreBias::Relative);
        if let Some(attended) = attention_mask {
            let mut mask = (attended.to_dtype(DType::F32)?.eq(0f32)?.to_dtype(DType::F32)?
                * -1e30)?
                .reshape((batch, 1, 1, count))?;
            if let Some(table) = &self.embeddings.relative {
                let middle = table.dim(1)? / 2;
                let places = (0..count * count).map(|at| (middle + at / count - at % count) as u32);
                mask = mask.broadcast_add(
                    &table
                        .index_select(&Tensor::from_iter(places, tokens.device())?, 1)?
                        .reshape((1, (), count, count))?,
                )?;
            }
            bias = Some(ScoreBias::Full(mask));
        }
        self.blocks(stream, &Positions { bias, ..Positions::default() })
    }

    /// The states of texts of any lengths, with no padding: `[all tokens, hidden]`.
    #[cfg(feature = "embed")]
    pub(super) fn states(&self, texts: &[Text]) -> Result<Tensor> {
        self.blocks(self.embeddings.look_up(texts)?, &self.embeddings.positions(texts)?)?.squeeze(0)
    }

    /// As `states`, after each block.
    #[cfg(feature = "embed")]
    pub(super) fn each_state(&self, texts: &[Text]) -> Result<Vec<Tensor>> {
        let (mut stream, positions) =
            (self.embeddings.look_up(texts)?, self.embeddings.positions(texts)?);
        let of_block = |block: &[Sublayer]| {
            let pass = |stream, sublayer: &Sublayer| sublayer.forward(stream, &positions, None);
            stream = block.iter().try_fold(Stream(stream.clone(), None), pass)?.0;
            Ok(stream.clone())
        };
        self.sublayers.chunks(2).map(of_block).collect()
    }

    fn blocks(&self, embedded: Tensor, positions: &Positions) -> Result<Tensor> {
        let pass = |stream, sublayer: &Sublayer| sublayer.forward(stream, positions, None);
        Ok(self.sublayers.iter().try_fold(Stream(embedded, None), pass)?.0)
    }

    /// The bytes of its linear layers and its embeddings.
    pub fn size_in_bytes(&self) -> usize {
        let Embeddings { words, places, types, .. } = &self.embeddings;
        sublayer::size_in_bytes(&self.sublayers)
            + [words, places].into_iter().chain(types).map(Table::size_in_bytes).sum::<usize>()
    }
}

#[derive(Debug, Clone)]
pub(super) struct Embeddings {
    words: Table,
    places: Table,
    types: Option<Table>,
    norm: fused::Norm,
    /// MPNet's bias of the scores.
    relative: Option<Tensor>,
    context: usize,
    padding: Option<u32>,
}

impl Embeddings {
    pub fn load(vb: &VarBuilder, config: &Fields) -> Result<Self> {
        let (root, &Fields { context, padding, family, .. }) = (encoder_root(vb, config), config);
        let table =
            |name, size| Table::load((size, config.hidden_size), &root.pp("embeddings").pp(name));
        let has_types = matches!(family, Family::Bert | Family::Roberta);
        Ok(Self {
            words: table("word_embeddings", config.vocab_size)?,
            places: table(
                "position_embeddings",
                context + padding.map_or(0, |padding| padding as usize + 1),
            )?,
            types: has_types
                .then(|| table("token_type_embeddings", config.type_vocab_size))
                .transpose()?,
            norm: load_norm(root.pp("embeddings.LayerNorm"), config)?,
            relative: (family == Family::MpNet)
                .then(|| relative_bias(&root, config))
                .transpose()?,
            context,
            padding,
        })
    }

    /// `[1, all tokens, hidden]`.
    pub fn look_up(&self, texts: &[Text]) -> Result<Tensor> {
        let (mut tokens, mut types, mut places) = (Vec::new(), Vec::new(), Vec::new());
        for text in texts {
            let (count, most) = (text.tokens.len(), self.context);
            ensure!(
                count <= most,
                "{count} positions: expected at most {most}, the model's context"
            );
            tokens.extend(&text.tokens);
            types.extend(&text.types);
            types.resize(tokens.len(), 0u32);
            let mut next = self.padding.map_or(0, |padding| padding + 1)..;
            places.extend(text.tokens.iter().filter_map(|&token| {
                if Some(token) == self.padding { self.padding } else { next.next() }
            }));
        }
        let rows = |table: &Table, ids: Vec<u32>| {
            table.look_up(&Tensor::new(ids, table.device())?.unsqueeze(0)?)
        };
        let words = rows(&self.words, tokens)?;
        let words = self
            .types
            .as_ref()
            .map_or(Ok(words.clone()), |table| add(&words, &rows(table, types)?))?;
        self.norm.of(&words, Some(&rows(&self.places, places)?))
    }

    /// For texts that lie one after another.
    pub fn positions(&self, texts: &[Text]) -> Result<Positions> {
        let lengths =
            Lengths::of_texts(texts.iter().map(|text| text.tokens.len()), self.words.device())?;
        Ok(Positions {
            lengths: Some(lengths),
            bias: self.relative.clone().map(ScoreBias::Relative),
            ..Positions::default()
        })
    }
}

/// Candle's own sum would wake its threads, which then spin beside ours.
fn add(left: &Tensor, right: &Tensor) -> Result<Tensor> {
    if !left.device().is_cpu() || left.track_op() || right.track_op() || left.dtype() != DType::F32
    {
        return left + right;
    }
    let sums = with_floats(left, |left| {
        with_floats(right, |right| Ok(Vec::from_iter(left.iter().zip(right).map(|(a, b)| a + b))))
    })?;
    Tensor::from_vec(sums, left.shape(), left.device())
}

/// MPNet's bias for each distance. It has a bucket for each of the nearest eight on either side, and eight
/// more that widen by steps of √2.
fn relative_bias(root: &VarBuilder, config: &Fields) -> Result<Tensor> {
    ensure!(config.buckets >= 32, "{} relative_attention_num_buckets: expected 32", config.buckets);
    let table =
        root.get((config.buckets, config.heads), "encoder.relative_attention_bias.weight")?;
    let bucket = |behind: i64| {
        let distance = behind.unsigned_abs();
        let within = if distance < 8 {
            distance as u32
        } else {
            ((distance * distance).ilog2() + 2).min(15)
        };
        within + if behind < 0 { 16 } else { 0 }
    };
    let buckets = Tensor::from_iter(
        (1 - config.context as i64..config.context as i64).map(bucket),
        root.device(),
    )?;
    table.index_select(&buckets, 0)?.to_dtype(DType::F32)?.t()?.contiguous()
}

pub(super) fn encoder_root<'a>(vb: &VarBuilder<'a>, config: &Fields) -> VarBuilder<'a> {
    let root = vb.pp(names(config.family).root);
    let has = |name| root.contains_tensor(&format!("embeddings.LayerNorm.{name}"));
    if has("weight") || has("gamma") { root } else { vb.clone() }
}

/// The original checkpoints call the weight `gamma` and the bias `beta`.
fn load_norm(vb: VarBuilder, config: &Fields) -> Result<fused::Norm> {
    let size = config.hidden_size;
    if vb.contains_tensor("gamma") {
        return Ok(crate::nn::LayerNorm::new(
            vb.get(size, "gamma")?,
            vb.get(size, "beta")?,
            config.epsilon,
        )
        .0);
    }
    Ok(crate::nn::layer_norm(size, config.epsilon, vb)?.0)
}

/// Even indices are a block's attention, and odd ones its MLP.
pub(super) fn load_sublayer(vb: &VarBuilder, config: &Fields, index: usize) -> Result<Sublayer> {
    let (Names { blocks, halves, .. }, hidden) = (names(config.family), config.hidden_size);
    let (block, (inputs, output, norm)) =
        (encoder_root(vb, config).pp(blocks).pp(index / 2), halves[index % 2]);
    let (width, mixer) = match index % 2 {
        0 => (
            hidden,
            Mixer::Attention(Attention { head_size: config.head_size, window: None, norms: None }),
        ),
        _ => (config.intermediate_size, Mixer::Activation(config.activation)),
    };
    let projections: Vec<_> = inputs.iter().map(|name| (width, block.pp(name))).collect();
    Ok(Sublayer {
        norm: Norm::After(load_norm(block.pp(norm), config)?),
        in_projections: Projections::load(hidden, &projections, true)?,
        mixer,
        out_projection: Layer::load(width, hidden, true, block.pp(output))?,
    })
}
