//! The bytes of sparse activations. `docs/formats.md` describes them.

use super::{MAX_DIM, MAX_ENTRIES};
use crate::element::Float;
use crate::error::{Result, ensure, fail};

const MAGIC: &[u8; 4] = b"CSAC";
const VERSION: u16 = 1;
const FIXED_BYTES: usize = 12;
/// In the order of their codes.
const FLOATS: [Float; 3] = [Float::F32, Float::F16, Float::BF16];

pub fn index_bytes(width: usize) -> usize {
    if width <= 1 << 16 { 2 } else { 4 }
}

pub fn encode_indices(indices: &[u32], width: usize) -> Vec<u8> {
    match index_bytes(width) {
        2 => indices.iter().flat_map(|&index| (index as u16).to_le_bytes()).collect(),
        _ => indices.iter().flat_map(|index| index.to_le_bytes()).collect(),
    }
}

pub fn decode_indices(bytes: &[u8], width: usize) -> Vec<u32> {
    match index_bytes(width) {
        2 => bytes.as_chunks().0.iter().map(|&pair| u16::from_le_bytes(pair).into()).collect(),
        _ => bytes.as_chunks().0.iter().map(|&four| u32::from_le_bytes(four)).collect(),
    }
}

/// The tokens and the width of a dense shape, if `k` of each token can be kept within the limits.
pub fn check_selection(dims: &[usize], k: usize) -> Result<(usize, usize)> {
    let Some((&width, outer)) = dims.split_last() else {
        fail!("a shape of []: expected [.., width]")
    };
    // Zeros are left out, so that the other sizes of an empty shape are bounded too.
    let bound = outer
        .iter()
        .filter(|&&size| size > 0)
        .try_fold(k.max(1), |all, &size| all.checked_mul(size));
    ensure!(k <= width, "k is {k}: expected at most {width}, the width");
    ensure!(
        dims.len() <= 255
            && width <= MAX_DIM
            && bound.is_some_and(|entries| entries <= MAX_ENTRIES),
        "{k} of each token of {dims:?}: expected at most 255 dimensions, a width of {MAX_DIM} and \
         {MAX_ENTRIES} entries"
    );
    Ok((outer.iter().product(), width))
}

pub struct Encoded<'a> {
    /// The dense shape.
    pub dims: Vec<usize>,
    pub k: usize,
    pub float: Float,
    pub indices: &'a [u8],
    pub values: &'a [u8],
}

impl<'a> Encoded<'a> {
    pub fn to_bytes(&self) -> Vec<u8> {
        let code = FLOATS.iter().position(|&known| known == self.float).unwrap_or(0) as u8;
        let dims: Vec<u8> =
            self.dims.iter().flat_map(|&size| (size as u64).to_le_bytes()).collect();
        let (rank, k) = (self.dims.len() as u8, (self.k as u32).to_le_bytes());
        [MAGIC, &VERSION.to_le_bytes()[..], &[code, rank], &k, &dims, self.indices, self.values]
            .concat()
    }

    /// Checks everything, and allocates nothing that the buffer's own length does not bound.
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        let length = bytes.len();
        let Some((&[m0, m1, m2, m3, v0, v1, code, rank, k @ ..], rest)) =
            bytes.split_first_chunk::<FIXED_BYTES>()
        else {
            fail!("{length} bytes: expected a header of at least {FIXED_BYTES}");
        };
        let (magic, version, k) =
            ([m0, m1, m2, m3], u16::from_le_bytes([v0, v1]), u32::from_le_bytes(k) as usize);
        ensure!(
            &magic == MAGIC,
            "bytes that start \"{}\": expected \"CSAC\"",
            magic.escape_ascii()
        );
        ensure!(
            version == VERSION,
            "format version {version}: expected {VERSION}. Update candle-sparse"
        );
        let Some(&float) = FLOATS.get(usize::from(code)) else {
            fail!("dtype code {code}: expected 0, 1 or 2")
        };
        let header = FIXED_BYTES + 8 * usize::from(rank);
        let Some((dims, body)) = rest.split_at_checked(header - FIXED_BYTES) else {
            fail!("{length} bytes: expected a header of {header}");
        };
        let size =
            |&bytes: &[u8; 8]| usize::try_from(u64::from_le_bytes(bytes)).unwrap_or(usize::MAX);
        let dims: Vec<usize> = dims.as_chunks().0.iter().map(size).collect();
        let (tokens, width) = check_selection(&dims, k)?;
        let expected =
            header as u64 + (tokens * k) as u64 * (index_bytes(width) + float.bytes()) as u64;
        ensure!(
            length as u64 == expected,
            "{length} bytes: expected {expected} for {k} of each token of {dims:?}"
        );
        let (indices, values) = body.split_at(tokens * k * index_bytes(width));
        for (token, bytes) in indices.chunks(k.max(1) * index_bytes(width)).enumerate() {
            let indices = decode_indices(bytes, width);
            if let Some(index) = indices.iter().find(|&&index| index as usize >= width) {
                fail!("index {index} in token {token}: expected one below {width}");
            }
            if let Some(pair) = indices.windows(2).find(|pair| pair[0] >= pair[1]) {
                fail!(
                    "index {} after {} in token {token}: expected rising indices, none repeated",
                    pair[1],
                    pair[0]
                );
            }
        }
        Ok(Self { dims, k, float, indices, values })
    }
}
