// The kernels of tile_wgmma.cuh for the quantised formats.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "tile_wgmma.cuh"
#include "tiles/quantized.cuh"

EACH_QUANTIZED_FORMAT(DEFINE)
#endif
