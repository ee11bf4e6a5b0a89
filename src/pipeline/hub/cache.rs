//! One model's folder in the cache that Python's hub client shares.
//!
//! ```text
//! models--OWNER--NAME/  blobs/HASH    snapshots/COMMIT/PATH -> a blob    refs/REVISION, with a commit
//! ```

use super::client::{Client, explained, header};
use crate::error::{ensure, fail};
use crate::io::files::{Draft, at, parent_of};
use candle_core::Result;
use reqwest::blocking::Response;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

pub struct Cache(pub PathBuf);

#[derive(Clone)]
pub struct RemoteFile {
    /// The name of its blob.
    pub hash: String,
    pub size: u64,
}

impl RemoteFile {
    pub fn is_whole_at(&self, path: &Path) -> bool {
        path.metadata().is_ok_and(|found| found.len() == self.size)
    }
}

pub fn is_hash(text: &str) -> bool {
    text.len() >= 40 && text.chars().all(|digit| digit.is_ascii_hexdigit())
}

fn with_folder(path: PathBuf) -> Result<PathBuf> {
    fs::create_dir_all(parent_of(&path)).map_err(at(&path))?;
    Ok(path)
}

impl Cache {
    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.0.join("snapshots").join(commit)
    }

    /// The commit of a revision that is in the cache.
    pub fn commit_of(&self, revision: &str) -> Option<String> {
        let named = fs::read_to_string(self.0.join("refs").join(revision));
        let commit = named.as_deref().unwrap_or(revision).trim();
        (is_hash(commit) && self.snapshot(commit).is_dir()).then(|| commit.into())
    }

    pub fn set_commit(&self, revision: &str, commit: &str) -> Result<()> {
        let path = with_folder(self.0.join("refs").join(revision))?;
        Draft::write(&path, |file| Ok(file.write_all(commit.as_bytes())?))?.publish()
    }

    /// Downloads a file's blob, or the part that an earlier run did not get.
    pub fn download(
        &self,
        client: &Client,
        url: &reqwest::Url,
        file: &RemoteFile,
    ) -> Result<PathBuf> {
        let blob = with_folder(self.0.join("blobs").join(&file.hash))?;
        let lock = with_folder(
            parent_of(&self.0)
                .join(".locks")
                .join(self.0.file_name().unwrap_or_default())
                .join(format!("{}.lock", file.hash)),
        )?;
        let _lock =
            File::create(&lock).and_then(|own| own.lock().map(|()| own)).map_err(at(&lock))?;
        if !file.is_whole_at(&blob) {
            let path = blob.with_added_extension("incomplete");
            let part = File::options().create(true).append(true).open(&path).map_err(at(&path))?;
            let held = || part.metadata().map_or(0, |found| found.len()) % file.size.max(1);
            client.get(url, held, |response| append(response, &part, held(), file.size))?;
            part.sync_all().and_then(|()| fs::rename(&path, &blob)).map_err(at(&path))?;
        }
        Ok(blob)
    }

    pub fn link(&self, commit: &str, name: &str, hash: &str) -> Result<()> {
        let place = with_folder(self.snapshot(commit).join(name))?;
        let blob = Path::new(&"../".repeat(name.split('/').count() + 1)).join("blobs").join(hash);
        #[cfg(unix)]
        let make = |at: &Path| std::os::unix::fs::symlink(&blob, at);
        #[cfg(not(unix))]
        let make = |at: &Path| fs::hard_link(parent_of(&place).join(&blob), at);
        let link = tempfile::Builder::new().make_in(parent_of(&place), make).map_err(at(&place))?;
        link.persist(&place).map_err(at(&place))
    }
}

/// Completes a `part` that holds the first bytes of a file. It keeps what a broken answer brought, but nothing of
/// one of another length, which may be an error page.
fn append(response: Response, mut part: &File, held: u64, size: u64) -> Result<()> {
    let first = match header(&response, "content-range") {
        None => 0,
        Some(range) if range.starts_with(&format!("bytes {held}-")) => held,
        Some(range) => fail!("the range {range:?}: expected one from byte {held}"),
    };
    let (wanted, stated) = (size - first, response.content_length());
    ensure!(
        stated.is_none_or(|stated| stated == wanted),
        "{} bytes: expected {wanted}",
        stated.unwrap_or(0)
    );
    part.set_len(first)?;
    let got = std::io::copy(&mut response.take(wanted.saturating_add(1)), &mut part)
        .map_err(explained)?;
    if got != wanted {
        part.set_len(first)?;
        fail!(
            "{} bytes: expected {wanted}",
            if got > wanted { "more".into() } else { got.to_string() }
        );
    }
    Ok(())
}
