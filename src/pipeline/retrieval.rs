//! How well an embedder finds the relevant documents. Texts are compared by their cosine.

use super::event::{Listener, task};
use super::lines::Lines;
use super::macros::results;
use crate::error::{ensure, fail};
use crate::models::Embedder;
use candle_core::{Device, Result, Tensor};
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

pub(super) const DEPTH: usize = 10;
/// How many similarities exist at once.
const MOST_PAIRS: usize = 1 << 24;

results! {
    /// How well the ten nearest documents answer each query.
    pub struct Retrieval {
        /// The normalised discounted cumulative gain, from 0 to 100.
        ndcg: f64,
        /// The percentage of the relevant documents that were found.
        recall: f64,
        /// The queries that have a relevant document.
        queries: usize,
        /// All documents.
        documents: usize,
        /// The texts that were longer than the model's limit.
        cut: usize,
    }
}

/// Vectors of length one, and how many texts were cut.
fn directions(
    embedder: &Embedder,
    texts: &[impl AsRef<str>],
    listener: Listener,
) -> Result<(Tensor, usize)> {
    let (mut advance, mut parts, mut cut) =
        (task(listener, "embedding texts", texts.len()), Vec::new(), 0);
    for block in texts.chunks(512) {
        let (vectors, more) =
            embedder.embed_and_count_cuts(&Vec::from_iter(block.iter().map(AsRef::as_ref)))?;
        parts.push(
            vectors
                .broadcast_div(&vectors.sqr()?.sum_keepdim(1)?.sqrt()?.maximum(1e-12)?)?
                .to_device(&Device::Cpu)?,
        );
        cut += more;
        advance(block.len());
    }
    Ok((Tensor::cat(&parts, 0)?, cut))
}

/// For each query its nearest documents, the nearest first. Among themselves, no text is its own neighbour.
fn nearest(
    queries: &Tensor,
    documents: &Tensor,
    among_themselves: bool,
) -> Result<Vec<Vec<usize>>> {
    let (count, step, mut all) =
        (queries.dim(0)?, (MOST_PAIRS / documents.dim(0)?).max(1), Vec::new());
    for first in (0..count).step_by(step) {
        for scores in queries
            .narrow(0, first, step.min(count - first))?
            .matmul(&documents.t()?)?
            .to_vec2::<f32>()?
        {
            let mut best: Vec<usize> = Vec::new();
            for at in (0..scores.len()).filter(|&at| !among_themselves || at != all.len()) {
                if best.len() < DEPTH || scores[at] > scores[best[DEPTH - 1]] {
                    best.insert(best.partition_point(|&other| scores[other] >= scores[at]), at);
                    best.truncate(DEPTH);
                }
            }
            all.push(best);
        }
    }
    Ok(all)
}

/// Each query's relevant documents, counted from 0.
fn judgements(
    path: &Path,
    queries: usize,
    documents: usize,
) -> Result<BTreeMap<usize, BTreeSet<usize>>> {
    let mut relevant = BTreeMap::<_, BTreeSet<_>>::new();
    for (line, number) in Lines::open(path)?.zip(1..) {
        let line = line?;
        let fields = line
            .split(|letter: char| letter.is_whitespace() || ",;".contains(letter))
            .filter(|field| !field.is_empty());
        let numbers: Vec<_> =
            fields.map(|field| field.trim_matches('"').parse::<usize>().ok()).collect();
        match numbers[..] {
            [] => {}
            // The names of the two columns.
            [None, None]
                if relevant.is_empty() && line.trim_start_matches('"').starts_with(['q', 'Q']) => {}
            [Some(query), Some(document)]
                if (1..=queries).contains(&query) && (1..=documents).contains(&document) =>
            {
                relevant.entry(query - 1).or_default().insert(document - 1);
            }
            _ => fail!(
                "{path:?}, line {number}: expected a query's line from 1 to {queries}, and a document's from 1 to {documents}"
            ),
        }
    }
    ensure!(
        !relevant.is_empty(),
        "{path:?} has no pair: expected a query's line and a document's on each line"
    );
    Ok(relevant)
}

pub(super) fn score(
    embedder: Embedder,
    [documents, queries, relevant]: [&Path; 3],
    listener: Listener,
) -> Result<Retrieval> {
    let all = |path| Lines::open(path)?.collect::<Result<Vec<_>>>();
    let (documents, queries) = (all(documents)?, all(queries)?);
    let (relevant, embedder) = (
        judgements(relevant, queries.len(), documents.len())?,
        embedder.with_prompt_name("document")?,
    );
    let (documents, cut) = directions(&embedder, &documents, listener)?;
    let (queries, more) = directions(&embedder.with_prompt_name("query")?, &queries, listener)?;
    let (found, gain) =
        (nearest(&queries, &documents, false)?, |rank: usize| 1.0 / (rank as f64 + 2.0).log2());
    let (mut ndcg, mut recall, count) = (0.0, 0.0, relevant.len());
    for (&query, wanted) in &relevant {
        let hits =
            || found[query].iter().enumerate().filter(|(_, document)| wanted.contains(document));
        let ideal: f64 = (0..wanted.len().min(DEPTH)).map(gain).sum();
        ndcg += 100.0 * hits().map(|(rank, _)| gain(rank)).sum::<f64>() / ideal / count as f64;
        recall += 100.0 * hits().count() as f64 / wanted.len() as f64 / count as f64;
    }
    Ok(Retrieval { ndcg, recall, queries: count, documents: documents.dim(0)?, cut: cut + more })
}

/// Each text's nearest neighbours among the others.
pub(super) fn neighbours(
    embedder: &Embedder,
    texts: &[&str],
    listener: Listener,
) -> Result<Vec<Vec<u32>>> {
    let vectors = directions(embedder, texts, listener)?.0;
    Ok(nearest(&vectors, &vectors, true)?
        .into_iter()
        .map(|own| own.into_iter().map(|at| at as u32).collect())
        .collect())
}
