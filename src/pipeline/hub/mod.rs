//! Downloads a model from the Hugging Face hub. The crate hf-hub would keep an error page in the cache as the file.

mod cache;
mod client;

use super::event::{Event, Listener, task};
use crate::error::{ensure, fail};
use crate::format::checkpoint::{CONFIG_FILE, WEIGHT_FILES, shards_in};
use crate::io::side_files;
use cache::{Cache, RemoteFile, is_hash};
use candle_core::Result;
use client::{Client, TOKEN_ADVICE, explained, header};
use reqwest::Url;
use serde_json::Value;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// Asked for by name where a mirror lists no files, in the model's folder and in each module's.
const USUAL_FILES: &str = "config.json generation_config.json tokenizer.json tokenizer_config.json \
    special_tokens_map.json added_tokens.json vocab.txt vocab.json merges.txt tokenizer.model chat_template.jinja \
    adapter_config.json modules.json config_sentence_transformers.json sentence_bert_config.json";

/// The folder of a model. A path that exists is returned as it is. Anything else is `owner/model` or
/// `owner/model@revision` on the Hugging Face hub, which is downloaded into the cache that Python's client shares.
///
/// # Errors
/// If the hub does not serve the model, and the cache does not hold it.
pub fn fetch(model: impl AsRef<Path>) -> Result<PathBuf> {
    fetch_with(model, |_| {})
}

/// As [`fetch`], with a callback for its progress.
pub fn fetch_with(model: impl AsRef<Path>, mut listener: impl FnMut(Event)) -> Result<PathBuf> {
    if model.as_ref().exists() {
        return Ok(model.as_ref().into());
    }
    let model = &*model.as_ref().to_string_lossy();
    let (id, revision) = model.split_once('@').unwrap_or((model, "main"));
    let (owner, name) = id.split_once('/').unwrap_or(("", id));
    let is_word = |part: &str| {
        part.starts_with(|first: char| first.is_ascii_alphanumeric())
            && part.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
    };
    ensure!(
        is_word(owner) && is_word(name) && is_relative(revision),
        "{model:?} does not exist: expected a folder, or a hub name like owner/model or owner/model@revision"
    );
    let cache = &Cache(client::cache_folder().join(format!("models--{owner}--{name}")));
    let cached = cache.commit_of(revision);
    if client::flag("HF_HUB_OFFLINE") {
        let Some(commit) = cached else {
            fail!(
                "{model:?} is no folder here and not in the hub's cache, and HF_HUB_OFFLINE is set"
            )
        };
        return Ok(cache.snapshot(&commit));
    }
    listener(Event::Note(&format!("fetching {model} from the hub")));
    // The hub counts requests over five minutes. That is worth a wait only if the cache cannot serve.
    let client = Client::new(Duration::from_secs(if cached.is_some() { 5 } else { 300 }))?;
    let commit =
        match (Repository { owner, name, client, cache }.download(revision, &mut listener), cached)
        {
            (Ok(commit), _) => commit,
            (Err(error), None) => {
                fail!("{model:?} is no folder here, and the hub did not serve it: {error}")
            }
            (Err(error), Some(commit)) => {
                listener(Event::Warning(&format!(
                    "the hub did not serve it ({error}), so the cached revision {commit} is used"
                )));
                commit
            }
        };
    Ok(cache.snapshot(&commit))
}

/// Whether a name from the user or the hub stays inside the folder that it is joined to.
fn is_relative(path: &str) -> bool {
    path.split('/').all(|part| !["", ".", ".."].contains(&part) && !part.contains(['\\', ':']))
}

/// Files by their names, with their hashes and sizes where the hub has told those.
type Listing = BTreeMap<String, Option<RemoteFile>>;

struct Repository<'a> {
    owner: &'a str,
    name: &'a str,
    client: Client,
    cache: &'a Cache,
}

