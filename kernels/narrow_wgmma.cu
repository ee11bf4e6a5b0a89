// The kernels of tile_wgmma.cuh for the narrow formats.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "tile_wgmma.cuh"
#include "tiles/narrow.cuh"

EACH_NARROW_FORMAT(DEFINE)
#endif
