//! Replaces the swapped layers of any module, by their names.

use super::swap::{Linear, OFFER, Offer};
use crate::error::{Error, Result, in_layer};
use burn::module::{Module, ModuleMapper};

struct Walk<F> {
    change: F,
    path: Vec<String>,
    fault: Option<Error>,
}

/// `change` gets each layer's path, such as `blocks.0.up`, and returns its successor if it is to have one.
pub fn map_layers<M: Module>(
    module: M,
    change: impl FnMut(&str, &Linear) -> Result<Option<Linear>>,
) -> Result<M> {
    let mut walk = Walk { change, path: Vec::new(), fault: None };
    OFFER.set(Offer::Open);
    let module = module.map(&mut walk);
    walk.fault.take().map_or(Ok(module), Err)
}

impl<F> Drop for Walk<F> {
    fn drop(&mut self) {
        OFFER.set(Offer::Closed);
    }
}

impl<F: FnMut(&str, &Linear) -> Result<Option<Linear>>> ModuleMapper for Walk<F> {
    fn enter_module(&mut self, name: &str, _: &str) {
        // The offer is closed meanwhile, since `change` may map modules itself.
        let mut offer = OFFER.take();
        if let (Offer::Made(layer), None) = (&mut offer, &self.fault) {
            let path = self.path.join(".");
            match (self.change)(&path, layer).map_err(in_layer(&path)) {
                Ok(Some(successor)) => **layer = successor,
                Ok(None) => {}
                Err(fault) => self.fault = Some(fault),
            }
        }
        OFFER.set(offer);
        self.path.push(name.into());
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.pop();
    }
}
