// Folds on the pairwise tree, of eight sums side by side. Dynamic shared memory holds max(depth, 1) levels of
// eight numbers for each thread.
//
// SGB_LAYOUT is that of every run. With whole runs, the weights and the results have SGB_TYPE too.
#pragma once

#include "arch/ptx.cuh"
#include "common/eights.cuh"
#include "rows/args.h"

constexpr Layout LAYOUT = Layout(SGB_LAYOUT);
constexpr bool WHOLE = LAYOUT == WHOLE_RUN;
constexpr int SIZE = SGB_TYPE == SGB_TYPE_F32 ? 4 : 2;

SGB_INLINE float &slot(int level, int i, uint32_t thread) {
    return shared_at<float>(shared_start() + 4 * ((8 * level + i) * blockDim.x * blockDim.y + thread));
}

SGB_INLINE uint32_t own_thread() {
    return threadIdx.y * blockDim.x + threadIdx.x;
}

// Sums that take the terms of two runs. They skip padding, which could only change the sign of a zero.
struct Pair {
    Floats &sums;
    bool maximum, second;

    SGB_METHOD void take(int count, const Floats &terms) const {
#pragma unroll
        for (int i = 0; i < 8; i++)
            if (WHOLE || i < count)
                sums[i] = second ? sgb_row_join(maximum, sums[i], terms[i]) : terms[i];
    }
};

// give(j, pair) hands the terms of run j to the pair, unless the run is absent.
template <class Give>
SGB_INLINE void fold_four(bool maximum, Floats &sums, Give give) {
    Floats odd;
#pragma unroll
    for (int i = 0; i < 8; i++)
        sums[i] = odd[i] = sgb_row_padding(maximum);
#pragma unroll
    for (int j = 0; j < 4; j++)
        give(j % 2 * 2 + j / 2, Pair{j / 2 ? odd : sums, maximum, j % 2 == 1});
#pragma unroll
    for (int i = 0; i < 8; i++)
        sums[i] = sgb_row_join(maximum, sums[i], odd[i]);
}

// Folds 4 << depth runs. fetch(j) starts to load run j, and give(j, fetched, pair) hands its terms over.
// Taken in bit-reversed order, groups of four meet like the carries of a counter.
template <class Fetch, class Give>
SGB_INLINE void fold_own(bool maximum, int depth, Floats &sums, Fetch fetch, Give give) {
#pragma unroll 1
    for (uint32_t group = 0; group >> depth == 0; group++) {
        const int first = (int)(__brev(group) >> 1 >> (31 - depth));
        const decltype(fetch(0)) fetched[] = {fetch(first), fetch(first + (1 << depth)),
                                              fetch(first + (2 << depth)), fetch(first + (3 << depth))};
        fold_four(maximum, sums, [&](int j, Pair pair) { give(first + (j << depth), fetched[j], pair); });
        int level = 0;
#pragma unroll 1
        for (; group >> level & 1; level++)
#pragma unroll
            for (int i = 0; i < 8; i++)
                sums[i] = sgb_row_join(maximum, slot(level, i, own_thread()), sums[i]);
        if (level < depth)
#pragma unroll
            for (int i = 0; i < 8; i++)
                slot(level, i, own_thread()) = sums[i];
    }
}

// Folds the sums of `count` threads that lie `apart`, until the first `left` have them. The whole block calls
// it.
SGB_INLINE void fold_threads(bool maximum, Floats &sums, uint32_t place, uint32_t count, uint32_t left,
                             uint32_t apart) {
#pragma unroll 1
    for (uint32_t half = count / 2; half >= left; half /= 2) {
        if (place >= half && place < 2 * half)
#pragma unroll
            for (int i = 0; i < 8; i++)
                slot(0, i, own_thread()) = sums[i];
        __syncthreads();
        if (place < half)
#pragma unroll
            for (int i = 0; i < 8; i++)
                sums[i] = sgb_row_join(maximum, sums[i], slot(0, i, own_thread() + half * apart));
    }
}

// Up to eight elements of x and of the gradient, `step` apart from `index` on.
struct Fetched {
    Eight<2 * SIZE> x, grad;

    SGB_INLINE int type(const SgbRowArgs &args) { return SGB_TYPE == SGB_TYPE_16 ? args.type : SGB_TYPE; }

    SGB_METHOD Fetched(const SgbRowArgs &args, bool backward, int64_t index, int step, int count) {
        x.template load<LAYOUT>(type(args), args.x + index * SIZE, step * SIZE, count);
        if (backward)
            grad.template load<LAYOUT>(type(args), args.grad + index * SIZE, step * SIZE, count);
    }
};

SGB_INLINE void load_parameter(const SgbRowArgs &args, uint64_t base, int64_t column, int step, int count,
                               Floats &values) {
    const int type = WHOLE ? SGB_TYPE : args.parameter_type, size = sgb_type_size(type);
    if (base)
        load_eight<LAYOUT>(type, base + column * size, step * size, count, values);
}

struct Elements {
    Floats x, grad = {}, weight = {1.0F, 1.0F, 1.0F, 1.0F, 1.0F, 1.0F, 1.0F, 1.0F};

    SGB_METHOD Elements(const SgbRowArgs &args, const Fetched &fetched, bool backward) {
        fetched.x.widen(Fetched::type(args), x);
        if (backward)
            fetched.grad.widen(Fetched::type(args), grad);
    }

    SGB_METHOD SgbRowElement operator[](int i) const { return {x[i], grad[i], weight[i]}; }
};
