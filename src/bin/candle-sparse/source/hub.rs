//! Downloads a model into the cache that Python's hub client shares. The crate hf-hub would keep an
//! error page there as the file.
//!
//! ```text
//! models--OWNER--NAME/  blobs/HASH    snapshots/COMMIT/PATH -> a blob    refs/REVISION, with a commit
//! ```

use anyhow::{Context, Result, anyhow, bail, ensure};
use candle_sparse::tuning::{WEIGHT_FILES, is_companion, shards_in};
use reqwest::blocking::{Client, Response};
use reqwest::{StatusCode, Url};
use serde_json::Value;
use std::collections::BTreeMap;
use std::fs;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

const TRIES: u32 = 3;

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn home() -> PathBuf {
    let caches = || {
        variable("XDG_CACHE_HOME")
            .map_or(std::env::home_dir().unwrap_or_default().join(".cache"), PathBuf::from)
    };
    variable("HF_HOME").map_or_else(|| caches().join("huggingface"), PathBuf::from)
}

/// Whether a name from the user or the hub stays inside the folder that it is joined to.
fn is_relative(path: &str) -> bool {
    path.split('/').all(|part| !["", ".", ".."].contains(&part) && !part.contains(['\\', ':']))
}

fn is_hash(text: &str) -> bool {
    text.len() >= 40 && text.chars().all(|digit| digit.is_ascii_hexdigit())
}

struct Repository<'a> {
    owner: &'a str,
    name: &'a str,
    revision: &'a str,
    cache: PathBuf,
}

/// `model` is `owner/name`, or `owner/name@revision` for a branch, a tag or a commit.
pub fn fetch(model: &str) -> Result<PathBuf> {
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
    let cache = variable("HF_HUB_CACHE")
        .or(variable("HUGGINGFACE_HUB_CACHE"))
        .map_or(home().join("hub"), PathBuf::from);
    let repository =
        Repository { owner, name, revision, cache: cache.join(format!("models--{owner}--{name}")) };
    if variable("HF_HUB_OFFLINE")
        .is_some_and(|flag| ["1", "on", "true", "yes"].contains(&&*flag.to_lowercase()))
    {
        return repository.cached().map(|found| found.1).with_context(|| {
            format!(
                "{model:?} is no folder here and not in the hub's cache, and HF_HUB_OFFLINE is set"
            )
        });
    }
    eprintln!("fetching {model} from the hub");
    repository.download(&Hub::new()?).or_else(|error| {
        let Some((commit, folder)) = repository.cached() else {
            return Err(
                error.context(format!("{model:?} is no folder here, and the hub did not serve it"))
            );
        };
        let cause = format!("{error:#}");
        eprintln!(
            "warning: the hub did not serve it ({}), so the cached revision {commit} is used",
            cause.escape_debug()
        );
        Ok(folder)
    })
}

struct RemoteFile {
    hash: String,
    size: u64,
}

impl Repository<'_> {
    /// The commit, and its folder.
    fn cached(&self) -> Option<(String, PathBuf)> {
        let named = fs::read_to_string(self.cache.join("refs").join(self.revision));
        let commit = named.as_deref().unwrap_or(self.revision).trim().to_string();
        let folder = self.cache.join("snapshots").join(&commit);
        (is_hash(&commit) && folder.is_dir()).then_some((commit, folder))
    }

    fn download(&self, hub: &Hub) -> Result<PathBuf> {
        let about = hub.url(["api", "models", self.owner, self.name, "revision", self.revision]);
        let about: Value = hub.get(&about, |response| Ok(response.json()?))?;
        let commit = about["sha"]
            .as_str()
            .filter(|commit| is_hash(commit))
            .context("the hub named no commit")?;
        let (files, folder) = (self.list(hub, commit)?, self.cache.join("snapshots").join(commit));
        let mut links = Vec::new();
        let mut obtain = |name: &str| -> Result<PathBuf> {
            let file = files.get(name).with_context(|| format!("the hub lists no {name:?}"))?;
            let (place, blob) = (folder.join(name), self.cache.join("blobs").join(&file.hash));
            let is_whole =
                |path: &Path| path.metadata().is_ok_and(|found| found.len() == file.size);
            if is_whole(&place) {
                return Ok(place);
            }
            if !is_whole(&blob) {
                let url = hub.url(
                    [self.owner, self.name, "resolve", commit].into_iter().chain(name.split('/')),
                );
                hub.get(&url, |response| store(response, file.size, &blob))?;
            }
            links.push((name.to_string(), &file.hash));
            Ok(blob)
        };
        let weights = WEIGHT_FILES.into_iter().find(|name| files.contains_key(*name));
        let weights =
            weights.with_context(|| format!("it has none of {}", WEIGHT_FILES.join(", ")))?;
        files
            .keys()
            .filter(|name| is_companion(name))
            .try_for_each(|name| obtain(name).map(drop))?;
        let path = obtain(weights)?;
        if weights.ends_with(".json") {
            shards_in(&path)?.iter().try_for_each(|shard| obtain(shard).map(drop))?;
        }
        // Only now, so that a run that failed leaves no snapshot with a file missing.
        links.into_iter().try_for_each(|(name, hash)| link(&folder, &name, hash))?;
        if commit != self.revision {
            store(
                commit.as_bytes(),
                commit.len() as u64,
                &self.cache.join("refs").join(self.revision),
            )?;
        }
        Ok(folder)
    }

    fn list(&self, hub: &Hub, commit: &str) -> Result<BTreeMap<String, RemoteFile>> {
        let mut first = hub.url(["api", "models", self.owner, self.name, "tree", commit]);
        first.set_query(Some("recursive=true"));
        let (mut files, mut page) = (BTreeMap::new(), Some(first));
        while let Some(url) = page {
            let (next, entries): (_, Vec<Value>) =
                hub.get(&url, |response| Ok((next_page(&response), response.json()?)))?;
            for entry in entries.iter().filter(|entry| entry["type"] == "file") {
                let hash = entry["lfs"]["oid"]
                    .as_str()
                    .or(entry["oid"].as_str())
                    .filter(|hash| is_hash(hash));
                let path = entry["path"].as_str().filter(|path| is_relative(path));
                let (Some(path), Some(hash), Some(size)) = (path, hash, entry["size"].as_u64())
                else {
                    bail!(
                        "the hub lists {entry}: expected a file inside the model, with its hash and size"
                    )
                };
                files.insert(path.into(), RemoteFile { hash: hash.into(), size });
            }
            // Only the query is taken, so that the token goes to no other host.
            page = next.filter(|next| next.query() != url.query()).map(|next| {
                let mut url = url.clone();
                url.set_query(next.query());
                url
            });
        }
        Ok(files)
    }
}

