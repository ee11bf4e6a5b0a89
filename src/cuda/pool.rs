//! The pool that a device's tensors and scratch space come from.

use crate::lock::locked;
use candle_core::cuda::WrapErr;
use candle_core::{CudaDevice, Result};
use cudarc::driver::sys::{self, CUmemPool_attribute as Attribute};
use std::collections::btree_map::{BTreeMap, Entry};
use std::sync::Mutex;

const THRESHOLD: Attribute = Attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;

/// One of its counts of bytes, which then becomes `new` if there is one.
fn exchange(device: &CudaDevice, attribute: Attribute, new: Option<u64>) -> Result<u64> {
    let (stream, mut pool, mut bytes) = (device.cuda_stream(), std::ptr::null_mut(), 0u64);
    stream.synchronize().w()?;
    // SAFETY: each of these attributes is one 64-bit number.
    unsafe {
        sys::cuDeviceGetMemPool(&mut pool, stream.context().cu_device()).result().w()?;
        sys::cuMemPoolGetAttribute(pool, attribute, (&raw mut bytes).cast()).result().w()?;
        if let Some(mut new) = new {
            sys::cuMemPoolSetAttribute(pool, attribute, (&raw mut new).cast()).result().w()?;
        }
    }
    Ok(bytes)
}

/// The most bytes that were in use while `body` ran.
pub fn peak_bytes(device: &CudaDevice, body: impl FnOnce() -> Result<()>) -> Result<usize> {
    exchange(device, Attribute::CU_MEMPOOL_ATTR_USED_MEM_HIGH, Some(0))?;
    body()?;
    Ok(exchange(device, Attribute::CU_MEMPOOL_ATTR_USED_MEM_HIGH, None)? as usize)
}

/// What the card has free, and what the pool holds unused.
pub fn free_bytes(device: &CudaDevice) -> Result<usize> {
    let reserved = exchange(device, Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, None)?;
    let idle = reserved.saturating_sub(exchange(
        device,
        Attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT,
        None,
    )?);
    Ok(cudarc::driver::result::mem_get_info().w()?.0 + idle as usize)
}

/// Until it is dropped, the pool keeps freed memory. It would otherwise hand that back whenever the host waits,
/// and each step of training would map all its activations anew.
pub struct Retention(CudaDevice);

/// For each card that has any: how many retentions there are, and its threshold before the first.
static RETAINED: Mutex<BTreeMap<usize, (usize, u64)>> = Mutex::new(BTreeMap::new());

impl Retention {
    pub fn new(device: &CudaDevice) -> Result<Self> {
        match locked(&RETAINED).entry(device.cuda_stream().context().ordinal()) {
            Entry::Occupied(mut others) => others.get_mut().0 += 1,
            Entry::Vacant(first) => {
                first.insert((1, exchange(device, THRESHOLD, Some(u64::MAX))?));
            }
        }
        Ok(Self(device.clone()))
    }
}

impl Drop for Retention {
    fn drop(&mut self) {
        let mut all = locked(&RETAINED);
        let Entry::Occupied(mut own) = all.entry(self.0.cuda_stream().context().ordinal()) else {
            return;
        };
        own.get_mut().0 -= 1;
        if own.get().0 == 0 {
            // A device that fails here has no memory left to hand back.
            drop(exchange(&self.0, THRESHOLD, Some(own.remove().1)));
        }
    }
}
