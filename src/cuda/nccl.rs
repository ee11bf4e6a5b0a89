//! An NCCL communicator that another thread can abort. NCCL allows that only while no call is inside it, so this one
//! never blocks: its calls return at once, and are then polled.

use super::Input;
use crate::element::Float;
use crate::error::{Error, fail};
use crate::lock::locked;
use candle_core::cuda::WrapErr;
use candle_core::{CudaDevice, CudaStorage, Result};
use cudarc::nccl::result::{self, NcclError};
use cudarc::nccl::sys::{
    self, ncclComm, ncclConfig_t, ncclDataType_t, ncclRedOp_t, ncclResult_t, ncclUniqueId,
};
use std::ptr::{NonNull, null_mut};
use std::sync::Mutex;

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
    /// Locked during each call into NCCL, and `None` once it is aborted.
    handle: Mutex<Option<NonNull<ncclComm>>>,
    /// Locked from the start of a sum until it is queued.
    turn: Mutex<()>,
}

// SAFETY: NCCL lets any thread use a communicator, one at a time, and the mutex sees to that.
unsafe impl Send for Communicator {}
// SAFETY: as above.
unsafe impl Sync for Communicator {}

/// Whether a call has finished.
fn is_done(code: ncclResult_t) -> Result<bool> {
    match code {
        ncclResult_t::ncclSuccess => Ok(true),
        ncclResult_t::ncclInProgress => Ok(false),
        _ => Err(explained(NcclError(code)).into()),
    }
}

impl Communicator {
    /// Starts to connect. It is ready once `wait` returns.
    pub fn new(device: CudaDevice, id: Id, rank: i32, count: i32) -> Result<Self> {
        device.cuda_stream().context().bind_to_thread().w()?;
        let (mut handle, id) = (null_mut(), ncclUniqueId { internal: bytemuck::cast(id) });
        // SAFETY: the config holds only numbers and pointers.
        let mut config: ncclConfig_t = unsafe { std::mem::zeroed() };
        // The config of NCCL 2.14, which ends with `blocking`. Later versions fill in their defaults.
        (config.size, config.magic, config.version) =
            (std::mem::offset_of!(ncclConfig_t, cgaClusterSize), 0xcafe_beef, 21400);
        // SAFETY: the handle is there to be written, and the config is as large as it says.
        let code = unsafe {
            sys::ncclCommInitRankConfig(&raw mut handle, count, id, rank, &raw mut config)
        };
        let new = Self { device, handle: NonNull::new(handle).into(), turn: Mutex::default() };
        is_done(code).map(|_| new)
    }

    fn call(&self, call: impl FnOnce(*mut ncclComm) -> ncclResult_t) -> Result<bool> {
        match *locked(&self.handle) {
            Some(handle) => is_done(call(handle.as_ptr())),
            None => fail!("the ranks have parted"),
        }
    }

    /// Until the last call has finished, or another thread aborts it.
    pub fn wait(&self) -> Result<()> {
        let state = |handle| {
            let mut state = ncclResult_t::ncclSuccess;
            // SAFETY: the handle is live, and the state is there to be written.
            let code = unsafe { sys::ncclCommGetAsyncError(handle, &raw mut state) };
            if code == ncclResult_t::ncclSuccess { state } else { code }
        };
        while !self.call(state)? {
            std::thread::yield_now();
        }
        Ok(())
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
        let (stream, operation) = (gpu.stream.cu_stream().cast(), ncclRedOp_t::ncclSum);
        gpu.stream.context().bind_to_thread().w()?;
        // SAFETY: both hold `count` values of this kind, and the handle is live.
        let start = |handle| unsafe {
            sys::ncclAllReduce(values.at as _, sum.at as _, count, kind, operation, handle, stream)
        };
        if !self.call(start)? {
            self.wait()?;
        }
        gpu.finish(sum)
    }

    /// Ends its kernels, whose results then mean nothing.
    pub fn abort(&self) {
        if let Some(handle) = locked(&self.handle).take() {
            // SAFETY: no call is inside NCCL with this handle, and no later one gets it.
            drop(unsafe { result::comm_abort(handle.as_ptr()) });
        }
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        self.abort();
    }
}
