//! Runs one test body on every device and instruction set, and holds the plain references.

use candle_core::{DType, Device, Result, Tensor};
use candle_sparse::tuning::InstructionSet;
use candle_sparse::{SparseLinear, SparseMatrix};
use rand::{Rng, SeedableRng, rngs::StdRng};

pub const DTYPES: [DType; 3] = [DType::F32, DType::F16, DType::BF16];

/// A test that records a graph has the GPU to itself: see `models::allow_cuda_graphs`.
#[cfg(feature = "cuda")]
pub static GPU: std::sync::RwLock<()> = std::sync::RwLock::new(());

/// An A100, an A10, an L4 and an RTX 5090.
#[cfg(feature = "cuda")]
pub const CARDS: [(&str, candle_sparse::tuning::Card); 4] = {
    use candle_sparse::tuning::Card;
    [
        ("sm_80", Card { processors: 108, shared_kib: 163 }),
        ("sm_86", Card { processors: 72, shared_kib: 99 }),
        ("sm_89", Card { processors: 58, shared_kib: 99 }),
        ("sm_120", Card { processors: 170, shared_kib: 99 }),
    ]
};

/// For each `fn(&Device) -> Result<()>`: a test on every instruction set of the CPU, and two that
/// need a GPU, one of them on the code for sm_80 and within the limits of sm_86.
macro_rules! on_every_device {
    ($($body:ident),+ $(,)?) => {$(
        mod $body {
            #[test]
            fn cpu() {
                $crate::support::on_every_set(super::$body);
            }

            #[cfg(feature = "cuda")]
            #[test]
            #[ignore = "needs a GPU"]
            fn cuda() {
                let _turn = $crate::support::GPU.read();
                super::$body(&candle_core::Device::new_cuda(0).unwrap()).unwrap();
            }

            #[cfg(feature = "cuda")]
            #[test]
            #[ignore = "needs a GPU"]
            fn cuda_sm80() {
                let _turn = $crate::support::GPU.read();
                let device = candle_core::Device::new_cuda(0).unwrap();
                $crate::support::CARDS[1].1.scope(|| super::$body(&device)).unwrap();
            }
        }
    )+};
}
pub(crate) use on_every_device;

pub fn on_every_set(body: fn(&Device) -> Result<()>) {
    for set in InstructionSet::available() {
        println!("{set:?}");
        set.scope(|| body(&Device::Cpu)).unwrap();
    }
}

pub fn seeded(seed: u64) -> StdRng {
    StdRng::seed_from_u64(seed)
}

/// Values from -1 to 1, of which about a share of `density` are not zero.
pub fn random(
    rng: &mut StdRng,
    dims: &[usize],
    density: f64,
    dtype: DType,
    device: &Device,
) -> Result<Tensor> {
    let mut draw = || if rng.random_bool(density) { rng.random_range(-1f32..1.0) } else { 0.0 };
    let values: Vec<f32> = (0..dims.iter().product()).map(|_| draw()).collect();
    Tensor::from_vec(values, dims, &Device::Cpu)?.to_dtype(dtype)?.to_device(device)
}

/// The same values, in the middle of a buffer of NaN that is twice as wide.
pub fn inside_wider_buffer(tensor: &Tensor) -> Result<Tensor> {
    let (last, width) = (tensor.rank() - 1, tensor.dim(candle_core::D::Minus1)?);
    let poison = (tensor.ones_like()? * f64::NAN)?;
    let left = width.div_ceil(2);
    let mut parts = vec![poison.narrow(last, 0, left)?, tensor.clone()];
    if left < width {
        parts.push(poison.narrow(last, left, width - left)?);
    }
    Tensor::cat(&parts, last)?.contiguous()?.narrow(last, left, width)
}

pub fn exact(tensor: &Tensor) -> Result<Tensor> {
    tensor.detach().to_device(&Device::Cpu)?.to_dtype(DType::F64)?.contiguous()
}

pub fn values(tensor: &Tensor) -> Result<Vec<f64>> {
    if tensor.elem_count() == 0 {
        return Ok(Vec::new());
    }
    exact(tensor)?.flatten_all()?.to_vec1()
}

/// `x Wᵀ + bias`, dense and in f64.
pub fn reference(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    let (outputs, inputs) = weight.dims2()?;
    let y = exact(x)?.reshape(((), inputs))?.matmul(&exact(weight)?.t()?)?;
    let y = bias.map_or(Ok(y.clone()), |bias| y.broadcast_add(&exact(bias)?))?;
    y.reshape([&x.dims()[..x.rank() - 1], &[outputs]].concat())
}

