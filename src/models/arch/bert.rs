//! The encoders of BERT's kind, which differ in their names and in how they count positions.

use super::{Architecture, Model};
use crate::error::ensure;
use crate::format::{Window, text::Settings};
#[cfg(feature = "embed")]
use crate::models::parts::classifier::{Classifier, Scored, output_layer};
use crate::models::parts::sizes::{Sizes, epsilon, size};
use crate::models::parts::sublayer::{Layer, Mixer, Norm, Projections, Sublayer};
use crate::models::parts::{attention::Attention, embeddings::Embeddings, vocabulary::Table};
use crate::ops::fused;
use candle_core::{DType, Result, Tensor};
use candle_nn::{Activation, VarBuilder};
use std::sync::Arc;

/// What a family calls its parts.
#[derive(Debug)]
struct Names {
    /// Of its config, as `Sizes::read` takes them.
    keys: [&'static str; 4],
    root: &'static str,
    blocks: &'static str,
    /// For the attention and for the MLP: the input projections, the output projection, and the norm.
    halves: [(&'static [&'static str], &'static str, &'static str); 2],
}

const BERT: Names = Names {
    keys: Sizes::KEYS,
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

const DISTILBERT: Names = Names {
    keys: ["dim", "hidden_dim", "n_heads", "n_layers"],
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
};

const MPNET: Names = Names {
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
};

#[derive(Debug)]
struct Bert {
    names: Names,
    activation: Activation,
    epsilon: f64,
    /// The rows of its table of token types.
    types: Option<usize>,
    /// The padding token, where the positions start after that token's number.
    padding: Option<u32>,
    /// The rows of MPNet's table of relative positions.
    buckets: Option<usize>,
}

pub fn read(config: &Settings) -> Result<Model> {
    for key in ["is_decoder", "add_cross_attention"] {
        ensure!(!config.get_or(key, false)?, "{key} is true: expected an encoder");
    }
    let positions = config.get_or("position_embedding_type", "absolute".to_string())?;
    ensure!(positions == "absolute", "positions {positions:?}: expected \"absolute\"");
    let usual = Bert {
        names: BERT,
        activation: config.get_or("hidden_act", Activation::Gelu)?,
        epsilon: epsilon(config, "layer_norm_eps", 1e-12)?,
        types: Some(config.get_or("type_vocab_size", 2)?),
        padding: None,
        buckets: None,
    };
    let model = match config["model_type"].as_str() {
        Some("bert") => usual,
        Some("distilbert") => {
            let activation = config.get_or("activation", Activation::Gelu)?;
            Bert { names: DISTILBERT, activation, epsilon: 1e-12, types: None, ..usual }
        }
        Some("mpnet") => {
            let buckets = Some(size(config, "relative_attention_num_buckets", Some(32))?);
            Bert { names: MPNET, types: None, padding: Some(1), buckets, ..usual }
        }
        _ => {
            let padding = Some(config.get_or("pad_token_id", 1)?);
            Bert { names: Names { root: "roberta", ..BERT }, padding, ..usual }
        }
    };
    let (sizes, unused) =
        (Sizes::read(config, model.names.keys)?.checked(false)?, model.unused_places());
    let places = sizes.context;
    ensure!(places > unused, "max_position_embeddings is {places}: expected more than {unused}");
    Ok((Sizes { context: places - unused, ..sizes }, Arc::new(model)))
}

impl Bert {
    fn unused_places(&self) -> usize {
        self.padding.map_or(0, |padding| padding as usize + 1)
    }

    /// A model with a head has its family's name before the encoder's tensors.
    fn root<'a>(&self, vb: &VarBuilder<'a>) -> VarBuilder<'a> {
        let root = vb.pp(self.names.root);
        let has = |name| root.contains_tensor(&format!("embeddings.LayerNorm.{name}"));
        if has("weight") || has("gamma") { root } else { vb.clone() }
    }

    /// The original checkpoints call the weight `gamma` and the bias `beta`.
    fn norm(&self, size: usize, vb: VarBuilder) -> Result<fused::Norm> {
        if vb.contains_tensor("gamma") {
            let (weight, bias) = (vb.get(size, "gamma")?, vb.get(size, "beta")?);
            return Ok(crate::nn::LayerNorm::new(weight, bias, self.epsilon).0);
        }
        Ok(crate::nn::layer_norm(size, self.epsilon, vb)?.0)
    }
}

