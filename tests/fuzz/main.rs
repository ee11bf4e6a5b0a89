//! libFuzzer's targets, one for each parser of ours. `tests/fuzz/run` builds and runs them.
//!
//! An input may be refused. One that is accepted must give something that works.
#![no_main]

use candle_core::{DType, Device, Module, Result, Tensor};
use candle_nn::var_builder::Shard;
use candle_sparse::io::{Arrays, Checkpoint};
use candle_sparse::models::{Config, Embedder, Llama, Ranker, Sampler};
use candle_sparse::{Pattern, Precision, SparseActivations, SparseMatrix};
use safetensors::{Dtype, tensor::TensorView};
use std::path::PathBuf;
use std::sync::LazyLock;

const CPU: &Device = &Device::Cpu;

type Target = fn(&[u8]) -> Result<()>;

static TARGET: LazyLock<Target> =
    LazyLock::new(|| match std::env::var("FUZZ_TARGET").unwrap().as_str() {
        "pattern" => pattern,
        "activations" => activations,
        "market" => market,
        "raw" => raw,
        "checkpoint" => checkpoint,
        "pickle" => pickle,
        "decoder" => decoder,
        "embedder" => embedder,
        other => panic!("{other:?}: expected one of the targets above this line"),
    });

/// # Safety
/// `data` holds `size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn LLVMFuzzerTestOneInput(data: *const u8, size: usize) -> i32 {
    // SAFETY: the caller's.
    let _refusal = TARGET(unsafe { std::slice::from_raw_parts(data, size) });
    0
}

fn file(name: &str, bytes: &[u8]) -> PathBuf {
    let path = std::env::temp_dir().join(name);
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::write(&path, bytes).unwrap();
    path
}

fn fields(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    bytes.split(|&byte| byte == b'|')
}

fn check(matrix: SparseMatrix) -> Result<()> {
    let (rows, cols) = matrix.dims();
    if rows.max(cols) <= 1000 {
        let x = Tensor::ones((cols, 3), matrix.dtype(), CPU)?;
        assert_eq!(matrix.matmul(&x).unwrap().dims(), [rows, 3]);
        // A quantised matrix counts the entries that are zero, and its transpose does not.
        assert_eq!(matrix.t().unwrap().nnz(), matrix.quantize(Precision::Exact).unwrap().nnz());
    }
    Ok(())
}

fn pattern(bytes: &[u8]) -> Result<()> {
    let pattern: Pattern = String::from_utf8_lossy(bytes).parse()?;
    assert_eq!(pattern.to_string().parse::<Pattern>().unwrap(), pattern);
    let weight = Tensor::arange(0f32, 35.0, CPU)?.reshape((5, 7))?;
    check(SparseMatrix::prune(&weight, &pattern).unwrap())
}

fn activations(bytes: &[u8]) -> Result<()> {
    let kept = SparseActivations::from_bytes(bytes, CPU)?;
    assert_eq!(kept.to_bytes().unwrap().len(), bytes.len());
    if kept
        .dims()
        .iter()
        .try_fold(1usize, |all, &size| all.checked_mul(size.max(1)))
        .is_some_and(|all| all < 1 << 18)
    {
        assert_eq!(kept.to_dense().unwrap().dims(), kept.dims());
    }
    Ok(())
}

fn market(bytes: &[u8]) -> Result<()> {
    // Each row takes four bytes however empty it is, which is documented, and slow to fuzz.
    let numbers = bytes.split(|byte| !byte.is_ascii_digit());
    let mut numbers = numbers.filter_map(|digits| str::from_utf8(digits).ok()?.parse::<u64>().ok());
    if numbers.any(|number| (100_000..=1 << 28).contains(&number)) {
        return Ok(());
    }
    check(SparseMatrix::load(file("fuzz.mtx", bytes), DType::F32, CPU)?)
}

/// The kind, the rows and the columns, and then the three files.
fn raw(bytes: &[u8]) -> Result<()> {
    let [kind, rows, cols, files @ ..] = bytes else { return Ok(()) };
    let arrays = [Arrays::Csr, Arrays::Csc, Arrays::Coo][*kind as usize % 3];
    let mut files = fields(files);
    let paths = ["first", "second", "values"].map(|name| file(name, files.next().unwrap_or(&[])));
    check(SparseMatrix::load_raw((*rows as usize, *cols as usize), arrays, paths, DType::F32, CPU)?)
}

