# Each function installs what a step of `run` needs, under $cache, and sets the environment for it.

conda_env() {
  [ -f "$1/.complete" ] && return
  rm -rf "$1"
  micromamba create -q -y -p "$1" -c conda-forge "${@:2}"
  touch "$1/.complete"
}

debian() {
  dpkg -s "$@" >/dev/null 2>&1 && return
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$@" >/dev/null
}

use_python() {
  [ -d "$cache/candle-sparse-python" ] || python3 -m venv "$cache/candle-sparse-python"
  export PATH="$cache/candle-sparse-python/bin:$PATH"
  pip install -q --disable-pip-version-check -r .ci/requirements.txt
}

# Clippy as the compiler lints what it builds, which spares a second pass over every dependency.
use_clippy() {
  export RUSTC_WORKSPACE_WRAPPER=clippy-driver CLIPPY_ARGS=-Dwarnings
}

use_cuda() {
  export CUDA_HOME="$cache/cuda-13.0"
  [ -x "$CUDA_HOME/bin/nvcc" ] || conda_env "$CUDA_HOME" cuda-version=13.0 \
    cuda-nvcc-tools cuda-nvcc-impl cuda-cudart-dev cuda-cudart-static cuda-driver-dev cuda-cccl
  cp -u .ci/nvcc "$CUDA_HOME/bin/nvcc-for-lints"
  export PATH="$PATH:$CUDA_HOME/bin" NVCC="$CUDA_HOME/bin/nvcc-for-lints" CUDA_COMPUTE_CAP=90
}

# The oldest Rust that the crate supports, for Arm.
use_arm() {
  conda_env "$cache/rust-arm" rust=1.94 rust-std-aarch64-unknown-linux-gnu=1.94
  debian gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user
  export PATH="$cache/rust-arm/bin:$PATH" CARGO_TARGET_DIR="$CARGO_TARGET_DIR/arm"
  export CARGO_BUILD_TARGET=aarch64-unknown-linux-gnu
  export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
  export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER="qemu-aarch64 -L /usr/aarch64-linux-gnu"
}

# A Cargo config that optimises little of this crate, and nothing of Burn's, which takes half an hour.
quick_build() {
  echo 'profile.release.package.candle-sparse.opt-level = 1'
  sed -En 's/^name = "(ash|(burn|cube|naga|pliron|wgpu).*)"/profile.release.package.\1.opt-level = 0/p' Cargo.lock | uniq
}
