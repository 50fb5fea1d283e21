// One pass of the gated RMS norm. A team of lanes takes one group in a piece's rows, and reads each twice.
#include "arch/ptx.cuh"
#include "common/eights.cuh"
#include "gated_norm/args.h"

constexpr int GATE_FIRST = SGB_GATE_FIRST;
// A whole kernel has rows of a 16-bit SGB_TYPE in aligned runs of eight. The other takes anything.
constexpr bool WHOLE = SGB_TYPE != SGB_TYPE_F32;
constexpr Layout LAYOUT = WHOLE ? WHOLE_RUN : ANY_RUN;

struct Run {
    const SgbGatedNormArgs &args;
    int64_t row;
    int group, column;
    Floats x = {}, gate = {}, weight = {}, dout = {};

    SGB_METHOD int count() const { return args.width - column; }
    SGB_METHOD SgbNormInputs operator[](int i) const { return {x[i], gate[i], weight[i], dout[i]}; }

    SGB_METHOD int type() const { return WHOLE ? SGB_TYPE : args.x.type; }

    SGB_METHOD uint64_t in(const SgbView &view, int type, int64_t its_row) const {
        return sgb_address(&view, group, its_row, 0) + column * sgb_type_size(type);
    }

    SGB_METHOD void load() {
        const SgbView *const views[] = {&args.x, &args.gate, &args.dout};
        Eight<WHOLE ? 4 : 8> runs[3];
#pragma unroll
        for (int i = 0; i < 2 + SGB_BACKWARD; i++)
            runs[i].load<LAYOUT>(type(), in(*views[i], type(), row), sgb_type_size(type()), count());
        load_eight<LAYOUT>(args.weight.type, in(args.weight, args.weight.type, 0), args.weight.column,
                           count(), weight);
        runs[0].widen(type(), x);
        runs[1].widen(type(), gate);
        if (SGB_BACKWARD)
            runs[2].widen(type(), dout);
#pragma unroll
        for (int i = 0; i < 3 * SGB_BACKWARD; i++)
            if (row + 1 < args.rows)
                request_line(in(*views[i], type(), row + 1));
    }

    SGB_METHOD void store(const SgbView &to, int type, int64_t its_row, const Floats &values) const {
        store_eight<LAYOUT>(type, in(to, type, its_row), sgb_type_size(type), count(), values);
    }

    SGB_METHOD void add_to(float &squares, float &products) const {
        Floats operands, gradients;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            operands[i] = sgb_norm_operand(GATE_FIRST, (*this)[i]);
            gradients[i] = dout[i] * sgb_norm_factor(GATE_FIRST, (*this)[i]);
        }
        squares = sgb_chained(squares, operands, operands);
        products = sgb_chained(products, operands, gradients);
    }

    SGB_METHOD void finish(SgbNormStatistics statistics, int64_t piece) const {
        Floats out, dgate, shares = {};
        if (SGB_BACKWARD && row > piece * args.piece)
            load_eight<LAYOUT>(SGB_TYPE_F32, in(args.shares, SGB_TYPE_F32, piece), 4, count(), shares);
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const SgbNormGradients gradients =
                sgb_norm_gradients(GATE_FIRST, (*this)[i], statistics, shares[i]);
            out[i] = SGB_BACKWARD ? gradients.dx : sgb_norm_result(GATE_FIRST, (*this)[i], statistics);
            dgate[i] = gradients.dgate, shares[i] = gradients.share;
        }
        store(args.out, type(), row, out);
        if (SGB_BACKWARD) {
            store(args.dgate, type(), row, dgate);
            store(args.shares, SGB_TYPE_F32, piece, shares);
        }
    }
};

extern "C" __global__ void __launch_bounds__(SGB_NORM_THREADS)
    SGB_KERNEL(const __grid_constant__ SgbGatedNormArgs args) {
    const uint32_t thread = blockIdx.x * SGB_NORM_THREADS + threadIdx.x, team = thread / args.lanes;
    const int64_t piece = team / args.groups, end = sgb_min((piece + 1) * args.piece, args.rows);
    const int left = 8 * (int)(thread % args.lanes), step = 8 * args.lanes;
    Run run = {args, piece * args.piece, (int)(team % args.groups)};
    pdl_wait();
#pragma unroll 1
    for (; run.row < end; run.row++) {
        float squares = 0.0F, products = 0.0F;
#pragma unroll 1
        for (run.column = left; run.column < args.width; run.column += step) {
            run.load();
            run.add_to(squares, products);
        }
        const SgbNormStatistics statistics =
            sgb_norm_statistics(&args, sgb_team_sum(squares, args.lanes),
                                SGB_BACKWARD ? sgb_team_sum(products, args.lanes) : 0.0F);
#pragma unroll 1
        for (run.column = left; run.column < args.width; run.column += step) {
            if (args.width > step) // or else it is still in the registers
                run.load();
            run.finish(statistics, piece);
        }
    }
}