/// Tensors, each its name, type and rows and then its data, so that the container is always valid.
fn checkpoint(bytes: &[u8]) -> Result<()> {
    const NAMES: [&str; 18] = [
        "shape",
        "compressed",
        "bitmask",
        "row_offsets",
        "weight",
        "weight_orig",
        "weight_mask",
        "bias",
        "rounding",
        "levels",
        "level_scales",
        "places",
        "input_threshold",
        "weight_scale",
        "weight_zero_point",
        "weight_g_idx",
        "weight_packed",
        "weight_shape",
    ];
    const TYPES: [Dtype; 10] = [
        Dtype::I64,
        Dtype::F32,
        Dtype::U8,
        Dtype::BF16,
        Dtype::F16,
        Dtype::I32,
        Dtype::F64,
        Dtype::BOOL,
        Dtype::I8,
        Dtype::F8_E4M3,
    ];
    let tensors = fields(bytes).filter_map(|field| {
        let [name, dtype, rows, data @ ..] = field else { return None };
        let (dtype, rows) = (TYPES[*dtype as usize % TYPES.len()], *rows as usize);
        let count = data.len() * 8 / dtype.bitsize();
        let shape = count.checked_div(rows).map_or(vec![count], |cols| vec![rows, cols]);
        let data = &data[..shape.iter().product::<usize>() * dtype.bitsize() / 8];
        Some((
            format!("fc.{}", NAMES[*name as usize % NAMES.len()]),
            TensorView::new(dtype, shape, data).unwrap(),
        ))
    });
    let tensors: std::collections::BTreeMap<_, _> = tensors.collect();
    let checkpoint =
        Checkpoint::open(file("fuzz.safetensors", &safetensors::serialize(tensors, None)?))?;
    for (dim, rank) in [(0, 1), (1, 0), (1, 1)] {
        drop(checkpoint.linear_shard("fc", Shard { dim, rank, world_size: 2 }, DType::F32, CPU));
    }
    for layer in checkpoint.layers()? {
        check(checkpoint.sparse_weight(layer.name(), CPU)?)?;
        let ((outputs, inputs), vb) =
            (layer.dims(), checkpoint.var_builder(DType::F32, CPU).pp("fc"));
        vb.get((outputs, inputs), "weight")?;
        let layer = candle_sparse::nn::linear_b(inputs, outputs, vb.contains_tensor("bias"), vb)?;
        layer.forward(&Tensor::ones((1, inputs), DType::F32, CPU)?)?;
    }
    Ok(())
}

fn pickle(bytes: &[u8]) -> Result<()> {
    let checkpoint = Checkpoint::open(file("fuzz.bin", bytes))?;
    checkpoint
        .layers()?
        .iter()
        .try_for_each(|layer| check(checkpoint.sparse_weight(layer.name(), CPU)?))
}

/// A folder with one of the fixtures as its weights, and the fields as these files.
fn folder(weights: &[u8], names: &[&str], bytes: &[u8]) -> PathBuf {
    let mut fields = fields(bytes);
    for name in names {
        match fields.next().filter(|field| !field.is_empty()) {
            Some(field) => drop(file(&format!("model/{name}"), field)),
            None => drop(std::fs::remove_file(std::env::temp_dir().join("model").join(name))),
        }
    }
    file("model/model.safetensors", weights).parent().unwrap().into()
}

fn decoder(bytes: &[u8]) -> Result<()> {
    let weights = include_bytes!("../fixtures/peers/decoder.safetensors");
    let checkpoint =
        Checkpoint::open(folder(weights, &["config.json", "generation_config.json"], bytes))?;
    let model = Llama::load(
        checkpoint.var_builder(DType::F32, CPU),
        &Config::from_checkpoint(&checkpoint)?,
    )?;
    model
        .generate(&[1, 2], Sampler::new(1.0, 0.0, 0)?)
        .take(2)
        .try_for_each(|token| token.map(drop))
}

fn embedder(bytes: &[u8]) -> Result<()> {
    const NAMES: [&str; 8] = [
        "config.json",
        "vocab.txt",
        "tokenizer_config.json",
        "modules.json",
        "1_Pooling/config.json",
        "2_Dense/config.json",
        "sentence_bert_config.json",
        "config_sentence_transformers.json",
    ];
    file(
        "model/2_Dense/model.safetensors",
        include_bytes!("../fixtures/peers/dense_module.safetensors"),
    );
    let folder = folder(include_bytes!("../fixtures/peers/bert.safetensors"), &NAMES, bytes);
    let texts = ["a b c", "", "f e d c b a f e d c b a f e d c b a f e d c b a"];
    drop(Ranker::load(&folder, CPU).and_then(|ranker| ranker.score("a", &texts)));
    assert_eq!(Embedder::load(&folder, CPU)?.embed(&texts)?.dim(0)?, texts.len());
    Ok(())
}
