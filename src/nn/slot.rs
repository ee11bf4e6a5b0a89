//! A place in a model whose layer can be replaced from outside, while the model only borrows it.

use super::input::{Apply, Input};
use candle_core::{Result, Tensor};
use std::sync::{Arc, OnceLock, PoisonError, RwLock};

/// Takes a layer's calls for a while: to watch its inputs, or to train it.
pub(crate) type Hook = Arc<dyn Fn(Input) -> Result<Tensor> + Send + Sync>;

pub(crate) struct Slot<L>(RwLock<(Arc<L>, Option<Hook>)>);

impl<L> Slot<L> {
    pub fn new(layer: L) -> Self {
        Self(RwLock::new((Arc::new(layer), None)))
    }

    /// No lock is held while a layer runs, since its threads may call other layers meanwhile.
    fn state(&self) -> (Arc<L>, Option<Hook>) {
        self.0.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub fn current(&self) -> Arc<L> {
        self.state().0
    }

    pub fn replace(&self, layer: L) {
        self.0.write().unwrap_or_else(PoisonError::into_inner).0 = Arc::new(layer);
    }

    pub fn set_hook(&self, hook: Option<Hook>) {
        self.0.write().unwrap_or_else(PoisonError::into_inner).1 = hook;
    }
}

impl<L: Apply> Apply for Slot<L> {
    fn apply(&self, input: Input) -> Result<Tensor> {
        match self.state() {
            (_, Some(hook)) => hook(input),
            (layer, None) => layer.apply(input),
        }
    }
}

/// Values that references were given into, which must outlive their replacement. A clone starts empty.
pub(crate) struct KeepAlive<T>(OnceLock<(Arc<T>, Box<KeepAlive<T>>)>);

impl<T> KeepAlive<T> {
    /// `value`, which then stays in memory as long as this does.
    pub fn keep(&self, value: Arc<T>) -> &T {
        let mut link = self;
        loop {
            let (kept, next) = link.0.get_or_init(|| (value.clone(), Box::default()));
            if Arc::ptr_eq(kept, &value) {
                return kept;
            }
            link = next;
        }
    }
}

impl<T> Default for KeepAlive<T> {
    fn default() -> Self {
        Self(OnceLock::new())
    }
}

impl<T> Clone for KeepAlive<T> {
    fn clone(&self) -> Self {
        Self::default()
    }
}
