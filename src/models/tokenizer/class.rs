//! transformers' classes of tokenizers. Most take only the vocabulary from `tokenizer.json`, and build the other
//! steps from the keys of `tokenizer_config.json`.

use crate::format::text::Settings;
use candle_core::{Error, Result};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokenizers::{
    DecoderWrapper, ModelWrapper, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper,
    Tokenizer,
};

const QWEN2_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Class {
    /// Takes `tokenizer.json` as it is.
    Generic,
    Bert,
    DistilBert,
    MpNet,
    Roberta,
    XlmRoberta,
    Camembert,
    Gpt2,
    Qwen2,
    Llama,
}

impl Class {
    pub fn named(name: &str) -> Option<Self> {
        Some(match name.trim_end_matches("Fast") {
            "PreTrainedTokenizer" | "TokenizersBackend" => Self::Generic,
            "BertTokenizer" | "ElectraTokenizer" => Self::Bert,
            "DistilBertTokenizer" => Self::DistilBert,
            "MPNetTokenizer" => Self::MpNet,
            "RobertaTokenizer" => Self::Roberta,
            "XLMRobertaTokenizer" => Self::XlmRoberta,
            "CamembertTokenizer" => Self::Camembert,
            "GPT2Tokenizer" => Self::Gpt2,
            "Qwen2Tokenizer" => Self::Qwen2,
            "LlamaTokenizer" => Self::Llama,
            _ => return None,
        })
    }

