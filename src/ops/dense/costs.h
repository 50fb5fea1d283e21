// The parts of the cost model that every op's planner uses. Times are cycles of one multiprocessor.
#ifndef SGB_OPS_DENSE_COSTS_H
#define SGB_OPS_DENSE_COSTS_H

#include "ops/dense/tiled.h"

// How many tiles' time the busiest multiprocessor takes.
double sgb_busiest_tiles(const SgbVariant *v, double average, double waves, int occupancy);

// The largest of three times, with rounded corners: two that are close get in each other's way.
double sgb_slowest(double a, double b, double c);

// Of a further kernel that only moves bytes.
double sgb_support_cycles(const SgbDevice *device, double bytes);

// Of a GEMM on packed operands, which needs no more detail than its variant's costs and its alignment.
double sgb_tiled_cycles(const SgbTiled *gemm);

#endif
