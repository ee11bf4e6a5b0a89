//! From the names that a user types to a model's folder, its tokenizer and a device.

use anyhow::{Context, Result, anyhow, bail, ensure};
use candle_core::{DType, Device};
use std::path::{Path, PathBuf};
use std::time::Duration;
use tokenizers::Tokenizer;

/// The client that hf-hub builds for itself would wait for ever on a silent connection.
fn hub() -> Result<hf_hub::HFClientSync> {
    let limit = std::env::var("HF_HUB_DOWNLOAD_TIMEOUT").unwrap_or_else(|_| "15".into());
    let seconds: u32 = limit
        .parse()
        .with_context(|| format!("HF_HUB_DOWNLOAD_TIMEOUT is {limit:?}: expected whole seconds"))?;
    let client = reqwest::Client::builder()
        .user_agent(concat!("candle-sparse/", env!("CARGO_PKG_VERSION")))
        .read_timeout(Duration::from_secs(seconds.into()))
        .build()?;
    Ok(hf_hub::HFClient::builder().client(client).build_sync()?)
}

/// A path that exists is taken as it is. Anything else is a name on the Hugging Face hub, which is
/// downloaded into the hub's cache.
pub fn locate(model: &str) -> Result<PathBuf> {
    if Path::new(model).exists() {
        return Ok(model.into());
    }
    let is_word = |part: &str| {
        part.starts_with(|first: char| first.is_ascii_alphanumeric())
            && part.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
    };
    let (owner, name) = hf_hub::split_id(model);
    ensure!(
        is_word(owner) && is_word(name),
        "{model:?} does not exist: expected a folder, or a hub name like owner/model"
    );
    let repository = hub()?.model(owner, name);
    let patterns =
        ["model*.safetensors", "*.json", "*.jinja", "merges.txt", "vocab.txt", "tokenizer.model"];
    let fetch = |from_cache: bool| {
        let download =
            repository.snapshot_download().allow_patterns(patterns.map(String::from).to_vec());
        download.local_files_only(from_cache).send()
    };
    let is_set = |flag: String| ["1", "on", "true", "yes"].contains(&&*flag.to_lowercase());
    if std::env::var("HF_HUB_OFFLINE").is_ok_and(is_set) {
        return fetch(true).with_context(|| {
            format!(
                "{model:?} is no folder here and not in the hub's cache, and HF_HUB_OFFLINE is set"
            )
        });
    }
    eprintln!("fetching {model} from the hub");
    // The client does not turn to its cache when the hub is down.
    let found = fetch(false).or_else(|error| fetch(true).map_err(|_| error));
    found.with_context(|| format!("{model:?} is no folder here, and the hub did not serve it"))
}

/// The model's tokenizer, set to neither cut nor pad a text.
pub fn tokenizer(folder: &Path) -> Result<Tokenizer> {
    let path = folder.join("tokenizer.json");
    let named = |error| anyhow!("{path:?}: {error}");
    let text = std::fs::read_to_string(&path).map_err(|error| named(error.into()))?;
    let mut tokenizer: Tokenizer = text.trim_start_matches('\u{feff}').parse().map_err(named)?;
    tokenizer.with_padding(None).with_truncation(None).map_err(named)?;
    Ok(tokenizer)
}

pub fn encode(tokenizer: &Tokenizer, text: &str, with_special_tokens: bool) -> Result<Vec<u32>> {
    let encoding = tokenizer.encode_fast(text, with_special_tokens).map_err(anyhow::Error::msg)?;
    Ok(encoding.get_ids().to_vec())
}

/// `cpu`, `cuda`, `cuda:N`, or `auto` for the first GPU if this build can use one.
pub fn device(name: &str) -> Result<Device> {
    let name = name.to_ascii_lowercase();
    let ordinal = match (name.as_str(), name.strip_prefix("cuda:").map(str::parse)) {
        ("cpu", _) => return Ok(Device::Cpu),
        ("auto", _) => {
            return Ok(Device::cuda_if_available(0).unwrap_or_else(|error| {
                let cause = error.to_string();
                eprintln!(
                    "using the CPU, since CUDA did not start: {}",
                    cause.lines().next().unwrap_or("")
                );
                Device::Cpu
            }));
        }
        ("cuda", _) => 0,
        (_, Some(Ok(ordinal))) => ordinal,
        _ => bail!("device {name:?}: expected auto, cpu, cuda or cuda:N"),
    };
    ensure!(
        cfg!(feature = "cuda"),
        "device {name:?}: expected cpu, or a build with `--features cuda`"
    );
    Ok(Device::new_cuda(ordinal)?)
}

/// The type of the activations. On the CPU, sparse layers keep 16-bit weights in 16 bits all the same.
pub fn fastest_dtype(device: &Device) -> DType {
    if device.is_cpu() { DType::F32 } else { DType::BF16 }
}
