//! The `config.json` of a checkpoint that we write.

use crate::Pattern;
use crate::format::checkpoint::WEIGHTS_KEY;
use serde_json::{Map, Value, json};
use std::collections::{BTreeMap, BTreeSet};

pub const HEAD: &str = "lm_head";
/// transformers would fill compressed layers with random weights. It stops at this, and prints it.
const ADVICE: &str = "these weights are compressed by candle-sparse: \
    run `candle-sparse convert THIS_FOLDER NEW_FOLDER --dense`, and load the new folder";

/// A layer that was written compressed.
pub struct Compressed {
    /// FP8 cannot skip inputs.
    pub is_fp8: bool,
    pub pattern: Pattern,
    pub elements: usize,
    pub nnz: usize,
}

/// A config, less the keys that say how its weights are stored.
pub fn without_storage(mut config: Map<String, Value>) -> Map<String, Value> {
    config.retain(|key, _| {
        !["quantization_config", "compression_config", WEIGHTS_KEY].contains(&key.as_str())
    });
    config
}

/// The source's `config`, saying how the `compressed` ones of its `layers` are stored.
pub fn updated(
    config: Map<String, Value>,
    layers: &[&str],
    compressed: &BTreeMap<String, Compressed>,
    version: usize,
) -> Value {
    let mut config = without_storage(config);
    if compressed.is_empty() && version == 1 {
        return config.into();
    }
    if compressed.contains_key(HEAD) {
        config.insert("tie_word_embeddings".into(), false.into());
    }
    let entry = match version {
        1 => bitmask_entry(layers, compressed),
        _ => json!({"quant_method": "candle-sparse", "version": version}),
    };
    config.insert("quantization_config".into(), entry);
    config.insert(WEIGHTS_KEY.into(), ADVICE.into());
    config.into()
}

/// What compressed-tensors looks for.
fn bitmask_entry(layers: &[&str], compressed: &BTreeMap<String, Compressed>) -> Value {
    let names = layers.iter().copied().chain([HEAD]);
    let ignore: BTreeSet<_> = names.filter(|name| !compressed.contains_key(*name)).collect();
    let sum =
        |count: fn(&Compressed) -> usize| compressed.values().map(count).sum::<usize>() as f64;
    let is_two_four = compressed
        .values()
        .all(|layer| Pattern::n_of_m(2, 4).is_ok_and(|own| own == layer.pattern));
    let sparsity_config = json!({
        "format": "sparse-bitmask",
        "global_sparsity": 1.0 - sum(|layer| layer.nnz) / sum(|layer| layer.elements),
        "ignore": ignore,
        "registry_requires_subclass": false,
        "sparsity_structure": if is_two_four { "2:4" } else { "unstructured" },
        "targets": ["Linear"],
    });
    json!({"quant_method": "compressed-tensors", "sparsity_config": sparsity_config, "transform_config": {}, "version": "0.14.0"})
}
