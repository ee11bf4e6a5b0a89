//! Models of text, with 50% of each block's weights.

use crate::share_equal;
use anyhow::{Result, ensure};
use candle_core::{D, DType, IndexOp, Module, Tensor};
use candle_nn::VarBuilder;
use candle_sparse::calibrate::Method;
use candle_sparse::io::Checkpoint;
use candle_sparse::{Pattern, TrackedLayers, tracked};
use candle_transformers::models::{distilbert, t5, xlm_roberta};
use std::path::{Path, PathBuf};
use stock::CPU;

pub struct Model {
    checkpoint: Checkpoint,
    tokenizer: tokenizers::Tokenizer,
    wikitext: PathBuf,
}

impl Model {
    pub fn open(folder: &Path, wikitext: &Path) -> Result<Self> {
        let tokenizer = tokenizers::Tokenizer::from_file(folder.join("tokenizer.json"))
            .map_err(anyhow::Error::msg)?;
        Ok(Self { checkpoint: Checkpoint::open(folder)?, tokenizer, wikitext: wikitext.into() })
    }

    fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.tokenizer.encode(text, false).map_err(anyhow::Error::msg)?.get_ids().into())
    }

    fn config<T: serde::de::DeserializeOwned>(&self) -> Result<T> {
        let mut config: serde_json::Value = serde_json::from_str(&self.checkpoint.config()?)?;
        (config["position_embedding_type"], config["use_cache"]) =
            ("absolute".into(), false.into());
        Ok(serde_json::from_value(config)?)
    }

    fn tracked(&self) -> (VarBuilder<'static>, TrackedLayers) {
        tracked(self.checkpoint.var_builder(DType::F32, CPU))
    }

    /// The first tokens of each of the first sentences of a WikiText file that have so many, between two marks.
    fn sentences(
        &self,
        file: &str,
        (count, length): (usize, usize),
        [first, last]: [u32; 2],
    ) -> Result<Tensor> {
        let (text, mut rows) =
            (std::fs::read_to_string(self.wikitext.join(format!("{file}.txt")))?, Vec::new());
        for sentence in text.lines().flat_map(|line| line.split_inclusive(" . ")) {
            let tokens = self.encode(sentence.trim())?;
            rows.extend(
                tokens.get(..length - 2).map(|tokens| [&[first], tokens, &[last]].concat()),
            );
            if rows.len() == count {
                break;
            }
        }
        Ok(Tensor::from_vec(rows.concat(), (count, length), CPU)?)
    }
}

fn half_of_blocks(name: &str) -> Option<Pattern> {
    Pattern::unstructured(0.5).ok().filter(|_| name.contains(".layer."))
}

/// For `FacebookAI/roberta-base`.
pub fn roberta(model: Model) -> Result<()> {
    const MASK: u32 = 50264;

    let is_masked = Tensor::from_iter((0..32).map(|at| u8::from(at % 7 == 5)), CPU)?;
    let masked = |text: &Tensor| {
        is_masked
            .broadcast_as(text.shape())?
            .where_cond(&Tensor::full(MASK, text.shape(), CPU)?, text)
    };
    let (samples, texts) = (
        masked(&model.sentences("valid", (256, 32), [0, 2])?)?,
        model.sentences("test", (256, 32), [0, 2])?,
    );
    let places = Tensor::new(&[5u32, 12, 19, 26], CPU)?;
    let mut accuracies = Vec::new();
    for method in [None, Some(Method::Magnitude), Some(Method::Refit)] {
        let (vb, layers) = model.tracked();
        let body = xlm_roberta::XLMRobertaModel::new(&model.config()?, vb.pp("roberta"))?;
        let states = |text: &Tensor| {
            body.forward(text, &text.ones_like()?, &text.zeros_like()?, None, None, None)
        };
        method
            .map(|method| layers.prune(half_of_blocks, method, || states(&samples)))
            .transpose()?;
        // The stock head leaves out its bias, and takes every token.
        let (head, words) =
            (vb.pp("lm_head"), vb.get((50265, 768), "roberta.embeddings.word_embeddings.weight")?);
        let hidden = candle_nn::linear(768, 768, head.pp("dense"))?
            .forward(&states(&masked(&texts)?)?.index_select(&places, 1)?)?;
        let hidden = candle_nn::layer_norm(768, 1e-5, head.pp("layer_norm"))?
            .forward(&hidden.gelu_erf()?)?;
        let logits =
            candle_nn::Linear::new(words, Some(head.get(50265, "bias")?)).forward(&hidden)?;
        accuracies.push(share_equal(&logits.argmax(D::Minus1)?, &texts.index_select(&places, 1)?)?);
    }
    println!("roberta-base, masked words: dense, magnitude and refit {accuracies:?}");
    ensure!(accuracies[2] >= 0.9 * accuracies[0]);
    Ok(())
}

