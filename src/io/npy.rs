//! One NumPy array of an `.npz` archive, as the numbers that a matrix is built from.

use crate::error::{ensure, fail, reserved};
use candle_core::Result;
use npyz::{DType, NpyFile, NpyHeader, Order, TypeChar, TypeStr};

/// SciPy's headers take 128 bytes.
const LONGEST_HEADER: usize = 1024;

pub struct Array<'a> {
    header: NpyHeader,
    kind: TypeStr,
    data: &'a [u8],
}

/// The header's parser allocates the length that a file states, backtracks on nested brackets, and
/// multiplies the sizes unchecked, hexadecimal ones too. A plain array's header gives it no cause.
fn check_header(bytes: &[u8]) -> Result<()> {
    let header = match *bytes {
        [_, _, _, _, _, _, 1, _, a, b, ref rest @ ..] => {
            rest.get(..u16::from_le_bytes([a, b]).into())
        }
        [_, _, _, _, _, _, _, _, a, b, c, d, ref rest @ ..] => {
            rest.get(..u32::from_le_bytes([a, b, c, d]) as usize)
        }
        _ => None,
    };
    let is_plain = |header: &[u8]| {
        let count = |wanted: &[u8]| header.iter().filter(|byte| wanted.contains(byte)).count();
        header.len() <= LONGEST_HEADER
            && count(b"([{") <= 2
            && count(b"0123456789") <= 19
            && count(b"xX") == 0
    };
    ensure!(
        header.is_some_and(is_plain),
        "a damaged header: expected that of a plain array of numbers"
    );
    Ok(())
}

impl<'a> Array<'a> {
    pub fn parse(mut bytes: &'a [u8]) -> Result<Self> {
        check_header(bytes)?;
        let header = NpyHeader::from_reader(&mut bytes)?;
        let DType::Plain(kind) = header.dtype() else { fail!("records: expected plain numbers") };
        ensure!(!kind.uses_pickled_array(), "Python objects: expected plain numbers");
        let expected = header.len().saturating_mul(kind.num_bytes().unwrap_or(usize::MAX) as u64);
        ensure!(
            bytes.len() as u64 == expected,
            "{} bytes: expected {expected} for {:?} of {kind}",
            bytes.len(),
            header.shape()
        );
        Ok(Self { header, kind, data: bytes })
    }

    pub fn shape(&self) -> Vec<usize> {
        self.header.shape().iter().map(|&size| size as usize).collect()
    }

    pub fn is_boolean(&self) -> bool {
        self.kind.type_char() == TypeChar::Bool
    }

    /// ASCII text, whether it was stored as bytes or as 32-bit characters.
    pub fn text(&self) -> String {
        self.data.iter().filter(|&&byte| byte != 0).take(40).map(|&byte| char::from(byte)).collect()
    }

    /// In row-major order. f64 holds every index exactly.
    pub fn numbers<T: Copy>(&self, convert: impl Fn(usize, f64) -> Result<T>) -> Result<Vec<T>> {
        let mut numbers = reserved(self.data.len() / self.kind.num_bytes().unwrap_or(1).max(1))?;
        macro_rules! read {
            ($type:ty, $widen:expr) => {{
                let file = NpyFile::with_header(self.header.clone(), self.data);
                for (at, number) in
                    file.data::<$type>().map_err(candle_core::Error::msg)?.enumerate()
                {
                    numbers.push(convert(at, $widen(number?))?);
                }
            }};
        }
        match (self.kind.type_char(), self.kind.size_field()) {
            (TypeChar::Bool, 1) => read!(bool, f64::from),
            (TypeChar::Int, 1) => read!(i8, f64::from),
            (TypeChar::Int, 2) => read!(i16, f64::from),
            (TypeChar::Int, 4) => read!(i32, f64::from),
            (TypeChar::Int, 8) => read!(i64, |number| number as f64),
            (TypeChar::Uint, 1) => read!(u8, f64::from),
            (TypeChar::Uint, 2) => read!(u16, f64::from),
            (TypeChar::Uint, 4) => read!(u32, f64::from),
            (TypeChar::Uint, 8) => read!(u64, |number| number as f64),
            (TypeChar::Float, 2) => read!(half::f16, f64::from),
            (TypeChar::Float, 4) => read!(f32, f64::from),
            (TypeChar::Float, 8) => read!(f64, f64::from),
            (TypeChar::Float, _) => fail!(
                "long doubles, whose bits depend on the machine that wrote them: expected float64"
            ),
            (TypeChar::Complex, _) => fail!("complex values: expected real ones"),
            _ => fail!("values of type {}: expected real numbers", self.kind),
        }
        if self.header.order() == Order::C || numbers.is_empty() {
            return Ok(numbers);
        }
        let axes = || self.header.shape().iter().zip(self.header.strides()).rev();
        let stored_at = |at: u64| {
            axes()
                .fold((at, 0), |(rest, sum), (size, stride)| {
                    (rest / size, sum + rest % size * stride)
                })
                .1
        };
        Ok((0..numbers.len() as u64).map(|at| numbers[stored_at(at) as usize]).collect())
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn sizes_whose_product_wraps_are_refused() {
        let header = "{'descr': '<f8', 'fortran_order': True, 'shape': (6, 0xaaaaaaaaaaaaaaab)}\n";
        let bytes = [b"\x93NUMPY\x01\0", &[header.len() as u8, 0][..], header.as_bytes(), &[0; 16]]
            .concat();
        assert!(
            super::Array::parse(&bytes).is_err_and(|error| error.to_string().contains("header"))
        );
    }
}
