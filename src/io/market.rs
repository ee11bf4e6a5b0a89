//! Matrix Market text.

use crate::error::{ensure, fail};
use crate::format::{Csr, Entries, check_dense_dims, check_dims, check_entries, entry_rows};
use candle_core::{Error, Result};
use std::io::{BufRead, Read, Write};
use std::str::FromStr;

const LONGEST_LINE: u64 = 1 << 20;

/// The last three words of the banner.
#[derive(Debug, Clone, Copy)]
pub struct Form {
    is_array: bool,
    field: Field,
    /// What an entry is multiplied by across the diagonal, if only one triangle is stored.
    mirror: Option<f32>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Field {
    Real,
    Integer,
    Pattern,
}

impl FromStr for Form {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.to_ascii_lowercase();
        let [layout, field, symmetry] = text.split_ascii_whitespace().collect::<Vec<_>>()[..]
        else {
            fail!("{:?}: expected three words like \"coordinate real general\"", shortened(&text));
        };
        ensure!(
            ["coordinate", "array"].contains(&layout),
            "{:?}: expected coordinate or array",
            shortened(layout)
        );
        let field = match field {
            "real" | "double" => Field::Real,
            "integer" | "unsigned-integer" => Field::Integer,
            "pattern" if layout == "array" => {
                fail!("an array of pattern values: expected real or integer")
            }
            "pattern" => Field::Pattern,
            other => fail!("{:?} values: expected real, integer or pattern", shortened(other)),
        };
        let mirror = match symmetry {
            "general" => None,
            "symmetric" | "hermitian" => Some(1.0),
            "skew-symmetric" => Some(-1.0),
            other => fail!("{:?}: expected general, symmetric or skew-symmetric", shortened(other)),
        };
        Ok(Self { is_array: layout == "array", field, mirror })
    }
}

impl Form {
    /// The first row of a column that the file holds.
    fn first_row(&self, column: usize) -> usize {
        self.mirror.map_or(0, |sign| column + usize::from(sign < 0.0))
    }

    /// The places of an array's values, in their order.
    fn places(self, (rows, cols): (usize, usize)) -> impl Iterator<Item = (usize, usize)> {
        (0..cols)
            .flat_map(move |column| (self.first_row(column)..rows).map(move |row| (row, column)))
    }

    fn check_shape(&self, (rows, cols): (usize, usize)) -> Result<()> {
        ensure!(
            self.mirror.is_none() || rows == cols,
            "a symmetric matrix of {rows} x {cols}: expected a square one"
        );
        Ok(if self.is_array { check_dense_dims((rows, cols)) } else { check_dims((rows, cols)) }?)
    }
}

fn shortened(text: &str) -> String {
    text.trim().chars().take(60).collect()
}

struct Lines<R> {
    source: R,
    line: Vec<u8>,
    number: usize,
}

impl<R: BufRead> Lines<R> {
    /// Moves to the next line that is not blank, if there is one.
    fn advance(&mut self) -> Result<bool> {
        loop {
            self.line.clear();
            self.number += 1;
            let length =
                self.source.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut self.line)?;
            ensure!(
                (length as u64) < LONGEST_LINE,
                "expected a line of under {LONGEST_LINE} bytes"
            );

            if length == 0 || !self.line.trim_ascii().is_empty() {
                return Ok(length > 0);
            }
        }
    }

    /// The next line that is no comment either. Comments may be in any encoding.
    fn next(&mut self) -> Result<Option<Words<'_>>> {
        while self.advance()? {
            if !self.line.trim_ascii_start().starts_with(b"%") {
                return Ok(Some(Words(self.text()?.split_ascii_whitespace())));
            }
        }
        Ok(None)
    }

    fn text(&self) -> Result<&str> {
        str::from_utf8(&self.line)
            .map_err(|error| Error::Msg(format!("{error}: expected ASCII or UTF-8 text")))
    }

    fn banner(&mut self) -> Result<Form> {
        self.advance()?;
        ensure!(
            !self.line.starts_with(b"\x1f\x8b"),
            "gzipped data: expected text, or the ending .mtx.gz"
        );
        ensure!(!self.line.contains(&0), "NUL bytes, as in UTF-16: expected ASCII or UTF-8 text");
        ensure!(
            !self.line.trim_ascii().contains(&b'\r'),
            "lines that end in CR: expected LF or CRLF"
        );
        let text = self.text()?.to_ascii_lowercase();
        match text.trim_start().trim_start_matches('%').split_ascii_whitespace().collect::<Vec<_>>()
            [..]
        {
            ["matrixmarket", "matrix", ref form @ ..] => form.join(" ").parse(),
            _ => fail!(
                "{:?}: expected a banner that starts \"%%MatrixMarket matrix\"",
                shortened(self.text()?)
            ),
        }
    }
}

struct Words<'a>(std::str::SplitAsciiWhitespace<'a>);

impl Words<'_> {
    #[inline]
    fn take<T: FromStr>(&mut self, what: &str, is_valid: impl Fn(&T) -> bool) -> Result<T> {
        let Some(word) = self.0.next() else { fail!("the line ends: expected {what}") };
        let Some(number) = word.parse().ok().filter(is_valid) else {
            fail!("{:?}: expected {what}", shortened(word))
        };
        Ok(number)
    }

    #[inline]
    fn index(&mut self, axis: &str, size: usize) -> Result<usize> {
        let index: usize = self.take("an index, and spaces or tabs between numbers", |_| true)?;
        ensure!((1..=size).contains(&index), "{axis} {index}: expected 1 to {size}");
        Ok(index - 1)
    }

    fn end(mut self) -> Result<()> {
        self.0
            .next()
            .map_or(Ok(()), |word| fail!("{:?}: expected the line to end", shortened(word)))
    }
}

