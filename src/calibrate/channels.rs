//! Removing the channels between the layers of a tracked model.

use super::trace::trace;
use super::units::{best_units, places_of};
use crate::error::{ensure, fail};
use crate::fit::{Method, Movement, Report, Sum, gram, output_error};
use crate::lock::locked;
use crate::nn::input::Apply;
use crate::nn::layer::Layer;
use crate::nn::registry::{Entry, Hooks, LayerForm};
use crate::ops::dense::as_rows;
use crate::ops::mask::check_matrix;
use crate::{Pattern, TrackedLayers};
use candle_core::{DType, Result, Tensor};
use std::sync::{Arc, Mutex};

impl TrackedLayers {
    /// Removes a `share` of the channels that the layers `writers` give and the layer `reader` takes, and fits that to
    /// the rest. `writers` is one layer, or the gate and the up of a gated MLP. What lies between must treat all channels
    /// alike, as an activation does. Returns the channels that stay, and the report.
    ///
    /// `run` is as for [`prune`](Self::prune), which may follow. The layers really get smaller, so the model that loads
    /// what [`save`](Self::save) writes takes the number of channels that stay as its width.
    ///
    /// ```
    /// use candle_core::{DType, Device, Module, Tensor};
    /// use candle_nn::{VarBuilder, VarMap};
    /// use candle_sparse::nn::linear;
    ///
    /// let (vb, layers) = candle_sparse::tracked(VarBuilder::from_varmap(&VarMap::new(), DType::F32, &Device::Cpu));
    /// let (up, down) = (linear(16, 64, vb.pp("up"))?, linear(64, 16, vb.pp("down"))?);
    /// let samples = Tensor::randn(0f32, 1., (512, 16), &Device::Cpu)?;
    /// let (kept, _) = layers.remove_channels(&["up"], "down", 0.25, || down.forward(&up.forward(&samples)?.relu()?))?;
    /// assert_eq!((kept.len(), up.forward(&samples)?.dim(1)?), (48, 48));
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    ///
    /// # Errors
    /// If a name is not that of a dense linear layer, their widths differ, the share is not from 0 and below 1, the layers
    /// are training, `run` does not call `reader`, or it fails with either width. The model is then unchanged.
    pub fn remove_channels(
        &self,
        writers: &[&str],
        reader: &str,
        share: f64,
        mut run: impl FnMut() -> Result<Tensor>,
    ) -> Result<(Vec<usize>, Report)> {
        let (entries, dense) = self.dense_layers(&[writers, &[reader]].concat())?;
        let (last, width) = (writers.len(), dense[writers.len()].weight().dim(1)?);
        ensure!(
            last > 0
                && entries[..last].iter().all(|own| own.form.dims.0 == width && own.name != reader),
            "the layers {writers:?}: expected one or more others that each give the {width} inputs of {reader:?}"
        );
        ensure!(
            (0.0..1.0).contains(&share),
            "a share of {share} of the channels: expected one from 0, and below 1"
        );
        let (before, groups) = trace(&entries, &mut run)?;
        let sum = Arc::new(Mutex::new(Sum::default()));
        let hooks = Hooks::new(&entries[last..], |_| {
            let (sum, layer) = (sum.clone(), Layer::Dense(dense[last].clone()));
            Arc::new(move |input| {
                let y = layer.apply(input)?.detach();
                if input.x.elem_count() > 0 {
                    let x = as_rows(input.x)?.to_dtype(DType::F32)?;
                    check_matrix("the sample inputs", &x)?;
                    let products = gram(&x)?;
                    locked(&sum).add(products)?;
                }
                Ok(y)
            })
        });
        run()?;
        drop(hooks);
        let Some(products) = locked(&sum).0.take() else {
            fail!("the forward function did not call {reader:?}: expected samples")
        };
        let weight = dense[last].weight().detach().to_dtype(DType::F32)?;
        let (kept, fitted) =
            best_units(&weight, &products, width, Pattern::unstructured(share)?.kept(width))?;
        let places = places_of(&kept, 1, weight.device())?;
        let rows = |all: &Tensor| all.detach().contiguous()?.index_select(&places, 0);
        let writer = |own: &candle_nn::Linear| {
            Ok(candle_nn::Linear::new(rows(own.weight())?, own.bias().map(rows).transpose()?))
        };
        let mut smaller = dense[..last].iter().map(writer).collect::<Result<Vec<_>>>()?;
        smaller.push(candle_nn::Linear::new(
            fitted.to_dtype(entries[last].form.dtype)?,
            dense[last].bias().map(Tensor::detach),
        ));
        let hooks = Hooks::new(&entries, |index| {
            let layer = Layer::Dense(smaller[index].clone());
            Arc::new(move |input| Ok(layer.apply(input)?.detach()))
        });
        let movement = Movement::between(&before, &run()?.detach())?;
        drop(hooks);
        let whole =
            crate::SparseMatrix::from_dense(&weight.zeros_like()?.index_add(&places, &fitted, 1)?)?;
        let mut errors = Vec::from_iter(entries.iter().map(|own| (own.name.as_str(), Some(0.0))));
        errors[last].1 = Some(output_error(&weight, &whole, Some(&products))?);
        let report = Report::new(Method::Refit, &errors, &groups, movement);
        for (entry, layer) in entries.iter().zip(smaller) {
            let (shape, dims) = (layer.weight().dims().to_vec(), layer.weight().dims2()?);
            entry.replace(Layer::Dense(layer));
            self.0.reshape(entry, LayerForm { shape, dims, ..entry.form.clone() });
        }
        Ok((kept, report))
    }

    fn dense_layers(&self, names: &[&str]) -> Result<(Vec<Arc<Entry>>, Vec<candle_nn::Linear>)> {
        let all = self.frozen_entries()?;
        let find = |name: &&str| {
            let Some(entry) = all.iter().find(|entry| entry.name == *name) else {
                fail!(
                    "no tracked layer is {name:?}: expected a name like {:?}",
                    all[all.len() / 2].name
                )
            };
            match entry.snapshot()? {
                Layer::Dense(dense) if entry.form.shape.len() == 2 => Ok((entry.clone(), dense)),
                _ => fail!(
                    "layer {name:?} is compressed, or a convolution: expected a dense linear layer. Remove channels first"
                ),
            }
        };
        names.iter().map(find).collect()
    }
}
