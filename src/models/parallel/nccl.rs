//! Ranks that are processes with a GPU each.

use super::Ranks;
use super::heartbeat::Heartbeat;
use crate::cuda::nccl::{Communicator, new_id};
use crate::error::{ensure, fail};
use crate::ops::storage::{tensor_of, with_input};
use candle_core::{Device, Result, Storage, Tensor};
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::Duration;

const MEETING_TIME: Duration = Duration::from_secs(120);
const WATCH_INTERVAL: Duration = Duration::from_millis(50);

/// [`Ranks`] over NCCL, with one process and one GPU for each.
///
/// When a rank's process ends, however it does, the sums that lack its part fail in all the others. So they
/// do when a pass fails in one rank, or its machine is silent for a minute.
pub struct NcclRanks {
    rank: usize,
    world_size: usize,
    device: Device,
    state: Arc<State>,
}

struct State {
    communicator: Communicator,
    heartbeat: Arc<Heartbeat>,
    /// How many this rank has started.
    sums: AtomicU64,
    /// Until NCCL has connected, every rank is needed.
    is_ready: AtomicBool,
}

impl NcclRanks {
    /// Waits up to two minutes for all ranks. Rank 0 listens at `address`, and the others connect to it.
    /// Unless that is a loopback address, they prove to each other that they have the same `CANDLE_SPARSE_SECRET` in
    /// their environments. Their traffic is not encrypted.
    ///
    /// # Errors
    /// If a rank does not come or dies, two have one number or one GPU, or the device is no GPU.
    pub fn join(
        address: SocketAddr,
        rank: usize,
        world_size: usize,
        device: &Device,
    ) -> Result<Self> {
        let Device::Cuda(gpu) = device.clone() else {
            fail!("a rank on {device:?}: expected a CUDA device")
        };
        ensure!(i32::try_from(world_size).is_ok(), "{world_size} ranks: expected fewer");
        let mut id = if rank == 0 { new_id()? } else { [0; _] };
        let secret = std::env::var_os("CANDLE_SPARSE_SECRET").unwrap_or_default();
        let heartbeat = Heartbeat::meet(
            (address, secret.as_encoded_bytes()),
            [rank as u64, world_size as u64],
            &mut id,
            MEETING_TIME,
        )?;
        let started = Communicator::new(gpu, id, rank as i32, world_size as i32);
        let communicator = started.inspect_err(|_| heartbeat.leave(0))?;
        let state =
            Arc::new(State { communicator, heartbeat, sums: 0.into(), is_ready: false.into() });
        let watched = Arc::downgrade(&state);
        std::thread::spawn(move || watch(&watched));
        if let Err(error) = state.communicator.wait() {
            let cause = state.heartbeat.check(1).map_or_else(Into::into, |()| error);
            state.heartbeat.leave(0);
            return Err(cause);
        }
        state.is_ready.store(true, SeqCst);
        Ok(Self { rank, world_size, device: device.clone(), state })
    }
}

/// A kernel that waits for a missing part ends only when its communicator is aborted.
fn watch(state: &Weak<State>) {
    while let Some(state) = state.upgrade() {
        if state
            .heartbeat
            .check(state.sums.load(SeqCst).max(u64::from(!state.is_ready.load(SeqCst))))
            .is_err()
        {
            return state.communicator.abort();
        }
        drop(state);
        std::thread::sleep(WATCH_INTERVAL);
    }
}

impl Ranks for NcclRanks {
    fn rank(&self) -> usize {
        self.rank
    }

    fn world_size(&self) -> usize {
        self.world_size
    }

    fn all_reduce(&self, part: &Tensor) -> Result<Tensor> {
        let State { communicator, heartbeat, sums, .. } = &*self.state;
        ensure!(
            !part.track_op(),
            "gradients do not pass between ranks: expected a constant tensor"
        );
        let number = sums.fetch_add(1, SeqCst) + 1;
        let sum = with_input(part, |part| communicator.all_reduce(part));
        // The others would wait for a part that never comes.
        let sum = heartbeat
            .check(number)
            .map_err(Into::into)
            .and(sum)
            .inspect_err(|_| heartbeat.leave(number - 1))?;
        Ok(tensor_of(Storage::Cuda(sum), part.shape()))
    }

    fn confirm(&self) -> Result<()> {
        let waited = self.device.synchronize();
        self.state.heartbeat.check(self.state.sums.load(SeqCst))?;
        waited
    }

    fn abandon(&self) {
        self.state.heartbeat.leave(0)
    }
}

impl Drop for NcclRanks {
    fn drop(&mut self) {
        let finished = if self.confirm().is_ok() { self.state.sums.load(SeqCst) } else { 0 };
        self.state.heartbeat.leave(finished);
        self.state.communicator.abort();
    }
}

impl std::fmt::Debug for NcclRanks {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "NcclRanks[{} of {}]", self.rank, self.world_size)
    }
}