impl Repository<'_> {
    fn api(&self, kind: &str, revision: &str) -> Url {
        self.client.url(["api", "models", self.owner, self.name, kind, revision])
    }

    fn file_url(&self, revision: &str, name: &str) -> Url {
        self.client
            .url([self.owner, self.name, "resolve", revision].into_iter().chain(name.split('/')))
    }

    /// Returns the revision's commit.
    fn download(&self, revision: &str, listener: Listener) -> Result<String> {
        let about = self.client.get(
            &self.api("revision", revision),
            || 0,
            |response| response.json().map_err(explained),
        );
        let about: Value = about.or_else(|error| {
            let config = self.client.head(&self.file_url(revision, CONFIG_FILE)).ok().flatten();
            config
                .and_then(|config| {
                    Some(serde_json::json!({"sha": header(&config, "x-repo-commit")?}))
                })
                .ok_or(error)
        })?;
        let Some(commit) = about["sha"].as_str().filter(|commit| is_hash(commit)) else {
            fail!("the hub named no commit")
        };
        let siblings = about["siblings"]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(|file| file["rfilename"].as_str());
        let listing = self
            .list(commit)
            .unwrap_or_else(|_| siblings.map(|name| (name.into(), None)).collect());
        let is_gated = about["gated"].is_string() || about["gated"] == true;
        match self.download_commit(commit, listing, listener) {
            Err(error) if is_gated && !error.to_string().contains(TOKEN_ADVICE) => {
                fail!("{error}: {TOKEN_ADVICE}")
            }
            Ok(()) if commit != revision => self.cache.set_commit(revision, commit),
            outcome => outcome,
        }?;
        Ok(commit.into())
    }

    fn download_commit(
        &self,
        commit: &str,
        mut listing: Listing,
        listener: Listener,
    ) -> Result<()> {
        let (is_listed, mut links) = (!listing.is_empty(), Vec::new());
        let mut obtain = |name: &str, listing: &Listing| {
            ensure!(is_relative(name), "the hub lists {name:?}: expected a file inside the model");
            let file = match listing.get(name) {
                Some(Some(file)) => Some(file.clone()),
                None if is_listed => None,
                _ => self.describe(commit, name)?,
            };
            let Some(file) = file else { return Ok(None) };
            let place = self.cache.snapshot(commit).join(name);
            if file.is_whole_at(&place) {
                return Ok(Some(place));
            }
            links.push((name.to_string(), file.hash.clone()));
            self.cache.download(&self.client, &self.file_url(commit, name), &file).map(Some)
        };
        let modules = obtain("modules.json", &listing)?
            .map(|list| side_files::module_folders(&list))
            .unwrap_or_default();
        if !is_listed {
            listing.extend(USUAL_FILES.split_whitespace().map(|name| (name.into(), None)));
            for module in &modules {
                listing.extend(
                    [CONFIG_FILE, "model.safetensors"]
                        .map(|name| (format!("{module}{name}"), None)),
                );
            }
        }
        let names =
            side_files::among(&Vec::from_iter(listing.keys().map(String::as_str)), &modules);
        let mut advance = task(listener, "fetching files", names.len() + 1);
        for name in names {
            obtain(name, &listing)?;
            advance(1);
        }
        let mut weights = WEIGHT_FILES
            .iter()
            .filter_map(|name| Some(obtain(name, &listing).transpose()?.map(|path| (name, path))));
        let Some((name, path)) = weights.next().transpose()? else {
            fail!("it has none of {}", WEIGHT_FILES.join(", "))
        };
        for shard in
            name.ends_with(".json").then(|| shards_in(&path)).transpose()?.into_iter().flatten()
        {
            ensure!(obtain(&shard, &listing)?.is_some(), "the hub has no {shard:?}");
        }
        advance(1);
        // The links come last, so that a run that failed leaves no snapshot with a file missing.
        links.iter().try_for_each(|(name, hash)| self.cache.link(commit, name, hash))
    }

    /// A file's hash and size, from the headers of its download.
    fn describe(&self, commit: &str, name: &str) -> Result<Option<RemoteFile>> {
        let Some(response) = self.client.head(&self.file_url(commit, name))? else {
            return Ok(None);
        };
        let own_size =
            header(&response, "content-length").filter(|_| response.status().is_success());
        let Some(size) =
            header(&response, "x-linked-size").or(own_size).and_then(|size| size.parse().ok())
        else {
            fail!("the hub gives no size for {name:?}")
        };
        let tag = header(&response, "x-linked-etag").or(header(&response, "etag"));
        let hash = tag
            .map(|tag| tag.trim_start_matches("W/").trim_matches('"'))
            .filter(|tag| is_hash(tag));
        Ok(Some(RemoteFile {
            hash: hash.map_or(format!("{commit}--{}", name.replace('/', "--")), String::from),
            size,
        }))
    }

    fn list(&self, commit: &str) -> Result<Listing> {
        let (mut files, mut url, mut query) =
            (Listing::new(), self.api("tree", commit), Some("recursive=true".to_string()));
        // Only the query of the next page is taken, so that the token goes to no other host.
        while query.is_some() && query.as_deref() != url.query() {
            url.set_query(query.as_deref());
            let entries: Vec<Value>;
            (query, entries) = self.client.get(
                &url,
                || 0,
                |response| Ok((next_query(&response), response.json().map_err(explained)?)),
            )?;
            for entry in entries.iter().filter(|entry| entry["type"] == "file") {
                // A gated model hides the hashes of its weights.
                let hash = entry["lfs"]["oid"]
                    .as_str()
                    .or(entry["oid"].as_str())
                    .filter(|hash| is_hash(hash));
                let file = hash
                    .zip(entry["size"].as_u64())
                    .map(|(hash, size)| RemoteFile { hash: hash.into(), size });
                files.insert(entry["path"].as_str().unwrap_or_default().into(), file);
            }
        }
        Ok(files)
    }
}

fn next_query(response: &reqwest::blocking::Response) -> Option<String> {
    let link = header(response, "link")?.split(',').find(|link| link.contains("rel=\"next\""))?;
    Url::parse(link.split(['<', '>']).nth(1)?).ok()?.query().map(String::from)
}
