// The kernels of tile_mma.cuh for the quantised formats.
#include "tile_mma.cuh"
#include "tiles/quantized.cuh"

EACH_QUANTIZED_FORMAT(DEFINE)
