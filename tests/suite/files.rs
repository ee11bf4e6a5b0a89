//! Matrix Market, npz and raw files.

use crate::support::*;
use candle_core::{DType, Device, Result, Tensor};
use candle_sparse::{SparseMatrix, io::Arrays};
use rand::Rng;
use std::path::Path;

const ALL_ARRAYS: [Arrays; 3] = [Arrays::Csr, Arrays::Csc, Arrays::Coo];
const CLEAN: &str =
    "%%MatrixMarket matrix coordinate real general\n% a note\n2 3 3\n1 1 1.5\n2 3 -2e1\n1 1 1\n";

on_every_device!(every_kind_of_file_gives_the_matrix_back);

fn load(path: impl AsRef<Path>) -> Result<SparseMatrix> {
    SparseMatrix::load(path, DType::F32, &Device::Cpu)
}

fn read(name: &str, contents: impl AsRef<[u8]>) -> Result<SparseMatrix> {
    let folder = tempfile::tempdir()?;
    std::fs::write(folder.path().join(name), contents)?;
    load(folder.path().join(name))
}

fn raw_paths(folder: &Path) -> [std::path::PathBuf; 3] {
    ["first", "second", "values"].map(|name| folder.join(name))
}

fn every_kind_of_file_gives_the_matrix_back(device: &Device) -> Result<()> {
    let folder = tempfile::tempdir()?;
    for (density, dtype) in [0.3, 0.0, 0.02].into_iter().zip(DTYPES) {
        let dense = random(&mut seeded(1), &[37, 53], density, dtype, device)?;
        let matrix = SparseMatrix::from_dense(&dense)?;
        for path in ["a.mtx", "a.mtx.gz", "A.NPZ"].map(|name| folder.path().join(name)) {
            matrix.save(&path)?;
            assert_same(&SparseMatrix::load(&path, dtype, device)?.to_dense()?, &dense, path);
        }
        for arrays in ALL_ARRAYS {
            let (npz, raw) = (folder.path().join("a.npz"), raw_paths(folder.path()));
            matrix.save_npz(&npz, arrays)?;
            assert_same(&load(&npz)?.to_dense()?, &dense, arrays);
            matrix.save_raw(arrays, raw.clone())?;
            assert_same(
                &SparseMatrix::load_raw((37, 53), arrays, raw, dtype, device)?.to_dense()?,
                &dense,
                arrays,
            );
        }
    }
    assert_eq!(std::fs::read_dir(folder.path())?.count(), 7, "no temporary file is left");
    Ok(())
}

#[test]
fn every_form_of_matrix_market_is_written_where_it_fits() -> Result<()> {
    let (folder, matrix) = (tempfile::tempdir()?, |rows: [[f32; 3]; 3]| {
        SparseMatrix::from_dense(&Tensor::new(&rows, &Device::Cpu)?)
    });
    let path = folder.path().join("a.mtx");
    let (even, odd) = (
        matrix([[1., 0., 1.], [0., 0., 1.], [1., 1., 0.]])?,
        matrix([[0., 2., -3.], [-2., 0., 0.], [3., 0., 0.]])?,
    );
    for start in [
        "coordinate real",
        "coordinate integer",
        "array real",
        "array integer",
        "coordinate pattern",
    ] {
        for (matrix, symmetry) in
            [(&even, "general"), (&even, "symmetric"), (&odd, "skew-symmetric")]
        {
            let form = format!("{start} {symmetry}");
            if form == "coordinate pattern skew-symmetric" {
                continue;
            }
            matrix.save_matrix_market(&path, &form)?;
            assert!(
                std::fs::read_to_string(&path)?
                    .starts_with(&format!("%%MatrixMarket matrix {form}\n"))
            );
            assert_same(&load(&path)?.to_dense()?, &matrix.to_dense()?, form);
        }
    }
    assert_error(odd.save_matrix_market(&path, "array real symmetric"), &["not symmetric"]);
    assert_error(
        odd.save_matrix_market(&path, "coordinate pattern general"),
        &["value 2", "pattern"],
    );
    assert_same(
        &load(&path)?.to_dense()?,
        &even.to_dense()?,
        "a failed save leaves the earlier file",
    );
    Ok(())
}

