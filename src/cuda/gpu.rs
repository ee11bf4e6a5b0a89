//! Loads the kernels onto a device and launches them.

use crate::error::ensure;
use crate::lock::locked;
use candle_core::cuda::WrapErr;
use candle_core::{CudaDevice, Result};
use cudarc::driver::sys::{self, CUdevice_attribute as DeviceAttribute, CUlaunchAttributeID};
use cudarc::driver::{CudaContext, CudaFunction, CudaModule, CudaStream};
use std::cell::Cell;
use std::collections::HashMap;
use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

/// One file of `kernels/`, compiled for Hopper and for every other GPU.
#[derive(Clone, Copy)]
pub struct Source {
    pub name: &'static str,
    pub hopper: &'static [u8],
    pub portable: &'static [u8],
}

macro_rules! source {
    ($name:literal) => {
        $crate::cuda::gpu::Source {
            name: $name,
            hopper: include_bytes!(concat!(env!("OUT_DIR"), "/", $name, ".hopper")),
            portable: include_bytes!(concat!(env!("OUT_DIR"), "/", $name, ".portable")),
        }
    };
}
pub(super) use source;

pub static ROWS: Source = source!("rows");

thread_local! {
    static IMITATED: Cell<Option<Card>> = const { Cell::new(None) };
}

/// The limits of a GPU that is not Hopper, for tests that have another one at hand.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Card {
    /// Its multiprocessors.
    pub processors: usize,
    /// The most shared memory of a thread block, in KiB.
    pub shared_kib: usize,
}

impl Card {
    /// Runs `body` with this thread's launches planned for this card, and on the code for sm_80. One
    /// that asks for more shared memory fails, as it would there.
    pub fn scope<R>(self, body: impl FnOnce() -> R) -> R {
        let before = IMITATED.replace(Some(self));
        let result = body();
        IMITATED.set(before);
        result
    }
}

/// What the tile kernels hold besides their dynamic shared memory.
const STATIC_SHARED_BYTES: usize = 1024;

/// What the choice of a kernel depends on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Chip {
    pub is_hopper: bool,
    pub processors: usize,
    /// The most dynamic shared memory that a block may ask for.
    pub shared_bytes: usize,
    /// On Hopper, the multiprocessors that clusters of one to four blocks can fill. A cluster stays inside
    /// one of the chip's groups, whose sizes differ from card to card.
    pub cluster_reach: [usize; 4],
    /// Whether its memory is wider than an H100's, so that decoding binds sooner.
    pub has_wide_memory: bool,
}

struct Library {
    chip: Chip,
    context: Arc<CudaContext>,
    loaded: Mutex<Loaded>,
}

#[derive(Default)]
struct Loaded {
    modules: HashMap<&'static str, Arc<CudaModule>>,
    functions: HashMap<(&'static str, String), CudaFunction>,
}

impl Library {
    /// Libraries last as long as the process, as the captured graphs that name their kernels may.
    fn of(context: &Arc<CudaContext>) -> Result<&'static Self> {
        type Key = (usize, Option<Card>);
        static ALL: Mutex<Vec<(Key, &Library)>> = Mutex::new(Vec::new());
        let key = (context.cu_ctx() as usize, IMITATED.get());
        let mut all = locked(&ALL);
        if let Some(&(_, library)) = all.iter().find(|entry| entry.0 == key) {
            return Ok(library);
        }
        let (major, minor) = context.compute_capability().w()?;
        ensure!(
            major >= 8,
            "this GPU is sm_{major}{minor}: expected sm_80 (Ampere) or later. Use a newer GPU, or \
             the CPU: `Device::Cpu` in a program, and `--device cpu` on the command line"
        );
        let attribute = |which| context.attribute(which).w().map(|value| value as usize);
        let processors = attribute(DeviceAttribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
        let shared =
            attribute(DeviceAttribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?;
        let chip = Chip {
            cluster_reach: [processors; 4],
            has_wide_memory: attribute(
                DeviceAttribute::CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH,
            )? > 5120,
            is_hopper: (major, minor) == (9, 0) && key.1.is_none(),
            processors: key.1.map_or(processors, |card| card.processors),
            shared_bytes: key.1.map_or(shared, |card| shared.min(card.shared_kib << 10))
                - STATIC_SHARED_BYTES,
        };
        let mut library = Self { chip, context: context.clone(), loaded: Mutex::default() };
        for size in (2..=4).filter(|_| chip.is_hopper) {
            library.chip.cluster_reach[size - 1] = size * library.most_clusters(size)?;
        }
        let library = &*Box::leak(Box::new(library));
        all.push((key, library));
        Ok(library)
    }

    /// How many run at once if each block has a multiprocessor to itself. Any kernel serves to ask.
    fn most_clusters(&self, size: usize) -> Result<usize> {
        self.context.bind_to_thread().w()?;
        let function = self.function(&ROWS, "copy_rows".into(), true)?;
        let grid = Grid {
            shared_bytes: self.chip.shared_bytes,
            cluster: size,
            ..Grid::new([size, 1], [32, 1, 1])
        };
        let mut count = 0;
        // SAFETY: the function is loaded, and the count is there to be written.
        grid.configured(null_mut(), |config| unsafe {
            sys::cuOccupancyMaxActiveClusters(&raw mut count, function, config)
        })?;
        Ok((count as usize).max(1))
    }

    fn function(&self, source: &Source, name: String, is_dynamic: bool) -> Result<sys::CUfunction> {
        let mut loaded = locked(&self.loaded);
        let key = (source.name, name);
        if let Some(function) = loaded.functions.get(&key) {
            return Ok(function.cu_function());
        }
        if !loaded.modules.contains_key(source.name) {
            let image = if self.chip.is_hopper { source.hopper } else { source.portable };
            let image = cudarc::nvrtc::Ptx::from_binary(image.to_vec());
            loaded.modules.insert(source.name, self.context.load_module(image).w()?);
        }
        let function = loaded.modules[source.name].load_function(&key.1).w()?;
        if is_dynamic {
            let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            let room = self.chip.shared_bytes + STATIC_SHARED_BYTES;
            function.set_attribute(limit, room as i32 - function.shared_size_bytes().w()?).w()?;
        }
        Ok(loaded.functions.entry(key).or_insert(function).cu_function())
    }
}

/// A value that is passed to a kernel as it lies in memory.
pub trait Argument {}
impl Argument for u32 {}
impl Argument for u64 {}
impl Argument for f32 {}
impl<T: Argument, const N: usize> Argument for [T; N] {}

/// Makes a struct an [`Argument`], and asserts its size and offsets. Its twin in `kernels/` asserts
/// the same numbers.
macro_rules! shared_layout {
    ($type:ty, $size:literal, $($field:tt: $offset:literal),+) => {
        impl $crate::cuda::gpu::Argument for $type {}
        const _: () = assert!(
            size_of::<$type>() == $size $(&& std::mem::offset_of!($type, $field) == $offset)+
        );
    };
}
pub(super) use shared_layout;

#[derive(Debug, Clone, Copy)]
pub struct Grid {
    pub blocks: [usize; 2],
    pub threads: [usize; 3],
    pub shared_bytes: usize,
    pub cluster: usize,
    /// For kernels that call `await_earlier_kernels` before they touch anything but weights.
    pub starts_early: bool,
}

impl Grid {
    pub fn new(blocks: [usize; 2], threads: [usize; 3]) -> Self {
        Self { blocks, threads, shared_bytes: 0, cluster: 1, starts_early: false }
    }

