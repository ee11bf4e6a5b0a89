//! Tells by their names which layers of any model stay dense unless the user asks.

use crate::io::StoredLayer;

/// Parts of names in the models of transformers and timm.
const EMBEDDINGS: [&str; 7] =
    ["embed", "_emb.", ".emb.", "wte", "wpe", ".shared.", "relative_attention_bias"];
const HEADS: [&str; 8] =
    ["lm_head", "cls.", "classifier", "pooler", "qa_outputs", "proj_out", "_head.", ".score."];
/// Inside a block, or in a model with no other layer, these name ordinary layers.
const OUTER_HEADS: [&str; 9] = [
    "head",
    "heads",
    "fc",
    "out",
    "output",
    "output_layer",
    "output_projection",
    "logits",
    "generator",
];

/// What the layer `name` is, among `all` layers, if it is not an ordinary one.
fn special_role(name: &str, all: &[&str]) -> Option<&'static str> {
    let (dotted, parts) = (format!(".{name}."), name.split('.').collect::<Vec<_>>());
    let has = |marks: &[&str]| marks.iter().any(|mark| dotted.contains(mark));
    // A gate is a router only beside experts: Llama's `gate_proj` and its like are not.
    let beside_experts = |at: usize| {
        let parent: String = parts[..at].iter().map(|part| format!("{part}.")).collect();
        all.iter().any(|other| {
            other
                .strip_prefix(&parent)
                .is_some_and(|rest| rest.split('.').next() == Some("experts"))
        })
    };
    let is_router = |(at, part): (usize, &&str)| {
        part.contains("router")
            || part.ends_with("expert_gate")
            || ["gate", "gating"].contains(part) && beside_experts(at)
    };
    if parts.iter().enumerate().any(is_router) {
        Some("a router")
    } else if has(&EMBEDDINGS) {
        Some("an embedding")
    } else {
        (has(&HEADS) || name == "head").then_some("a head")
    }
}

/// For each name, why it stays dense, if it does.
pub(super) fn roles(names: &[&str]) -> Vec<Option<&'static str>> {
    let is_outer_head = |name: &str| {
        let is_index = |part: &&str| part.parse::<u64>().is_ok();
        let outer: Vec<_> = name.split('.').take_while(|part| !is_index(part)).collect();
        outer.iter().any(|part| OUTER_HEADS.contains(part))
            && name.split('.').skip(outer.len()).all(|part| is_index(&part))
    };
    let special: Vec<_> = names.iter().map(|name| special_role(name, names)).collect();
    let has_body =
        names.iter().zip(&special).any(|(name, role)| role.is_none() && !is_outer_head(name));
    let role = |(name, role): (&&str, Option<_>)| {
        role.or((has_body && is_outer_head(name)).then_some("a head"))
    };
    names.iter().zip(special).map(role).collect()
}

/// Why a convolution stays dense, if it does.
pub(super) fn of_convolution(layer: &StoredLayer) -> Option<&'static str> {
    // The weight of a transposed one has its inputs first, which only its name can tell.
    const TRANSPOSED: [&str; 5] = ["transpos", "convtr", "deconv", "upconv", "upscal"];
    let (shape, name) = (layer.kernel_shape()?, layer.name().to_lowercase());
    if TRANSPOSED.iter().any(|mark| name.contains(mark)) {
        return Some("a transposed convolution");
    }
    // Each of the few weights that see an image's colours matters.
    (shape[1] <= 4).then_some("a convolution of few channels")
}