fn next_page(response: &Response) -> Option<Url> {
    let links = response.headers().get("link")?.to_str().ok()?;
    let link = links.split(',').find(|link| link.contains("rel=\"next\""))?;
    link.split(['<', '>']).nth(1)?.parse().ok()
}

/// The file appears only if `source` has exactly `size` bytes.
fn store(source: impl Read, size: u64, path: &Path) -> Result<()> {
    let folder = path.parent().context("a file in the cache has a folder")?;
    fs::create_dir_all(folder).with_context(|| format!("{folder:?}"))?;
    let mut file = tempfile::Builder::new()
        .suffix(".incomplete")
        .make_in(folder, |name| fs::File::create_new(name))?;
    let got = std::io::copy(&mut source.take(size.saturating_add(1)), &mut file)?;
    ensure!(
        got == size,
        "{} bytes: expected {size}",
        if got > size { "more".into() } else { got.to_string() }
    );
    file.flush().and_then(|()| file.as_file().sync_all())?;
    Ok(file.persist(path).map(drop)?)
}

fn link(snapshot: &Path, name: &str, hash: &str) -> Result<()> {
    let place = snapshot.join(name);
    let folder = place.parent().context("a file in the cache has a folder")?;
    let blob = Path::new(&"../".repeat(name.split('/').count() + 1)).join("blobs").join(hash);
    #[cfg(unix)]
    let make = |at: &Path| std::os::unix::fs::symlink(&blob, at);
    #[cfg(not(unix))]
    let make = |at: &Path| fs::hard_link(folder.join(&blob), at);
    fs::create_dir_all(folder).with_context(|| format!("{folder:?}"))?;
    Ok(tempfile::Builder::new()
        .make_in(folder, make)?
        .persist(&place)
        .map_err(|failure| failure.error)?)
}

struct Hub {
    client: Client,
    endpoint: Url,
    token: Option<String>,
}

impl Hub {
    fn new() -> Result<Self> {
        let limit = variable("HF_HUB_DOWNLOAD_TIMEOUT").unwrap_or("15".into());
        let seconds: u32 = limit.parse().with_context(|| {
            format!("HF_HUB_DOWNLOAD_TIMEOUT is {limit:?}: expected whole seconds")
        })?;
        // This client's limit is on the wait for an answer and on each read, not on a whole download.
        let client = Client::builder()
            .user_agent(concat!("candle-sparse/", env!("CARGO_PKG_VERSION")))
            .timeout(Duration::from_secs(seconds.into()));
        let address = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        let endpoint = Url::parse(&address).ok().filter(|url| !url.cannot_be_a_base());
        let saved = || {
            fs::read_to_string(
                variable("HF_TOKEN_PATH").map_or(home().join("token"), PathBuf::from),
            )
            .ok()
        };
        Ok(Self {
            client: client.build()?,
            endpoint: endpoint
                .with_context(|| format!("HF_ENDPOINT is {address:?}: expected a URL"))?,
            token: variable("HF_TOKEN")
                .or_else(saved)
                .map(|token| token.trim().to_string())
                .filter(|token| !token.is_empty()),
        })
    }

    fn url<'a>(&self, parts: impl IntoIterator<Item = &'a str>) -> Url {
        let mut url = self.endpoint.clone();
        url.path_segments_mut().expect("the endpoint was checked").pop_if_empty().extend(parts);
        url
    }

    /// Gives `read` a good answer, and tries again after a failure that may pass.
    fn get<T>(&self, url: &Url, read: impl Fn(Response) -> Result<T>) -> Result<T> {
        let mut attempt = 0;
        loop {
            let request = self.client.get(url.clone());
            let request =
                self.token.iter().fold(request, |request, token| request.bearer_auth(token));
            let (outcome, may_pass) = match request
                .send()
                .map(|response| (response.status(), response))
            {
                Ok((StatusCode::OK, response)) => (read(response), true),
                Ok((status @ (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN), _)) => (
                    Err(anyhow!(
                        "HTTP {status}: check the name, and set HF_TOKEN for a private or gated model"
                    )),
                    false,
                ),
                Ok((status, _)) => (
                    Err(anyhow!("HTTP {status}")),
                    status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS,
                ),
                Err(error) => (Err(error.without_url().into()), true),
            };
            attempt += 1;
            if outcome.is_ok() || !may_pass || attempt == TRIES {
                return outcome.with_context(|| url.path().to_string());
            }
            std::thread::sleep(Duration::from_millis(250 << attempt));
        }
    }
}