    /// The special tokens that the class has unless the folder says otherwise.
    pub fn usual_tokens(self) -> Value {
        const END: &str = "<|endoftext|>";
        let roberta = |unknown: &str, mask_takes_space: bool| {
            json!({
                "bos_token": "<s>", "eos_token": "</s>", "sep_token": "</s>", "cls_token": "<s>", "unk_token": unknown,
                "pad_token": "<pad>", "mask_token": {"content": "<mask>", "lstrip": mask_takes_space},
            })
        };
        match self {
            Self::Generic => json!({}),
            Self::Bert | Self::DistilBert => json!({
                "unk_token": "[UNK]", "sep_token": "[SEP]", "pad_token": "[PAD]", "cls_token": "[CLS]", "mask_token": "[MASK]",
            }),
            Self::MpNet => roberta("[UNK]", true),
            Self::Roberta | Self::XlmRoberta | Self::Camembert => {
                roberta("<unk>", self == Self::Camembert)
            }
            Self::Gpt2 => json!({"unk_token": END, "bos_token": END, "eos_token": END}),
            Self::Qwen2 => json!({"unk_token": END, "pad_token": END, "eos_token": END}),
            Self::Llama => json!({"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}),
        }
    }

    /// Whether the class is made for this kind of vocabulary.
    pub fn fits(self, stored: &Tokenizer) -> bool {
        match (self, stored.get_model()) {
            (Self::Bert | Self::DistilBert | Self::MpNet, ModelWrapper::WordPiece(_))
            | (Self::XlmRoberta | Self::Camembert, ModelWrapper::Unigram(_))
            | (Self::Roberta | Self::Gpt2 | Self::Qwen2, ModelWrapper::BPE(_)) => true,
            (Self::Llama, ModelWrapper::BPE(_)) => {
                let steps = json!([
                    stored.get_pre_tokenizer(),
                    stored.get_post_processor(),
                    stored.get_decoder()
                ]);
                !steps.to_string().contains("\"ByteLevel\"")
            }
            _ => false,
        }
    }

    /// The class's own steps around the vocabulary of `stored`, with no added tokens.
    pub fn rebuild(
        self,
        stored: Tokenizer,
        settings: &Settings,
        unknown: &str,
    ) -> Result<Tokenizer> {
        let adds_space = settings.get::<bool>("add_prefix_space")?;
        let bytes = |splits: bool| json!({"type": "ByteLevel", "add_prefix_space": adds_space == Some(true), "trim_offsets": true, "use_regex": splits});
        let spaces = |scheme: &str, splits: bool| {
            let scheme = if adds_space == Some(false) { "never" } else { scheme };
            json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": splits})
        };
        let sequence = |first: Value, second: Value| json!({"type": "Sequence", "pretokenizers": [first, second]});
        let [normalizer, splitter, decoder] = match self {
            Self::Generic => return Ok(stored),
            Self::Bert | Self::DistilBert | Self::MpNet => [
                json!({
                    "type": "BertNormalizer", "clean_text": true, "lowercase": settings.get_or("do_lower_case", true)?,
                    "handle_chinese_chars": settings.get_or("tokenize_chinese_chars", true)?,
                    "strip_accents": settings.get::<bool>("strip_accents")?,
                }),
                json!({"type": "BertPreTokenizer"}),
                json!({"type": "WordPiece", "prefix": "##", "cleanup": true}),
            ],
            Self::Roberta | Self::Gpt2 => [Value::Null, bytes(true), bytes(true)],
            Self::Qwen2 => {
                let words = json!({"type": "Split", "pattern": {"Regex": QWEN2_WORDS}, "behavior": "Isolated", "invert": false});
                [json!({"type": "NFC"}), sequence(words, bytes(false)), bytes(true)]
            }
            Self::XlmRoberta | Self::Camembert => {
                let own = json!(stored.get_normalizer());
                let mut steps = own["normalizers"].as_array().into_iter().flatten().chain([&own]);
                let table =
                    steps.find(|step| step["type"] == "Precompiled").cloned().unwrap_or_default();
                [
                    table,
                    sequence(json!({"type": "WhitespaceSplit"}), spaces("always", true)),
                    spaces("always", true),
                ]
            }
            Self::Llama => [
                Value::Null,
                spaces(if settings.get_or("legacy", false)? { "always" } else { "first" }, false),
                json!({"type": "Sequence", "decoders": [
                    {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}, {"type": "Fuse"},
                    {"type": "Strip", "content": " ", "start": usize::from(adds_space != Some(false)), "stop": 0},
                ]}),
            ],
        };
        let mut model = stored.get_model().clone();
        match &mut model {
            ModelWrapper::WordPiece(pieces) => {
                (pieces.unk_token, pieces.continuing_subword_prefix) =
                    (unknown.into(), "##".into());
                pieces.max_input_chars_per_word = 100;
            }
            ModelWrapper::BPE(pairs) => {
                (pairs.dropout, pairs.unk_token, pairs.ignore_merges) = (None, None, false);
                (pairs.continuing_subword_prefix, pairs.end_of_word_suffix) = (None, None);
                (pairs.fuse_unk, pairs.byte_fallback) = (self == Self::Llama, self == Self::Llama);
            }
            _ => {}
        }
        let mut tokenizer = Tokenizer::new(model);
        tokenizer
            .with_normalizer(step::<NormalizerWrapper>(&normalizer)?)
            .map_err(Error::msg)?
            .with_pre_tokenizer(step::<PreTokenizerWrapper>(&splitter)?)
            .with_post_processor(stored.get_post_processor().cloned())
            .with_decoder(step::<DecoderWrapper>(&decoder)?);
        Ok(tokenizer)
    }

    /// The step that puts special tokens around a text, where the class has its own. `token` gives the text and the
    /// id of a key such as `cls_token`.
    pub fn post_processor(
        self,
        token: impl Fn(&str) -> Result<Value>,
    ) -> Result<Option<PostProcessorWrapper>> {
        let (kind, first, last) = match self {
            Self::Bert | Self::DistilBert => ("BertProcessing", "cls_token", "sep_token"),
            Self::MpNet | Self::Roberta => ("RobertaProcessing", "cls_token", "sep_token"),
            Self::XlmRoberta | Self::Camembert => ("RobertaProcessing", "bos_token", "eos_token"),
            _ => return Ok(None),
        };
        let mut keys = json!({"type": kind, "cls": token(first)?, "sep": token(last)?});
        if kind == "RobertaProcessing" {
            (keys["trim_offsets"], keys["add_prefix_space"]) = (false.into(), false.into());
        }
        step(&keys)
    }
}

/// Some steps can only be read from text.
pub fn step<T: DeserializeOwned>(description: &Value) -> Result<Option<T>> {
    serde_json::from_str(&description.to_string()).map_err(Error::msg)
}
