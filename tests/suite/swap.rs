//! What a model meets when `nn` stands in for all of candle-nn: layers made by `new`, other names, and the profile.

use crate::support::*;
use candle_core::{DType, Device, Module, Result, Tensor, Var};
use candle_sparse::calibrate::Method;
use candle_sparse::io::Checkpoint;
use candle_sparse::nn::{self, Linear, Optimizer, VarBuilder};
use candle_sparse::{Pattern, Precision, SparseMatrix, pruned, quantized, tracked};

const CPU: &Device = &Device::Cpu;

fn draw(seed: u64, dims: &[usize]) -> Tensor {
    random(&mut seeded(seed), dims, 1.0, DType::F32, CPU).unwrap()
}

fn builder() -> VarBuilder<'static> {
    let all = [
        ("words.weight", &[20, 16][..]),
        ("mix.weight", &[16, 16]),
        ("mix.offset", &[16]),
        ("in_proj", &[16, 16]),
        ("loose", &[16, 16]),
    ];
    VarBuilder::from_tensors(
        all.into_iter()
            .zip(0..)
            .map(|((name, dims), seed)| (name.into(), draw(seed, dims)))
            .collect(),
        DType::F32,
        CPU,
    )
}

struct Model {
    words: nn::Embedding,
    layers: [Linear; 3],
    loose: Tensor,
}

impl Model {
    fn load(vb: VarBuilder) -> Result<Self> {
        let words = nn::embedding(20, 16, vb.pp("words"))?;
        let layers = [
            Linear::new(vb.pp("mix").get((16, 16), "weight")?, Some(vb.get(16, "mix.offset")?)),
            Linear::new(vb.get((16, 16), "in_proj")?, None),
            Linear::new(words.embeddings().clone(), None),
        ];
        Ok(Self { words, layers, loose: vb.get((16, 16), "loose")? })
    }

    fn run(&self) -> Result<Tensor> {
        let x = self.words.forward(&Tensor::arange(0u32, 20, CPU)?)?.matmul(&self.loose)?;
        self.layers.iter().try_fold(x, |x, layer| layer.forward(&x.apply(&nn::Activation::Gelu)?))
    }
}

#[test]
fn a_layer_from_a_tensor_gets_what_its_builder_asks() -> Result<()> {
    let (pattern, plain) = (Pattern::n_of_m(2, 4)?, builder());
    let vb = pruned(plain.clone(), |name| ["mix", "words"].contains(&name).then_some(pattern));
    let vb = quantized(vb, |name| (name == "in_proj").then_some(Precision::Int8));
    let (model, dense) = (Model::load(vb.clone())?, Model::load(plain)?);
    assert!(dense.layers.iter().all(|layer| layer.as_dense().is_some()));
    for index in [0, 2] {
        assert_same(
            model.layers[index].weight(),
            &SparseMatrix::prune(dense.layers[index].weight(), &pattern)?.to_dense()?,
            index,
        );
    }
    assert_eq!(model.layers[1].as_sparse().unwrap().weight().precision(), Precision::Int8);
    assert_same(model.words.embeddings(), dense.words.embeddings(), "the table stays whole");
    assert!(Linear::new((vb.get((16, 16), "mix.weight")? * 2.0)?, None).as_dense().is_some());
    Ok(())
}

#[test]
fn layers_from_tensors_are_trained_and_saved_under_their_names() -> Result<()> {
    let ((vb, layers), folder) = (tracked(builder()), tempfile::tempdir()?);
    let model = Model::load(vb)?;
    assert_eq!(layers.names(), ["mix", "in_proj", "words"]);
    assert_eq!(layers.untracked(), [("loose".into(), 1024), ("words.weight".into(), 1280)]);
    assert!(
        layers.to_string().lines().any(|line| line.starts_with("loose") && line.contains("1024"))
    );
    layers.compress(
        |_| Some(("2:4".parse().ok()?, Precision::Int8)),
        Method::Refit,
        || model.run(),
    )?;
    nn::SGD::new(layers.train()?, 1e-3)?.backward_step(&model.run()?.sqr()?.mean_all()?)?;
    layers.freeze()?;
    layers.save(folder.path())?;
    let checkpoint = Checkpoint::open(folder.path())?;
    let again = Model::load(checkpoint.var_builder(DType::F32, CPU))?;
    assert!(again.layers.iter().all(|layer| layer.as_sparse().is_some()));
    assert_same(&again.run()?, &model.run()?, "loaded");
    assert_eq!(checkpoint.layers()?.iter().filter(|layer| layer.is_compressed()).count(), 3);
    Ok(())
}

#[test]
fn what_new_cannot_do_is_an_error_later() -> Result<()> {
    let weight = (draw(0, &[4, 8]) * f64::NAN)?;
    let vb = pruned(
        VarBuilder::from_tensors([("bad.weight".into(), weight)].into(), DType::F32, CPU),
        |_| "2:4".parse().ok(),
    );
    assert_error(
        Linear::new(vb.get((4, 8), "bad.weight")?, None).forward(&draw(1, &[1, 8])),
        &["\"bad\"", "NaN"],
    );

    let ((vb, layers), folder) = (tracked(builder()), tempfile::tempdir()?);
    let layer = Linear::new(vb.get((16, 16), "in_proj")?, Some(draw(2, &[16])));
    layers.save(folder.path())?;
    nn::SGD::new(layers.train()?, 0.1)?
        .backward_step(&layer.forward(&draw(1, &[2, 16]))?.sum_all()?)?;
    assert_error(layers.save(folder.path()), &["in_proj", "bias has trained"]);
    Ok(())
}

