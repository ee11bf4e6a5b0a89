//! Tensor maps, which tell Hopper's copy engine how to cut an array into boxes.

use super::dense::Operands;
use super::format::TILE_COLS;
use super::gpu::Argument;
use super::tiles::View;
use candle_core::Result;
use candle_core::cuda::WrapErr;
use cudarc::driver::sys::{self, CUtensorMap, CUtensorMapDataType, CUtensorMapSwizzle};

impl Argument for CUtensorMap {}

/// Swizzled boxes of one tile's columns.
pub fn of_x(io: &Operands, tokens: usize) -> Result<CUtensorMap> {
    encode(
        io.x,
        (CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16, 2),
        [io.stride, io.tokens],
        [TILE_COLS, tokens],
        CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
    )
}

/// For tiles of one size. A side of a box has at most 256 elements, so those are 8 bytes each.
pub fn of_tiles(tiles: &View, strips: usize, depth: usize) -> Result<CUtensorMap> {
    encode(
        tiles.data,
        (CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT64, 8),
        [tiles.capacity / 8, tiles.per_strip, tiles.strips],
        [tiles.capacity as usize / 8, depth, strips],
        CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_NONE,
    )
}

/// Swizzled boxes of so many inputs and bytes of each, for a layout by input.
pub fn of_inputs(
    tiles: &View,
    row_bytes: usize,
    inputs: usize,
    bytes: usize,
) -> Result<CUtensorMap> {
    let swizzle = match bytes {
        32 => CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_32B,
        64 => CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_64B,
        _ => CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
    };
    let element = (CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT8, 1);
    encode(tiles.data, element, [row_bytes as u32, tiles.cols], [bytes, inputs], swizzle)
}

/// For a contiguous array, with the innermost size first.
fn encode<const RANK: usize>(
    address: u64,
    (element, mut stride): (CUtensorMapDataType, u64),
    sizes: [u32; RANK],
    sides: [usize; RANK],
    swizzle: CUtensorMapSwizzle,
) -> Result<CUtensorMap> {
    let sizes = sizes.map(u64::from);
    let strides = sizes.map(|size| {
        stride *= size;
        stride
    });
    let mut map = std::mem::MaybeUninit::uninit();
    // SAFETY: each array has an entry for every dimension, and success fills the map.
    unsafe {
        sys::cuTensorMapEncodeTiled(
            map.as_mut_ptr(),
            element,
            RANK as u32,
            address as *mut _,
            sizes.as_ptr(),
            strides.as_ptr(),
            sides.map(|side| side as u32).as_ptr(),
            [1; RANK].as_ptr(),
            sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
            swizzle,
            sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        .result()
        .w()?;
        Ok(map.assume_init())
    }
}