pub fn tolerance(dtype: DType) -> f64 {
    match dtype {
        DType::F16 => 2e-3,
        DType::BF16 => 1e-2,
        _ => 1e-5,
    }
}

#[track_caller]
pub fn assert_close(got: &Tensor, expected: &Tensor, case: impl std::fmt::Debug) {
    assert_within(got, expected, tolerance(got.dtype()), case);
}

#[track_caller]
pub fn assert_within(got: &Tensor, expected: &Tensor, tolerance: f64, case: impl std::fmt::Debug) {
    assert_eq!(got.dims(), expected.dims(), "{case:?}");
    let width = got.dims().last().map_or(1, |&width| width.max(1));
    let (got, expected) = (values(got).unwrap(), values(expected).unwrap());
    let (mut errors, mut sizes) = (
        [vec![0.0; got.len() / width], vec![0.0; width]],
        [vec![0.0; got.len() / width], vec![0.0; width]],
    );
    for (at, (got, expected)) in got.iter().zip(&expected).enumerate() {
        for (axis, line) in [at / width, at % width].into_iter().enumerate() {
            errors[axis][line] += (got - expected).powi(2);
            sizes[axis][line] += expected * expected;
        }
    }
    let (error, norm) = (errors[0].iter().sum::<f64>().sqrt(), sizes[0].iter().sum::<f64>().sqrt());
    assert!(error <= tolerance * norm, "{case:?}: an error of {error} against a norm of {norm}");
    // A whole norm hides one wrong token or output. A line that happens to be small is held to the typical size.
    for (kind, (errors, sizes)) in ["row", "column"].into_iter().zip(errors.iter().zip(sizes)) {
        let typical = norm / (sizes.len() as f64).sqrt();
        for (line, (error, size)) in errors.iter().zip(sizes).enumerate() {
            let (error, size) = (error.sqrt(), size.sqrt().max(typical));
            assert!(
                error <= 5.0 * tolerance * size,
                "{case:?}: {kind} {line} is off by {error} against {size}"
            );
        }
    }
}

#[track_caller]
pub fn assert_same(got: &Tensor, expected: &Tensor, case: impl std::fmt::Debug) {
    assert_within(got, expected, 0.0, case);
}

/// The call failed, with a message that holds all of `words`.
#[track_caller]
pub fn assert_error<T, E: std::fmt::Display>(result: std::result::Result<T, E>, words: &[&str]) {
    let Err(error) = result else { panic!("expected an error with {words:?}") };
    let message = error.to_string();
    assert!(words.iter().all(|word| message.contains(word)), "expected {words:?} in {message:?}");
}

/// One pattern for each packed layout and kernel.
pub const PATTERNS: [&str; 11] = [
    "0",
    "0.5",
    "0.75",
    "0.9",
    "0.997",
    "2:4",
    "block:4x1:0.75",
    "block:16x1:0.6",
    "block:16x16:0.75",
    "block:64x64:0.6",
    "within:2x2:0.5",
];

/// The folder of data that is not in the repository, for the ignored tests that need it.
pub fn data(path: &str) -> std::path::PathBuf {
    std::path::Path::new(
        &std::env::var_os("CANDLE_SPARSE_DATA").expect("CANDLE_SPARSE_DATA is not set"),
    )
    .join(path)
}

/// Whether the zeros are exactly those that pruning to the pattern leaves.
#[track_caller]
pub fn assert_follows(
    matrix: &candle_sparse::SparseMatrix,
    pattern: &candle_sparse::Pattern,
    case: impl std::fmt::Debug,
) {
    let kept = matrix.to_dense().unwrap().ne(0f32).unwrap().to_dtype(DType::F32).unwrap();
    let again =
        candle_sparse::SparseMatrix::prune_by(&kept.ones_like().unwrap(), &kept, pattern).unwrap();
    assert_same(&kept, &again.to_dense().unwrap(), (pattern, case));
}

/// `seeds` are those of the weights and of the bias.
pub fn random_layer(
    dims: (usize, usize),
    pattern: &str,
    seeds: [u64; 2],
    dtype: DType,
    device: &Device,
) -> Result<SparseLinear> {
    let weight = SparseMatrix::random(dims, &pattern.parse()?, -1.0..1.0, seeds[0], dtype, device)?;
    SparseLinear::new(weight, Some(random(&mut seeded(seeds[1]), &[dims.0], 1.0, dtype, device)?))
}