    /// At least `count` threads in a line.
    pub fn threads(count: usize) -> Self {
        Self::new([count.div_ceil(256), 1], [256, 1, 1])
    }

    fn configured(
        &self,
        stream: sys::CUstream,
        call: impl FnOnce(&sys::CUlaunchConfig) -> sys::CUresult,
    ) -> Result<()> {
        let mut attributes = Vec::new();
        let mut set = |id, words: [u32; 3]| {
            // SAFETY: the attribute is plain numbers, and its value is a union of at least three words.
            attributes.push(unsafe {
                let mut attribute = sys::CUlaunchAttribute { id, ..std::mem::zeroed() };
                (&raw mut attribute.value).cast::<[u32; 3]>().write(words);
                attribute
            });
        };
        if self.cluster > 1 {
            let size = [self.cluster as u32, 1, 1];
            set(CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, size);
        }
        if self.starts_early {
            set(
                CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                [1, 0, 0],
            );
        }
        let config = sys::CUlaunchConfig {
            gridDimX: self.blocks[0] as u32,
            gridDimY: self.blocks[1] as u32,
            gridDimZ: 1,
            blockDimX: self.threads[0] as u32,
            blockDimY: self.threads[1] as u32,
            blockDimZ: self.threads[2] as u32,
            sharedMemBytes: self.shared_bytes as u32,
            hStream: stream,
            attrs: attributes.as_mut_ptr(),
            numAttrs: attributes.len() as u32,
        };
        call(&config).result().w()
    }
}

/// The most blocks along a grid's second axis.
pub const GRID_HEIGHT: usize = 65_535;

pub struct Gpu {
    pub device: CudaDevice,
    pub stream: Arc<CudaStream>,
    library: &'static Library,
}

impl Gpu {
    pub fn new(device: &CudaDevice) -> Result<Self> {
        let stream = device.cuda_stream();
        Ok(Self { device: device.clone(), library: Library::of(stream.context())?, stream })
    }

    pub fn chip(&self) -> Chip {
        self.library.chip
    }

    /// An empty grid launches nothing.
    ///
    /// # Safety
    /// The arguments are the kernel's, and the memory that they name is as it expects.
    pub unsafe fn launch(
        &self,
        source: &Source,
        name: impl Into<String>,
        grid: Grid,
        arguments: &[&dyn Argument],
    ) -> Result<()> {
        if grid.blocks.contains(&0) {
            return Ok(());
        }
        self.stream.context().bind_to_thread().w()?;
        let function = self.library.function(source, name.into(), grid.shared_bytes > 0)?;
        let address = |argument: &&dyn Argument| std::ptr::from_ref(*argument) as *mut c_void;
        let mut addresses: Vec<_> = arguments.iter().map(address).collect();
        let grid = Grid { starts_early: grid.starts_early && self.chip().is_hopper, ..grid };
        // SAFETY: the caller's; the driver copies the arguments before it returns.
        grid.configured(self.stream.cu_stream(), |config| unsafe {
            sys::cuLaunchKernelEx(config, function, addresses.as_mut_ptr(), null_mut())
        })
    }
}