/// For `distilbert/distilbert-base-uncased-finetuned-sst-2-english`.
pub fn distilbert(model: Model) -> Result<()> {
    let (samples, texts) = (
        model.sentences("valid", (1024, 24), [101, 102])?,
        model.sentences("test", (500, 24), [101, 102])?,
    );
    let mut labels = Vec::new();
    for method in [None, Some(Method::Magnitude), Some(Method::Refit)] {
        let (vb, layers) = model.tracked();
        let body = distilbert::DistilBertModel::load(vb.pp("distilbert"), &model.config()?)?;
        let head = [
            candle_nn::linear(768, 768, vb.pp("pre_classifier"))?,
            candle_nn::linear(768, 2, vb.pp("classifier"))?,
        ];
        let logits = |text: &Tensor| {
            let first = body
                .forward(text, &Tensor::zeros((24, 24), DType::U8, CPU)?)?
                .i((.., 0))?
                .contiguous()?;
            head[1].forward(&head[0].forward(&first)?.relu()?)
        };
        method
            .map(|method| layers.prune(half_of_blocks, method, || logits(&samples)))
            .transpose()?;
        labels.push(logits(&texts)?.argmax(1)?);
    }
    let agreements = [share_equal(&labels[0], &labels[1])?, share_equal(&labels[0], &labels[2])?];
    println!("distilbert on SST-2, labels that stay: magnitude and refit {agreements:?}");
    ensure!(agreements[1] >= 0.95);
    Ok(())
}

/// For `google/flan-t5-small`.
pub fn t5(model: Model) -> Result<()> {
    let prompt = Tensor::new(model.encode("Translate to German:")?, CPU)?;
    let prompted = |file: &str, count: usize| {
        let sentences = model.sentences(file, (count, 24), [0, 1])?.narrow(1, 1, 23)?;
        anyhow::Ok(Tensor::cat(&[prompt.broadcast_left(count)?, sentences], 1)?.contiguous()?)
    };
    let load = || {
        let (vb, layers) = model.tracked();
        anyhow::Ok((t5::T5ForConditionalGeneration::load(vb, &model.config()?)?, layers))
    };
    // Each step follows the tokens of `given`, or else its own.
    let write = |t5: &mut t5::T5ForConditionalGeneration,
                 texts: &Tensor,
                 given: Option<&Tensor>| {
        let (encoded, mut written) =
            (t5.encode(texts)?, Tensor::zeros((texts.dim(0)?, 1), DType::U32, CPU)?);
        for step in 1..=16 {
            let next =
                t5.decode(&given.unwrap_or(&written).narrow(1, 0, step)?.contiguous()?, &encoded)?;
            written = Tensor::cat(&[written, next.argmax_keepdim(1)?], 1)?;
        }
        anyhow::Ok(written)
    };
    let (samples, texts, (mut dense, _)) =
        (prompted("valid", 256)?, prompted("test", 64)?, load()?);
    let (answers, expected) =
        (write(&mut dense, &samples, None)?.contiguous()?, write(&mut dense, &texts, None)?);
    let mut agreements = Vec::new();
    for method in [Method::Magnitude, Method::Refit] {
        let (mut pruned, layers) = load()?;
        layers.prune(half_of_blocks, method, || pruned.forward(&samples, &answers))?;
        agreements.push(share_equal(
            &write(&mut pruned, &texts, Some(&expected))?.i((.., 1..))?,
            &expected.i((.., 1..))?,
        )?);
    }
    println!("flan-t5-small, next tokens that stay: magnitude and refit {agreements:?}");
    ensure!(agreements[1] > agreements[0]);
    Ok(())
}
