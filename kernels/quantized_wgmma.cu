// The kernels of tile_wgmma.cuh for the quantised formats.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "tile_wgmma.cuh"
#include "tiles/by_input.cuh"

EACH_QUANTIZED_FORMAT(DEFINE)
DEFINE(ByInputInt8) DEFINE(ByInputInt4)
#endif