#[derive(Default)]
struct Listed {
    dims: (usize, usize),
    rows: Vec<u32>,
    columns: Vec<u32>,
    values: Vec<f32>,
}

impl Listed {
    /// Grows with what the file holds, and not with what its header promises.
    #[inline]
    fn push(&mut self, row: usize, column: usize, value: f32) -> Result<()> {
        let room = self
            .rows
            .try_reserve(1)
            .and(self.columns.try_reserve(1))
            .and(self.values.try_reserve(1));
        ensure!(room.is_ok(), "no memory for more than {} entries", self.values.len());
        self.rows.push(row as u32);
        self.columns.push(column as u32);
        self.values.push(value);
        Ok(())
    }
}

pub fn read(source: impl BufRead) -> Result<Csr> {
    let mut lines = Lines {
        source: std::io::BufReader::with_capacity(
            1 << 18,
            crate::format::text::without_bom(source)?,
        ),
        line: Vec::new(),
        number: 0,
    };
    let listed =
        list(&mut lines).map_err(|error| Error::Msg(format!("line {}: {error}", lines.number)))?;
    Ok(Entries { dims: listed.dims, values: &listed.values }
        .at_coordinates(&listed.rows, &listed.columns)?)
}

fn list(lines: &mut Lines<impl BufRead>) -> Result<Listed> {
    let form = lines.banner()?;
    let Some(mut sizes) = lines.next()? else { fail!("the file ends: expected its sizes") };
    let mut size = || sizes.take::<usize>("a size, and spaces or tabs between numbers", |_| true);
    let dims = (size()?, size()?);
    form.check_shape(dims)?;
    let count = match form.mirror {
        _ if !form.is_array => size()?,
        None => dims.0 * dims.1,
        Some(sign) if sign > 0.0 => dims.0 * (dims.0 + 1) / 2,
        Some(_) => dims.0 * dims.0.saturating_sub(1) / 2,
    };
    sizes.end()?;
    check_entries(count)?;
    let (mut listed, mut places) = (Listed { dims, ..Listed::default() }, form.places(dims));
    for done in 0..count {
        let Some(mut words) = lines.next()? else {
            fail!("the file ends after {done} entries: expected {count}")
        };
        let (row, column) = match form.is_array {
            true => places.next().unwrap_or_default(),
            false => (words.index("row", dims.0)?, words.index("column", dims.1)?),
        };
        let value = match form.field {
            Field::Pattern => 1.0,
            Field::Integer => words.take("a whole number, as the banner says", |value: &f64| {
                value.fract() == 0.0 && (*value as f32).is_finite()
            })? as f32,
            Field::Real => words.take(
                "a finite number that f32 can hold, with a point for decimals",
                |value: &f32| value.is_finite(),
            )?,
        };
        words.end()?;
        if value != 0.0 {
            listed.push(row, column, value)?;
            form.mirror
                .filter(|_| row != column)
                .map_or(Ok(()), |sign| listed.push(column, row, sign * value))?;
        }
    }
    ensure!(lines.next()?.is_none(), "one more entry: expected {count}");
    Ok(listed)
}

pub fn write(file: &mut impl Write, matrix: &Csr, form: Form) -> Result<()> {
    let (rows, cols) = matrix.dims();
    form.check_shape((rows, cols))?;
    let fits = |value: &&f32| match form.field {
        Field::Real => true,
        Field::Integer => value.fract() == 0.0 && value.abs() < i64::MAX as f32,
        Field::Pattern => **value == 1.0,
    };
    let field = format!("{:?}", form.field).to_lowercase();
    if let Some(value) = matrix.values().iter().find(|value| !fits(value)) {
        fail!("the value {value}: expected only those that a {field} file holds");
    }
    let symmetry = form
        .mirror
        .map_or("general", |sign| if sign > 0.0 { "symmetric" } else { "skew-symmetric" });
    if let Some(sign) = form.mirror {
        ensure!(
            matrix.transpose()?.map_values(|value| sign * value) == *matrix,
            "the matrix is not {symmetry}"
        );
    }
    let write_value = |file: &mut dyn Write, value: f32| match form.field {
        Field::Real => writeln!(file, "{value:?}"),
        Field::Integer => writeln!(file, "{}", value as i64),
        Field::Pattern => writeln!(file),
    };
    if form.is_array {
        writeln!(file, "%%MatrixMarket matrix array {field} {symmetry}\n{rows} {cols}")?;
        let dense = matrix.to_dense()?;
        return Ok(form
            .places((rows, cols))
            .try_for_each(|(row, column)| write_value(file, dense[row * cols + column]))?);
    }
    let entries = || {
        let all = entry_rows(matrix.starts()).zip(matrix.columns()).zip(matrix.values());
        all.filter(|&((row, &column), _)| row as usize >= form.first_row(column as usize))
    };
    writeln!(
        file,
        "%%MatrixMarket matrix coordinate {field} {symmetry}\n{rows} {cols} {}",
        entries().count()
    )?;
    let gap = if form.field == Field::Pattern { "" } else { " " };
    for ((row, column), &value) in entries() {
        write!(file, "{} {}{gap}", row + 1, column + 1)?;
        write_value(file, value)?;
    }
    Ok(())
}