#[test]
fn each_module_has_our_layers_and_the_rest_of_candles_names() -> Result<()> {
    let vb = VarBuilder::zeros(DType::F32, CPU);
    let _: nn::Linear = nn::linear::linear(2, 2, vb.clone())?;
    let _: nn::Conv1d = nn::conv::conv1d(2, 2, 1, nn::conv::Conv1dConfig::default(), vb.clone())?;
    let _: nn::BatchNorm =
        nn::batch_norm::batch_norm(2, nn::BatchNormConfig::default(), vb.clone())?;
    let _: (nn::Activation, nn::activation::PReLU) =
        (nn::activation::Activation::Relu, nn::prelu(None, vb.clone())?);
    let _: (nn::ConvTranspose2dConfig, nn::kv_cache::KvCache, nn::ops::Dropout) =
        (Default::default(), nn::kv_cache::KvCache::new(0, 1), nn::Dropout::new(0.0));
    let _: Option<nn::attention::AttnMask> = None;
    let norm: nn::LayerNorm =
        nn::layer_norm::layer_norm(2, nn::layer_norm::LayerNormConfig::default(), vb)?;
    assert!(norm.remove_mean());
    let x = draw(0, &[3, 5, 40]);
    for dim in 0..3 {
        assert_close(&nn::ops::softmax(&x, dim)?, &candle_nn::ops::softmax(&x, dim)?, dim);
    }
    Ok(())
}

#[test]
fn fused_rotations_pass_gradients_on() -> Result<()> {
    use nn::rotary_emb::{rope, rope_i, rope_i_slow, rope_slow};
    type Rotate = fn(&Tensor, &Tensor, &Tensor) -> Result<Tensor>;
    let (x, cos, sin) =
        (Var::from_tensor(&draw(0, &[2, 3, 5, 8]))?, draw(1, &[5, 4]), draw(2, &[5, 4]));
    let gradients = |rotate: Rotate, cos: &Tensor| {
        (rotate(&x, cos, &sin)? * draw(3, x.dims()))?.sum_all()?.backward()
    };
    for (fused, slow) in [(rope as Rotate, rope_slow as Rotate), (rope_i, rope_i_slow)] {
        assert_close(
            gradients(fused, &cos)?.get(&x).unwrap(),
            gradients(slow, &cos)?.get(&x).unwrap(),
            "rope",
        );
    }
    assert_error(gradients(rope, Var::from_tensor(&cos)?.as_tensor()), &["rope_slow"]);
    Ok(())
}

#[test]
fn a_profile_names_each_part_once() -> Result<()> {
    let (vb, layers) = tracked(builder());
    let model = Model::load(vb)?;
    let profile = layers.profile(|| model.run())?;
    assert_eq!(
        Vec::from_iter(profile.parts().map(|part| part.0)),
        ["mix", "in_proj", "words", "activations"]
    );
    let inside: std::time::Duration = profile.parts().map(|part| part.1).sum();
    assert!(
        (inside.div_duration_f64(profile.total()) + profile.share_outside() - 1.0).abs() < 1e-6
    );
    assert!(profile.to_string().contains("outside our layers"));
    Ok(())
}

#[test]
fn a_dense_layer_takes_a_batch_of_transposes() -> Result<()> {
    let (weight, x) = (draw(0, &[5, 8]), draw(1, &[3, 8, 6]).t()?);
    assert_close(
        &Linear::new(weight.clone(), None).forward(&x)?,
        &reference(&x, &weight, None)?,
        "transposed",
    );
    Ok(())
}

#[test]
fn dense_products_of_any_layout_equal_the_reference() -> Result<()> {
    for (seed, [rows, depth, cols]) in
        (0..).zip([[16, 16, 16], [37, 50, 17], [300, 20, 130], [25, 1100, 99], [3, 40, 40]])
    {
        let (left, right) = (draw(seed, &[2, 3, rows, depth]), draw(9, &[2, 3, depth, cols]));
        let expected = exact(&left)?.matmul(&exact(&right)?)?;
        let turned = |tensor: &Tensor| tensor.t()?.contiguous()?.t();
        for (left, right) in [
            (left.clone(), right.clone()),
            (left.clone(), turned(&right)?),
            (turned(&left)?, turned(&right)?),
        ] {
            assert_close(&left.apply(&nn::ops::times(&right))?, &expected, seed);
        }
        let (weight, bias, x) =
            (draw(1, &[cols, depth]), draw(2, &[cols]), inside_wider_buffer(&left)?);
        assert_close(
            &Linear::new(weight.clone(), Some(bias.clone())).forward(&x)?,
            &reference(&x, &weight, Some(&bias))?,
            seed,
        );
    }
    Ok(())
}
