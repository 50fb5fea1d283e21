#include "ops/dense/costs.h"

// A further kernel in a plan, and how much slower than memory the support kernels run.
static const double LAUNCH_CYCLES = 3500, SUPPORT_SLOWDOWN = 1.25;
// These two come from sweeps on an H200.
// At its power limit, the GPU gives this share of a last wave's idle time back as clock speed.
static const double IDLE_REFUND = 0.3;
// A last wave's blocks go where places come free, not evenly: this share of the worst case.
static const double CROWDING = 0.5;
// An estimate of how much slower a main loop runs on rows that do not start on 16 bytes.
static const double UNALIGNED_SLOWDOWN = 3;

double sgb_busiest_tiles(const SgbVariant *v, double average, double waves, int occupancy) {
    const double most = ceil(average);
    if (waves == 1)
        return most;
    if (v->backend == SGB_WGMMA)
        return most - IDLE_REFUND * (most - average);
    return most + CROWDING * (waves * occupancy - most);
}

double sgb_slowest(double a, double b, double c) {
    for (int i = 0; i < 3; i++) {
        a *= a;
        b *= b;
        c *= c;
    }
    return sqrt(sqrt(sqrt(a + b + c)));
}

double sgb_support_cycles(const SgbDevice *device, double bytes) {
    return LAUNCH_CYCLES + SUPPORT_SLOWDOWN * bytes / device->bytes_per_cycle;
}

double sgb_tiled_cycles(const SgbTiled *gemm) {
    const SgbDevice *device = gemm->device;
    const SgbGemmProblem *p = &gemm->problem;
    const SgbVariant *v = gemm->variant;
    const SgbStored *a = &gemm->a, *b = &gemm->b;
    const int occupancy = sgb_occupancy(device, v, gemm->shared_bytes);
    const double average = (double)gemm->tiling.units / device->multiprocessors;
    const double waves = ceil(average / occupancy), tiles = sgb_busiest_tiles(v, average, waves, occupancy);
    const double slowdown = sgb_min(a->args.alignment, b->args.alignment) < 16 ? UNALIGNED_SLOWDOWN : 1;
    const double main_loop = slowdown * (double)sgb_round_up(p->segment, v->tile_k) *
                             fmax(tiles * v->cost.term, waves * v->cost.lone_term);
    const double epilogue =
        tiles * v->tile_m * v->tile_n * sgb_type_size(p->out.type) / 1024 * v->cost.output;
    const double traffic = (double)(a->rows * a->row_bytes) + (double)(b->rows * b->row_bytes) +
                           (double)(p->m * p->n) * sgb_type_size(p->out.type);
    return v->cost.start +
           sgb_slowest(main_loop + epilogue, 0, traffic * v->cost.memory_k / device->bytes_per_cycle);
}
