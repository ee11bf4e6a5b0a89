// The kernels of tile_mma.cuh for the narrow formats.
#include "tile_mma.cuh"
#include "tiles/narrow.cuh"

EACH_NARROW_FORMAT(DEFINE)
