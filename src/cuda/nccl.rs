//! An NCCL communicator that another thread can abort. cudarc's own cannot be shared.

use super::Input;
use crate::element::Float;
use crate::error::{Error, fail};
use crate::lock::locked;
use candle_core::cuda::WrapErr;
use candle_core::{CudaDevice, CudaStorage, Result};
use cudarc::nccl::result::{self, NcclError};
use cudarc::nccl::sys::{ncclComm, ncclDataType_t, ncclRedOp_t, ncclUniqueId};
use std::ptr::null_mut;
use std::sync::Mutex;
use std::sync::atomic::{AtomicPtr, Ordering::SeqCst};
use std::time::Duration;

/// What the ranks of one communicator have in common.
pub type Id = [u8; 128];

fn explained(NcclError(code): NcclError) -> Error {
    Error::new(format!(
        "NCCL failed with {code:?}. With NCCL_DEBUG=WARN it says why. It takes one rank for each GPU"
    ))
}

pub fn new_id() -> Result<Id> {
    Ok(bytemuck::cast(result::get_uniqueid().map_err(explained)?.internal))
}

pub struct Communicator {
    device: CudaDevice,
    /// Null once it is aborted.
    handle: AtomicPtr<ncclComm>,
    /// Held during each call.
    turn: Mutex<()>,
}

impl Communicator {
    /// Waits for all ranks, however long that takes.
    pub fn new(device: CudaDevice, id: Id, rank: i32, count: i32) -> Result<Self> {
        device.cuda_stream().context().bind_to_thread().w()?;
        let (mut handle, id) = (null_mut(), ncclUniqueId { internal: bytemuck::cast(id) });
        // SAFETY: the handle is there to be written.
        unsafe { result::comm_init_rank(&raw mut handle, count, id, rank) }.map_err(explained)?;
        Ok(Self { device, handle: handle.into(), turn: Mutex::default() })
    }

    pub fn all_reduce(&self, part: Input) -> Result<CudaStorage> {
        let (gpu, count) = (super::gpu::Gpu::new(&self.device)?, part.count());
        let values = part.all_values(&gpu)?;
        let (sum, _turn) = (gpu.output(values.float, count)?, locked(&self.turn));
        let kind = match values.float {
            Float::F32 => ncclDataType_t::ncclFloat32,
            Float::F16 => ncclDataType_t::ncclFloat16,
            Float::BF16 => ncclDataType_t::ncclBfloat16,
        };
        let (handle, stream) = (self.handle.load(SeqCst), gpu.stream.cu_stream().cast());
        if handle.is_null() {
            fail!("the ranks have parted");
        }
        gpu.stream.context().bind_to_thread().w()?;
        // SAFETY: both hold `count` values of this kind, and the handle is live as the call starts. `abort` takes
        // it from a call only if that is stuck, which NCCL ends by the flag that aborting sets.
        unsafe {
            result::all_reduce(
                values.at as _,
                sum.at as _,
                count,
                kind,
                ncclRedOp_t::ncclSum,
                handle,
                stream,
            )
        }
        .map_err(explained)?;
        gpu.finish(sum)
    }

    /// Ends its kernels, whose results then mean nothing.
    pub fn abort(&self) {
        let handle = self.handle.swap(null_mut(), SeqCst);
        if handle.is_null() {
            return;
        }
        // A call that does not return in a second waits for a rank that has gone. Aborting is NCCL's way to end it.
        let _turn = (0..100).find_map(|_| {
            self.turn.try_lock().inspect_err(|_| std::thread::sleep(Duration::from_millis(10))).ok()
        });
        // SAFETY: no later call gets the handle.
        drop(unsafe { result::comm_abort(handle) });
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        self.abort();
    }
}
