//! A head through its screen.

use crate::support::*;
use candle_core::{DType, Device, Module, Result, Tensor};
use candle_sparse::nn::{Linear, Screen, ScreenedHead};
use candle_sparse::{Precision, SparseLinear, SparseMatrix};

const CPU: &Device = &Device::Cpu;

const VOCABULARY: usize = 20_005;

/// Far from the origin, and mostly in a few directions, as a decoder's states are.
fn inputs(seed: u64, tokens: usize) -> Result<Tensor> {
    let draw = |seed, dims: [usize; 2]| random(&mut seeded(seed), &dims, 1.0, DType::F32, CPU);
    let few = draw(seed, [tokens, 24])?.matmul(&draw(100, [24, 100])?)?;
    (few + (draw(seed + 50, [tokens, 100])? * 0.2)?)?.broadcast_add(&(draw(101, [1, 100])? * 3.0)?)
}

#[test]
fn the_highest_logits_are_exact_and_the_others_near() {
    on_every_set(|_| {
        let weight = (random(&mut seeded(1), &[VOCABULARY, 100], 1.0, DType::F32, CPU)? + 0.3)?;
        let screen = Screen::fit(&weight, &inputs(2, 500)?)?;
        let matrix = SparseMatrix::from_dense(&weight)?.quantize(Precision::Int8)?;
        let head = Linear::from(SparseLinear::new(matrix.clone(), None)?);
        let screened = ScreenedHead::new(head, screen.clone())?;
        for tokens in [1, 3, 20] {
            let x = inputs(3, tokens)?;
            let (got, whole) = (
                exact(&screened.forward(&x.unsqueeze(0)?)?.squeeze(0)?)?,
                reference(&x, &matrix.to_dense()?, None)?,
            );
            assert_within(&got, &whole, 0.15, tokens);
            let best = whole.arg_sort_last_dim(false)?.narrow(1, 0, 100)?.contiguous()?;
            assert_within(&got.gather(&best, 1)?, &whole.gather(&best, 1)?, 1e-5, tokens);
            for count in values(&(got - whole)?.abs()?.lt(1e-4)?.to_dtype(DType::F32)?.sum(1)?)? {
                assert!((3300.0..5000.0).contains(&count), "{count} exact logits");
            }
        }
        let (dense, x) = (Linear::new(weight, None), inputs(4, 1)?);
        assert_same(
            &ScreenedHead::new(dense.clone(), screen)?.forward(&x)?,
            &dense.forward(&x)?,
            "dense",
        );
        Ok(())
    })
}

#[test]
fn what_cannot_be_screened_is_refused() -> Result<()> {
    let (weight, x) = (Tensor::ones((VOCABULARY, 100), DType::F32, CPU)?, inputs(1, 4)?);
    assert_error(Screen::fit(&weight.narrow(0, 0, 500)?, &x), &["500 tokens", "8192"]);
    assert_error(Screen::fit(&weight, &x.narrow(0, 0, 1)?), &["two or more"]);
    assert_error(Screen::fit(&weight, &x.narrow(1, 0, 8)?), &["100 values"]);
    assert_error(Screen::fit(&weight, &(x * f64::NAN)?), &["NaN"]);
    Ok(())
}

#[cfg(feature = "pipeline")]
#[test]
fn a_screen_is_saved_checked_kept_and_left_out_of_a_dense_copy() -> Result<()> {
    use crate::tiny::{Tiny, tokens};
    use candle_sparse::io::Checkpoint;
    use candle_sparse::models::{Cache, Config, Llama};
    use candle_sparse::pipeline::{Compression, Recipe, convert};

    let root = tempfile::tempdir()?;
    let [source, plain, screened, later, copy, dense] =
        ["source", "plain", "screened", "later", "copy", "dense"]
            .map(|name| root.path().join(name));
    Tiny::with("llama", &serde_json::json!({"vocab_size": 9000}))?.save(&source, DType::BF16)?;
    let compress = |recipe: Recipe, from, to| {
        Compression::new(recipe).with_windows(4).with_window(32).run(from, to, CPU, |_| {})
    };
    let (int8, screen) =
        (Recipe::default().with_values(Precision::Int8), Recipe::default().with_screen_head(true));
    assert_error(compress(screen.clone(), &source, &later), &["--screen-head", "--values"]);
    assert!(compress(int8.clone(), &source, &plain)?.screen_agreement().is_none());
    for result in [
        compress(int8.with_screen_head(true), &source, &screened)?,
        compress(screen, &plain, &later)?,
    ] {
        assert!(result.screen_agreement().unwrap().share() > 0.99);
    }
    convert(&later, &copy, false, false, |_| {})?;
    convert(&later, &dense, true, false, |_| {})?;
    let logits = |folder| {
        let checkpoint = Checkpoint::open(folder)?;
        let model = Llama::load(
            checkpoint.var_builder(DType::F32, CPU),
            &Config::from_checkpoint(&checkpoint)?,
        )?;
        model.next_logits(&tokens(1, 5, CPU)?, &mut Cache::default())
    };
    assert_within(&logits(&later)?, &logits(&plain)?, 0.15, "screened");
    assert!(values(&logits(&later)?)? != values(&logits(&plain)?)?);
    assert_same(&logits(&copy)?, &logits(&later)?, "copy");
    let names = |folder: &std::path::Path| {
        let tensors = candle_core::safetensors::load(folder.join("model.safetensors"), CPU);
        tensors.map(|tensors| std::collections::BTreeSet::from_iter(tensors.into_keys()))
    };
    assert_eq!(names(&dense)?, names(&source)?);
    Ok(())
}
