//! Compiles each file in `kernels/` into two CUDA images, when the `cuda` feature is on.

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::sync::Mutex;
use std::{env, fs, thread};

/// The portable image holds PTX as well, which the driver compiles for GPUs newer than these.
const IMAGES: [(&str, &str); 2] = [
    ("hopper", "-gencode=arch=compute_90a,code=sm_90a"),
    ("portable", "-gencode=arch=compute_80,code=[sm_80,compute_80]"),
];

fn main() -> ExitCode {
    println!("cargo::rerun-if-changed=build.rs");
    if env::var_os("CARGO_FEATURE_CUDA").is_none() {
        return ExitCode::SUCCESS;
    }
    println!("cargo::rerun-if-changed=kernels");
    println!("cargo::rerun-if-env-changed=NVCC");
    match compile_all() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}

fn compile_all() -> Result<(), String> {
    let entries = fs::read_dir("kernels").map_err(|error| format!("kernels/: {error}"))?;
    let sources = entries.flatten().map(|entry| entry.path());
    let sources = sources.filter(|path| path.extension().is_some_and(|ending| ending == "cu"));
    let jobs: Vec<_> = sources.flat_map(|path| IMAGES.map(|image| (path.clone(), image))).collect();
    let jobs = Mutex::new(jobs);
    let next_job = || jobs.lock().expect("taking a job cannot panic").pop();
    let work = || std::iter::from_fn(next_job).try_for_each(|(path, image)| compile(&path, image));
    let threads = env::var("NUM_JOBS").ok().and_then(|jobs| jobs.parse().ok()).unwrap_or(1);
    thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|_| scope.spawn(work)).collect();
        workers.into_iter().try_for_each(|worker| worker.join().expect("a worker panicked"))
    })
}

fn compile(source: &Path, (image, target): (&str, &str)) -> Result<(), String> {
    let folder = PathBuf::from(env::var_os("OUT_DIR").ok_or("OUT_DIR is not set")?);
    let output = folder.join(source.file_name().unwrap_or_default()).with_extension(image);
    let nvcc = env::var_os("NVCC").unwrap_or_else(|| "nvcc".into());
    let run = Command::new(&nvcc)
        .args(["-fatbin", "-std=c++17", "-O3", "-Xfatbin=-compress-all", target, "-o"])
        .args([&output, source])
        .output()
        .map_err(|error| {
            format!(
                "the `cuda` feature needs nvcc, and {nvcc:?} did not start ({error}). Install the \
                 CUDA toolkit, 12.6 or later, and put its bin folder on PATH"
            )
        })?;
    if run.status.success() {
        return Ok(());
    }
    Err(format!("nvcc failed on {}:\n{}", source.display(), String::from_utf8_lossy(&run.stderr)))
}
