// The norm before projections of several rows. A block takes a row.
#include "decoding/norm.cuh"

extern "C" __global__ void __launch_bounds__(SGB_NORM_THREADS)
    SGB_KERNEL(const __grid_constant__ SgbProjectArgs args) {
    const Resident<> x = {args.norm, (int)args.norm.length / 8};
    const uint64_t start = 2 * args.norm.length * blockIdx.x;
    if (!args.settled)
        pdl_wait_alone();
    x.load_weight();
    pdl_wait();
    x.load_row(args.norm.x + start);
    with_format<SGB_TYPE_16>(args.norm.type, [&](auto format) {
        x.normalise<format.value>([&](int chunk, Chunk results) {
            global_at<Chunk>(args.norm.out + start + 16ULL * chunk) = results;
        });
    });
}
