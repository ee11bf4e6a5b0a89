//! Whole numbers that Burn sees as a parameter of a weight, so that its records hold them.

use super::host::{from_words, words};
use crate::error::{Result, ensure};
use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::tensor::{Device, Int, Shape, Tensor};

pub const CONTAINER: &str = "Struct:SparseWeight";

pub struct IntegerParam<const D: usize> {
    name: &'static str,
    count: usize,
    param: Param<Tensor<D, Int>>,
}

impl<const D: usize> IntegerParam<D> {
    /// `build` runs only if somebody looks, which optimisers do not. Zeros fill its words up to the shape.
    pub fn new(
        (name, id): (&'static str, ParamId),
        shape: [usize; D],
        device: &Device,
        build: impl FnOnce() -> Vec<i32> + Send + Sync + 'static,
    ) -> Self {
        let build = move |device: &Device, _| from_words(build(), shape, device);
        let param = Param::uninitialized(id, build, device.clone(), false, Shape::new(shape));
        Self { name, count: shape.iter().product(), param }
    }

    pub fn visit(&self, visitor: &mut impl ModuleVisitor) {
        visitor.enter_module(self.name, CONTAINER);
        self.param.visit(visitor);
        visitor.exit_module(self.name, CONTAINER);
    }

    pub fn map(self, mapper: &mut impl ModuleMapper) -> Self {
        mapper.enter_module(self.name, CONTAINER);
        let param = Module::map(self.param, mapper);
        mapper.exit_module(self.name, CONTAINER);
        Self { param, ..self }
    }

    /// Whether a mapper may have changed it.
    pub fn was_touched(&self) -> bool {
        self.param.is_initialized()
    }

    pub fn id(&self) -> ParamId {
        self.param.id
    }

    pub fn words(&self) -> Result<Vec<i32>> {
        let (words, Self { name, count, .. }) = (words(self.param.val()), self);
        ensure!(words.len() == *count, "a {name} of {} words: expected {count}", words.len());
        Ok(words)
    }
}