#[test]
fn matrix_market_reads_as_people_save_it() -> Result<()> {
    let expected = Tensor::new(&[[2.5f32, 0., 0.], [0., 0., -20.]], &Device::Cpu)?;
    let variants = [
        CLEAN.to_string(),
        CLEAN.replace('\n', "\r\n"),
        format!("\u{feff}{CLEAN}"),
        CLEAN.replace(' ', "\t"),
        CLEAN.to_uppercase(),
        format!("\n{}", CLEAN.replace('\n', " \n\n  ")),
        CLEAN.trim_end().to_string(),
    ];
    for text in variants {
        assert_same(&read("a.mtx", &text)?.to_dense()?, &expected, text);
    }
    let latin: Vec<u8> = CLEAN.bytes().map(|byte| if byte == b'n' { 0xe9 } else { byte }).collect();
    assert_same(
        &read("a.mtx", [&CLEAN.as_bytes()[..46], &latin[46..]].concat())?.to_dense()?,
        &expected,
        "a Latin-1 comment",
    );
    Ok(())
}

#[test]
fn bad_matrix_market_names_its_line() {
    let cases = [
        ("real", "complex", &["line 1", "complex"][..]),
        ("%%MatrixMarket", "hello", &["line 1", "hello", "banner"]),
        ("general", "symmetric", &["line 3", "2 x 3", "square"]),
        ("2 3 3", "2 3 2000000000", &["line 7", "after 3", "2000000000"]),
        ("2 3 3", "2 3 2", &["line 6", "expected 2"]),
        ("2 3 3", "2 999999999999 3", &["line 3", "at most"]),
        ("2 3 -", "2 4 -", &["line 5", "column 4", "1 to 3"]),
        ("1 1 1.5", "0 1 1.5", &["line 4", "row 0"]),
        ("1.5", "1,5", &["line 4", "1,5", "point"]),
        ("1.5", "1e99", &["line 4", "1e99", "f32"]),
        ("1.5", "1.5 7", &["line 4", "\"7\""]),
    ];
    for (from, to, words) in cases {
        assert_error(read("a.mtx", CLEAN.replace(from, to)), words);
    }
    assert_error(read("a.csv", CLEAN), &["a.csv", ".mtx"]);
    assert_error(read("a.mtx.gz", CLEAN), &["a.mtx.gz", "gzip"]);
    assert_error(read("a.npz", CLEAN), &["a.npz"]);
}

#[test]
fn bad_raw_files_name_their_path_and_sizes() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (matrix, paths) = (read("a.mtx", CLEAN)?, raw_paths(folder.path()));
    for (arrays, file) in
        ALL_ARRAYS.into_iter().flat_map(|arrays| [0, 1, 2].map(|file| (arrays, file)))
    {
        let load =
            || SparseMatrix::load_raw((2, 3), arrays, paths.clone(), DType::F32, &Device::Cpu);
        matrix.save_raw(arrays, paths.clone())?;
        let (name, expected) =
            (format!("{:?}", paths[file]), format!("expected {}", paths[file].metadata()?.len()));
        for size in [0, 7, 40] {
            std::fs::write(&paths[file], vec![0; size])?;
            assert_error(load(), &[&name, &format!("{size} bytes"), &expected]);
        }
        std::fs::remove_file(&paths[file])?;
        assert_error(load(), &[&name, &expected]);
    }
    Ok(())
}

#[test]
fn damaged_files_give_a_matrix_or_an_error() -> Result<()> {
    let (folder, mut rng, mut refused) = (tempfile::tempdir()?, seeded(2), 0);
    for name in ["a.mtx", "a.npz"] {
        read("a.mtx", CLEAN)?.save(folder.path().join(name))?;
        let whole = std::fs::read(folder.path().join(name))?;
        for _ in 0..300 {
            let mut bytes = whole.clone();
            bytes[rng.random_range(0..whole.len())] = rng.random();
            refused += usize::from(read(name, bytes).is_err());
        }
    }
    assert!(refused > 300, "{refused}");
    Ok(())
}

#[test]
#[ignore = "needs CANDLE_SPARSE_DATA"]
fn data_files_give_what_scipy_reads() -> Result<()> {
    let text = std::fs::read_to_string(data("matrices/expected_dense.json"))?;
    let all: std::collections::BTreeMap<String, serde_json::Value> =
        serde_json::from_str(&text).unwrap();
    assert!(all.len() > 20);
    for (name, expected) in all {
        let got = load(data("matrices").join(&name));
        match expected.as_str() {
            Some("complex") => assert_error(got, &["complex"]),
            Some(_) => assert_error(got, &[&name, "line"]),
            None => assert_eq!(
                got?.to_dense()?.to_vec2::<f32>()?,
                serde_json::from_value::<Vec<Vec<f32>>>(expected).unwrap(),
                "{name}"
            ),
        }
    }
    Ok(())
}

#[test]
fn an_integer_file_holds_no_fraction() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("a.mtx");
    std::fs::write(&path, "%%MatrixMarket matrix coordinate integer general\n1 1 1\n1 1 1.5\n")?;
    assert_error(SparseMatrix::load(&path, DType::F32, &Device::Cpu), &["line 3", "1.5", "whole"]);
    Ok(())
}
