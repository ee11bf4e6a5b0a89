// The kernels of tile_mma.cuh for the 16-bit formats.
#include "tile_mma.cuh"
#include "tiles/formats.cuh"

EACH_FORMAT(DEFINE)
