//! The special and added tokens of a folder, which four files may name.

use super::class::Class;
use crate::format::text::Settings;
use candle_core::{Error, Result};
use serde_json::{Map, Value};
use std::collections::BTreeMap;
use std::path::Path;
use tokenizers::{AddedToken, Tokenizer};

/// Tokens that the vocabulary lacks get their ids in this order.
const ROLES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

pub struct AddedTokens {
    /// By id.
    listed: BTreeMap<u32, AddedToken>,
    /// By a key such as `eos_token`.
    pub named: Vec<(String, AddedToken)>,
    extra: Vec<AddedToken>,
}

/// From a string, or an object with its `content`.
fn parsed(value: &Value, is_special: bool) -> Option<AddedToken> {
    let flag = |key: &str| value[key] == true;
    let token = AddedToken::from(
        value.as_str().or(value["content"].as_str())?,
        is_special || flag("special"),
    );
    let is_normalized = value["normalized"].as_bool().unwrap_or(!token.special);
    Some(
        token
            .single_word(flag("single_word"))
            .lstrip(flag("lstrip"))
            .rstrip(flag("rstrip"))
            .normalized(is_normalized),
    )
}

impl AddedTokens {
    /// As in transformers, an `added_tokens_decoder` among the `settings` replaces the older files.
    pub fn read(
        folder: &Path,
        settings: &Settings,
        class: Class,
        stored: &Tokenizer,
    ) -> Result<Self> {
        let decoder = settings.get::<BTreeMap<u32, Value>>("added_tokens_decoder")?;
        let older = |name| {
            if decoder.is_some() {
                Ok(Settings::default())
            } else {
                Settings::read(&folder.join(name))
            }
        };
        let (map, words) = (older("special_tokens_map.json")?, older("added_tokens.json")?);
        map.refuse(&["add_bos_token", "add_eos_token"])?;
        let mut keys: Map<_, _> = class.usual_tokens().as_object().cloned().unwrap_or_default();
        let mut extra = Vec::new();
        for file in [settings, &map] {
            keys.extend(
                file.values
                    .iter()
                    .filter(|(key, _)| key.ends_with("_token"))
                    .map(|(key, token)| (key.clone(), token.clone())),
            );
            let list = ["extra_special_tokens", "additional_special_tokens"]
                .into_iter()
                .find(|key| file.is_set(key));
            match list.map(|key| &file[key]) {
                Some(Value::Object(more)) => keys.extend(more.clone()),
                Some(Value::Array(more)) => {
                    extra.extend(more.iter().filter_map(|token| parsed(token, true)))
                }
                _ => {}
            }
        }
        let mut named = Vec::from_iter(
            keys.iter().filter_map(|(key, token)| Some((key.clone(), parsed(token, true)?))),
        );
        named.sort_by_key(|(key, _)| {
            ROLES.iter().position(|role| role == key).unwrap_or(ROLES.len())
        });
        let mut tokens = Self { listed: BTreeMap::new(), named, extra };
        for word in words.values.keys() {
            let is_special = tokens.special().any(|token| token.content == *word);
            tokens
                .listed
                .extend(words.get(word)?.map(|id| (id, AddedToken::from(word, is_special))));
        }
        match decoder {
            Some(all) => tokens
                .listed
                .extend(all.iter().filter_map(|(&id, token)| Some((id, parsed(token, false)?)))),
            None => tokens.listed.extend(stored.get_added_tokens_decoder()),
        }
        Ok(tokens)
    }

    fn special(&self) -> impl Iterator<Item = &AddedToken> {
        self.named.iter().map(|named| &named.1).chain(&self.extra)
    }

    /// The text of a key such as `eos_token`.
    pub fn text_of(&self, key: &str) -> Option<&str> {
        self.named.iter().find(|named| named.0 == key).map(|named| named.1.content.as_str())
    }

    pub fn add_to(&self, tokenizer: &mut Tokenizer, class: Class) -> Result<()> {
        let present = tokenizer.get_added_tokens_decoder();
        let is_named =
            |token: &AddedToken| self.named.iter().any(|named| named.1.content == token.content);
        let mut new = Vec::new();
        for token in self
            .listed
            .iter()
            .filter(|(id, token)| present.get(id) != Some(token))
            .map(|listed| listed.1)
        {
            new.push(token.clone().special(token.special || is_named(token)));
        }
        for token in self.special() {
            let is_there = present.values().chain(&new).any(|other| other.content == token.content);
            if class == Class::Qwen2 {
                new.push(AddedToken::from(&token.content, true));
            } else if !is_there {
                new.push(token.clone());
            }
        }
        tokenizer.add_tokens(new).map(drop).map_err(Error::msg)
    }
}
