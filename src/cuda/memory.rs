//! Device memory, as the addresses that kernels take.

use super::gpu::{Argument, GRID_HEIGHT, Gpu, Grid, ROWS};
use crate::element::{Element, Float, with_element};
use crate::error::fail;
use bytemuck::Pod;
use candle_core::cuda::{CudaDType, CudaStorageSlice, WrapErr};
use candle_core::{CudaStorage, Layout, Result};
use cudarc::driver::{CudaSlice, DevicePtr, DevicePtrMut, DeviceRepr};

/// Bytes that the crate owns.
pub struct Buffer {
    bytes: CudaSlice<u8>,
    pub at: u64,
}

impl Buffer {
    pub fn size(&self) -> usize {
        self.bytes.len()
    }
}

/// Memory that kernels are about to fill, and that then becomes a tensor.
pub struct Output {
    storage: CudaStorage,
    pub at: u64,
}

/// Contiguous values of a tensor, or of a buffer.
#[derive(Debug, Clone, Copy)]
pub struct Values {
    pub at: u64,
    pub float: Float,
}

/// A matrix whose rows start at multiples of 16 bytes, and are padded with zeros to get there.
pub struct Aligned {
    pub at: u64,
    pub stride: usize,
    pub _copy: Option<Buffer>,
}

pub fn aligned_stride(cols: usize, float: Float) -> usize {
    cols.next_multiple_of(16 / float.bytes())
}

macro_rules! with_slice {
    ($slice:expr, $name:ident => $body:expr) => {
        match $slice {
            CudaStorageSlice::U8($name) => $body,
            CudaStorageSlice::U32($name) => $body,
            CudaStorageSlice::F32($name) => $body,
            CudaStorageSlice::F64($name) => $body,
            CudaStorageSlice::F16($name) => $body,
            CudaStorageSlice::BF16($name) => $body,
            _ => fail!("a tensor of a type that no kernel takes: expected f32, f16 or bf16"),
        }
    };
}

impl Gpu {
    /// Holds stale bytes. It comes from the stream's pool, so scratch is shared by all layers.
    pub fn buffer(&self, size: usize) -> Result<Buffer> {
        // SAFETY: any bytes are valid.
        let bytes = unsafe { self.device.alloc::<u8>(size.max(1)) }?;
        let at = bytes.device_ptr(&self.stream).0;
        Ok(Buffer { bytes, at })
    }

    pub fn zeroed(&self, size: usize) -> Result<Buffer> {
        let mut buffer = self.buffer(size)?;
        self.stream.memset_zeros(&mut buffer.bytes).w()?;
        Ok(buffer)
    }

    pub fn upload<T: Pod>(&self, items: &[T]) -> Result<Buffer> {
        let mut buffer = self.buffer(size_of_val(items))?;
        if !items.is_empty() {
            self.stream.memcpy_htod(bytemuck::cast_slice::<T, u8>(items), &mut buffer.bytes).w()?;
        }
        Ok(buffer)
    }

    pub fn copy(&self, buffer: &Buffer) -> Result<Buffer> {
        let mut copy = self.buffer(buffer.size())?;
        self.stream.memcpy_dtod(&buffer.bytes, &mut copy.bytes).w()?;
        Ok(copy)
    }

    /// # Safety
    /// Both addresses have so many bytes.
    pub unsafe fn copy_bytes(&self, from: u64, to: u64, count: usize) -> Result<()> {
        self.stream.context().bind_to_thread().w()?;
        // SAFETY: the caller's.
        unsafe {
            cudarc::driver::result::memcpy_dtod_async(to, from, count, self.stream.cu_stream())
        }
        .w()
    }

    /// The first so many bytes of each buffer, one after another.
    pub fn joined(&self, parts: &[(&Buffer, usize)]) -> Result<Buffer> {
        let (whole, mut filled) = (self.buffer(parts.iter().map(|part| part.1).sum())?, 0);
        for &(part, count) in parts {
            assert!(count <= part.size());
            // SAFETY: the part was just checked, and the whole sized.
            unsafe { self.copy_bytes(part.at, whole.at + filled, count) }?;
            filled += count as u64;
        }
        Ok(whole)
    }

    pub fn upload_values(&self, values: &[f32], float: Float) -> Result<Buffer> {
        self.upload(&float.to_bytes(values))
    }

    pub fn download<T: Pod>(&self, buffer: &Buffer, count: usize) -> Result<Vec<T>> {
        let mut items = vec![T::zeroed(); count];
        if count > 0 {
            let bytes = bytemuck::cast_slice_mut::<T, u8>(&mut items);
            self.stream.memcpy_dtoh(&buffer.bytes.slice(..bytes.len()), bytes).w()?;
            self.stream.synchronize().w()?;
        }
        Ok(items)
    }

