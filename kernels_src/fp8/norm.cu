// Quantises the RMS norm of x. A block takes a row.
#include "fp8/row.cuh"

constexpr int THREADS = SGB_FP8_NORM_THREADS;

extern "C" __global__ void __launch_bounds__(THREADS, 6)
    SGB_KERNEL(const __grid_constant__ SgbEncodingArgs args) {
    const Resident<THREADS> x = {args.from, 32 * (int)args.warps.value};
    const uint64_t start = 2ULL * args.to.k * blockIdx.x;
    if (args.leads)
        pdl_let_next_start();
    x.load(args.from.x + start, args.settled);
    pdl_wait();
    with_format<SGB_TYPE_16>(args.from.type, [&](auto format) {
        const Row<format.value, THREADS> row = {x, x.end()};
        const float rstd = row.template encode<1>([&](int chunk, Chunk values, const CodedRun &coded) {
            coded.write(args.to, blockIdx.x, RUN * chunk);
            if (args.from.out && chunk < x.whole)
                global_at<Chunk>(args.from.out + start + 16ULL * chunk) = values;
        });
        if (args.from.rstd && threadIdx.x == 0)
            global_at<float>(args.from.rstd + 4ULL * blockIdx.x) = rstd;
    });
}
