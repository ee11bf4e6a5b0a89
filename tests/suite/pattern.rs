//! Patterns as text.

use crate::support::assert_error;
use candle_sparse::{Error, Pattern};

#[test]
fn text_round_trips() -> Result<(), Error> {
    let cases = [
        ("0.5", Pattern::unstructured(0.5)?),
        ("row:0.29", Pattern::per_row(0.29)?),
        ("2:4", Pattern::n_of_m(2, 4)?),
        ("block:16x1:0.75", Pattern::block(16, 1, 0.75)?),
        ("within:2x2:0.5", Pattern::within_blocks(2, 2, 0.5)?),
    ];
    for (text, pattern) in cases {
        assert_eq!((text.parse::<Pattern>()?, pattern.to_string().as_str()), (pattern, text));
    }
    Ok(())
}

#[test]
fn case_spaces_and_percent_do_not_matter() -> Result<(), Error> {
    for (typed, plain) in
        [("12.3%", "0.123"), (" 2 : 4\r\n", "2:4"), ("BLOCK:4X1:75 %", "block:4x1:0.75")]
    {
        assert_eq!(typed.parse::<Pattern>()?, plain.parse()?);
    }
    Ok(())
}

#[test]
fn bad_text_is_quoted_beside_what_was_expected() {
    let cases = [
        ("half", "expected one like 0.5"),
        ("", "expected one like"),
        ("0,5", "expected one like"),
        ("block:16:0.5", "block:16x16:0.75"),
        ("2:4:8", "expected one like"),
        ("50", "from 0 to 1"),
        ("-0.1", "from 0 to 1"),
        ("nan", "from 0 to 1"),
        ("5:4", "1 <= N <= M"),
        ("0:0", "1 <= N <= M"),
        ("within:0x2:0.5", "at least 1"),
    ];
    for (text, expected) in cases {
        assert_error(text.parse::<Pattern>(), &[&format!("{text:?}"), expected]);
    }
}
