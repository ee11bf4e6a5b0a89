# Installs, under $cache, the tools that `run` needs, and puts them in the environment.

use_cuda() {
  export CUDA_HOME="$cache/cuda-13.0"
  if [ ! -x "$CUDA_HOME/bin/nvcc-cached" ]; then
    micromamba create -q -y -p "$CUDA_HOME" -c conda-forge cuda-version=13.0 ccache \
      cuda-nvcc-tools cuda-nvcc-impl cuda-cudart-dev cuda-cudart-static cuda-driver-dev cuda-cccl \
      cuda-nvrtc-dev libcublas-dev libcurand-dev cuda-cuobjdump cuda-nvdisasm
    # Candle's own kernels take 19 core-minutes, so their objects are cached.
    printf '#!/bin/sh\nexec "%s/bin/ccache" "%s/bin/nvcc" "$@"\n' "$CUDA_HOME" "$CUDA_HOME" >"$CUDA_HOME/bin/nvcc-cached"
    chmod +x "$CUDA_HOME/bin/nvcc-cached"
  fi
  export PATH="$PATH:$CUDA_HOME/bin" NVCC="$CUDA_HOME/bin/nvcc-cached" CUDA_COMPUTE_CAP=90
  CUDAFORGE_THREADS="$(nproc)"
  export CUDAFORGE_THREADS
}
