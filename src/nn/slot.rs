//! A place in a model whose layer can be replaced from outside, while the model only borrows it.

use candle_core::{Module, Result, Tensor};
use std::sync::{Arc, OnceLock, PoisonError, RwLock};

/// Takes a layer's calls for a while: to watch its inputs, or to train it.
pub(crate) type StandIn = Arc<dyn Fn(&Tensor) -> Result<Tensor> + Send + Sync>;

pub(crate) struct Slot<L>(RwLock<(Arc<L>, Option<StandIn>)>);

impl<L> Slot<L> {
    pub fn new(layer: L) -> Self {
        Self(RwLock::new((Arc::new(layer), None)))
    }

    /// No lock is held while a layer runs, since its threads may call other layers meanwhile.
    fn state(&self) -> (Arc<L>, Option<StandIn>) {
        self.0.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub fn current(&self) -> Arc<L> {
        self.state().0
    }

    pub fn replace(&self, layer: Arc<L>) {
        self.0.write().unwrap_or_else(PoisonError::into_inner).0 = layer;
    }

    pub fn divert(&self, stand_in: Option<StandIn>) {
        self.0.write().unwrap_or_else(PoisonError::into_inner).1 = stand_in;
    }
}

/// A model's hold on a slot.
pub(crate) struct Tenant<L> {
    pub slot: Arc<Slot<L>>,
    lent: Lent<L>,
}

/// The layers that references were given into, which must outlive their replacement.
struct Lent<L>(OnceLock<(Arc<L>, Box<Lent<L>>)>);

impl<L> Tenant<L> {
    pub fn new(slot: Arc<Slot<L>>) -> Self {
        Self { slot, lent: Lent(OnceLock::new()) }
    }

    /// The present layer, which then stays in memory as long as this does.
    pub fn lend(&self) -> &L {
        let (current, mut link) = (self.slot.current(), &self.lent);
        loop {
            let (layer, next) =
                link.0.get_or_init(|| (current.clone(), Lent(OnceLock::new()).into()));
            if Arc::ptr_eq(layer, &current) {
                return layer;
            }
            link = next;
        }
    }
}

impl<L: Module> Module for Tenant<L> {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        match self.slot.state() {
            (_, Some(stand_in)) => stand_in(x),
            (layer, None) => layer.forward(x),
        }
    }
}

impl<L> Clone for Tenant<L> {
    fn clone(&self) -> Self {
        Self::new(self.slot.clone())
    }
}

impl<L: std::fmt::Debug> std::fmt::Debug for Tenant<L> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.slot.current().fmt(f)
    }
}
