//! How well an encoder retrieves, by labels or beside another model. Texts are compared by their cosine.

use crate::lines::Lines;
use crate::output::Report;
use anyhow::{Result, bail, ensure};
use candle_core::{Device, Tensor};
use candle_sparse::models::Embedder;
use serde_json::json;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

const DEPTH: usize = 10;
/// How many similarities exist at once.
const MOST_PAIRS: usize = 1 << 24;

/// Vectors of length one, and how many texts were cut.
fn directions(embedder: &Embedder, texts: &[String]) -> Result<(Tensor, usize)> {
    let (mut progress, mut parts, mut cut) =
        (crate::output::Progress::new("embedding texts", texts.len()), Vec::new(), 0);
    for block in texts.chunks(512) {
        let (vectors, more) =
            embedder.embed_and_count_cuts(&Vec::from_iter(block.iter().map(String::as_str)))?;
        parts.push(
            vectors
                .broadcast_div(&vectors.sqr()?.sum_keepdim(1)?.sqrt()?.maximum(1e-12)?)?
                .to_device(&Device::Cpu)?,
        );
        cut += more;
        progress.advance(block.len());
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
    for (line, number) in Lines::all(path)?.iter().zip(1..) {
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
            _ => bail!(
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

pub fn by_labels(
    load: impl FnOnce() -> Result<Embedder>,
    [documents, queries, relevant]: [&Path; 3],
) -> Result<Report> {
    let (documents, queries) = (Lines::all(documents)?, Lines::all(queries)?);
    let (relevant, embedder) = (judgements(relevant, queries.len(), documents.len())?, load()?);
    let embedder = embedder.with_prompt_name("document")?;
    let (documents, cut) = directions(&embedder, &documents)?;
    let (queries, more) = directions(&embedder.with_prompt_name("query")?, &queries)?;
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
    Ok(Report {
        text: format!(
            "ndcg {ndcg:.2} and recall {recall:.2}, at {DEPTH}, over {count} queries. {} texts were cut",
            cut + more
        ),
        json: json!({"ndcg": ndcg, "recall": recall, "queries": count, "documents": documents.dim(0)?, "cut": cut + more}),
    })
}

pub fn neighbours(embedder: &Embedder, texts: &[String]) -> Result<Vec<Vec<usize>>> {
    directions(embedder, texts).and_then(|(vectors, _)| nearest(&vectors, &vectors, true))
}

/// The share of each list's items that the other list in its place has too.
pub fn share_staying(own: &[Vec<usize>], other: &[Vec<usize>]) -> f64 {
    let staying = own
        .iter()
        .zip(other)
        .map(|(own, other)| own.iter().filter(|item| other.contains(item)).count());
    staying.sum::<usize>() as f64 / own.iter().map(Vec::len).sum::<usize>().max(1) as f64
}

/// The share of each text's nearest neighbours under one model that are among those under the other.
pub fn agreement(models: [Embedder; 2], path: &Path) -> Result<Report> {
    let mut texts = Lines::all(path)?;
    texts.retain(|text| !text.trim().is_empty());
    // With fewer, every text is every other's neighbour.
    ensure!(
        texts.len() > DEPTH + 1,
        "{path:?} has {} texts: expected at least {}, one a line",
        texts.len(),
        DEPTH + 2
    );
    let (agreement, count) = (
        share_staying(&neighbours(&models[0], &texts)?, &neighbours(&models[1], &texts)?),
        texts.len(),
    );
    Ok(Report {
        text: format!(
            "agreement {agreement:.3} on the {DEPTH} nearest neighbours of {count} texts"
        ),
        json: json!({"agreement": agreement, "texts": count}),
    })
}