impl Architecture for Bert {
    fn words<'a>(&self, vb: &VarBuilder<'a>) -> VarBuilder<'a> {
        self.root(vb).pp("embeddings.word_embeddings")
    }

    fn embeddings(&self, vb: &VarBuilder, sizes: &Sizes) -> Result<Embeddings> {
        let words = Table::load((sizes.vocabulary, sizes.hidden), &self.words(vb))?;
        let (root, places) = (self.root(vb), sizes.context + self.unused_places());
        let table = |name, rows| Table::load((rows, sizes.hidden), &root.pp("embeddings").pp(name));
        Ok(Embeddings {
            places: Some((table("position_embeddings", places)?, self.padding)),
            types: self.types.map(|rows| table("token_type_embeddings", rows)).transpose()?,
            norm: Some(self.norm(sizes.hidden, root.pp("embeddings.LayerNorm"))?),
            relative: self.buckets.map(|rows| relative_bias(&root, sizes, rows)).transpose()?,
            ..Embeddings::new(words, sizes.context)
        })
    }

    fn sublayer(&self, vb: &VarBuilder, sizes: &Sizes, index: usize) -> Result<Sublayer> {
        let block = self.root(vb).pp(self.names.blocks).pp(index / 2);
        let ((inputs, output, norm), window) =
            (self.names.halves[index % 2], Window::new(None, None));
        let attention = Attention {
            head_size: sizes.head_size,
            window,
            rotary: None,
            norms: None,
            scale: None,
            kept_heads: None,
        };
        let (width, mixer) = match index % 2 {
            0 => (sizes.heads * sizes.head_size, Mixer::Attention(attention)),
            _ => (sizes.intermediate, Mixer::Activation(self.activation)),
        };
        let projections: Vec<_> = inputs.iter().map(|name| (width, block.pp(name))).collect();
        Ok(Sublayer {
            norm: Norm::After(self.norm(sizes.hidden, block.pp(norm))?),
            in_projections: Projections::load(sizes.hidden, &projections, 1, true)?,
            mixer,
            out_projection: Some(Layer::load(width, sizes.hidden, true, block.pp(output))?),
        })
    }

    #[cfg(feature = "pipeline")]
    fn resize(&self, config: &mut super::Keys, blocks: &[usize], width: usize) {
        super::set_sizes(config, self.names.keys, blocks, width)
    }

    fn final_norm(&self, _: &VarBuilder, _: &Sizes) -> Result<Option<fused::Norm>> {
        Ok(None)
    }

    #[cfg(feature = "embed")]
    fn classifier(&self, vb: &VarBuilder, sizes: &Sizes, scored: Scored) -> Result<Classifier> {
        type Step = fn(&Tensor) -> Result<Tensor>;
        let (hidden, last): (Option<(_, Step)>, _) = match (scored, self.names.root) {
            (Scored::Tokens, _) => (None, "classifier"),
            (Scored::Spans, _) => (None, "qa_outputs"),
            (_, "bert") => (Some((self.root(vb).pp("pooler.dense"), Tensor::tanh)), "classifier"),
            (_, "distilbert") => (Some((vb.pp("pre_classifier"), Tensor::relu)), "classifier"),
            _ => (Some((vb.pp("classifier.dense"), Tensor::tanh)), "classifier.out_proj"),
        };
        let (output, size) = (output_layer(sizes, vb.pp(last))?, sizes.hidden);
        let load = |(vb, step)| {
            crate::nn::linear(size, size, vb).map(|layer| (layer, Box::new(step) as _, None))
        };
        Ok(Classifier { takes_mean: false, hidden: hidden.map(load).transpose()?, output })
    }
}

/// MPNet's bias for each distance. It has a bucket for each of the nearest eight on either side, and eight
/// more that widen by steps of √2.
fn relative_bias(root: &VarBuilder, sizes: &Sizes, buckets: usize) -> Result<Tensor> {
    ensure!(buckets >= 32, "{buckets} relative_attention_num_buckets: expected 32");
    let table = root
        .get((buckets, sizes.hidden / sizes.head_size), "encoder.relative_attention_bias.weight")?;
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
        (1 - sizes.context as i64..sizes.context as i64).map(bucket),
        root.device(),
    )?;
    table.index_select(&buckets, 0)?.to_dtype(DType::F32)?.t()?.contiguous()
}
