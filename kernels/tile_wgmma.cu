// The kernels of tile_wgmma.cuh for the 16-bit formats.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "tile_wgmma.cuh"
#include "tiles/formats.cuh"

EACH_FORMAT(DEFINE)
#endif
