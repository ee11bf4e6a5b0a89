// Every tile format. A kernel file instantiates its template for each through EACH_FORMAT.
#pragma once
#include "bitmap.cuh"
#include "blocks.cuh"
#include "scatter.cuh"
#include "two_four.cuh"

#define EACH_FORMAT(DEFINE) DEFINE(TwoFour) DEFINE(Bitmap) DEFINE(Scatter) DEFINE(Blocks)