    pub fn download_values(&self, buffer: &Buffer, count: usize, float: Float) -> Result<Vec<f32>> {
        with_element!(float, T => {
            Ok(self.download::<T>(buffer, count)?.into_iter().map(T::widen).collect())
        })
    }

    pub fn output_of<T: CudaDType + DeviceRepr>(&self, count: usize) -> Result<Output> {
        // SAFETY: any bytes are valid numbers.
        let slice = unsafe { self.device.alloc::<T>(count.max(1)) }?;
        let at = slice.device_ptr(&self.stream).0;
        Ok(Output { storage: CudaStorage::wrap_cuda_slice(slice, self.device.clone()), at })
    }

    pub fn output(&self, float: Float, count: usize) -> Result<Output> {
        with_element!(float, T => self.output_of::<T>(count))
    }

    pub fn clear(&self, output: &mut Output) -> Result<()> {
        with_slice!(&mut output.storage.slice, slice => self.stream.memset_zeros(slice).w())
    }

    /// Tells other streams, where there are any, that the kernels launched so far write it.
    pub fn finish(&self, mut output: Output) -> Result<CudaStorage> {
        with_slice!(&mut output.storage.slice, slice => drop(slice.device_ptr_mut(&self.stream)));
        Ok(output.storage)
    }

    /// Where a tensor's first element is. The stream now waits for whatever writes it.
    pub fn address(&self, storage: &CudaStorage, layout: &Layout) -> Result<u64> {
        fn size<T>(_: &CudaSlice<T>) -> usize {
            size_of::<T>()
        }
        Ok(with_slice!(&storage.slice, slice => {
            slice.device_ptr(&self.stream).0 + (layout.start_offset() * size(slice)) as u64
        }))
    }

    /// # Safety
    /// `from` holds `rows` rows of `cols` values, `from_stride` apart, and `to` has room for `rows`
    /// of `to_stride`.
    pub unsafe fn copy_rows(
        &self,
        (from, from_stride): (Values, usize),
        (to, to_stride): (u64, usize),
        (rows, cols): (usize, usize),
    ) -> Result<()> {
        let words = |count: usize| (count * from.float.bytes() / 2) as u32;
        let mut grid = Grid::threads(words(to_stride) as usize);
        grid.blocks[1] = rows.min(GRID_HEIGHT);
        let (width, rows) = (words(cols), rows as u32);
        // SAFETY: the caller's.
        unsafe {
            self.launch(
                &ROWS,
                "copy_rows",
                grid,
                &[&from.at, &words(from_stride), &width, &to, &words(to_stride), &rows],
            )
        }
    }

    /// Writes `from` times its columns' scales to `to`, which may be the same memory.
    ///
    /// # Safety
    /// Both hold `rows × stride` values of 16 bits, and `scales` a row of them.
    pub unsafe fn scale_inputs(
        &self,
        from: Values,
        scales: &Buffer,
        to: u64,
        (rows, stride): (usize, usize),
    ) -> Result<()> {
        let bytes = if stride.is_multiple_of(8) && from.at.is_multiple_of(16) { 16 } else { 2 };
        let width = 2 * stride / bytes;
        let grid = Grid::new([width.div_ceil(128), rows.div_ceil(4).min(GRID_HEIGHT)], [128, 1, 1]);
        let name = format!("scale_inputs_{}_{bytes}", from.float.name());
        let arguments: [&dyn Argument; _] =
            [&from.at, &scales.at, &to, &(width as u32), &(rows as u32)];
        // SAFETY: the caller's.
        unsafe { self.launch(&ROWS, name, Grid { starts_early: true, ..grid }, &arguments) }
    }

    /// # Safety
    /// `x` holds `rows × cols` values.
    pub unsafe fn align(&self, x: Values, (rows, cols): (usize, usize)) -> Result<Aligned> {
        let stride = aligned_stride(cols, x.float);
        if stride == cols && x.at.is_multiple_of(16) {
            return Ok(Aligned { at: x.at, stride, _copy: None });
        }
        let copy = self.buffer(rows * stride * x.float.bytes())?;
        // SAFETY: the caller's, and the copy was just sized.
        unsafe { self.copy_rows((x, cols), (copy.at, stride), (rows, cols)) }?;
        Ok(Aligned { at: copy.at, stride, _copy: Some(copy) })
    }
}

/// cudarc records its event as the guard beside an address is dropped.
pub fn record_read(storage: &CudaStorage) {
    let stream = storage.device.cuda_stream();
    let record = || -> Result<()> {
        with_slice!(&storage.slice, slice => drop(slice.device_ptr(&stream)));
        Ok(())
    };
    // No kernel has read a tensor of another type.
    record().unwrap_or(());
}
