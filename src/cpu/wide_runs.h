// Moves runs of elements to and from arrays of f64, in loops that the compiler can vectorise.
#ifndef SGB_CPU_WIDE_RUNS_H
#define SGB_CPU_WIDE_RUNS_H

#include "common/doubles.h"
#include "cpu/runs.h"

// Runs a statement in which `known` is the type, as a constant.
#define SGB_WITH_WIDE_TYPE(type, ...)                                                                        \
    SGB_UNROLL for (int known = 0; known <= SGB_TYPE_F64; known++) if (known == (type)) __VA_ARGS__

// From element `first` on.
static inline void sgb_load_wide_run(int type, uint64_t base, int64_t first, int count,
                                     double *restrict values) {
    SGB_WITH_WIDE_TYPE(type,
                       for (int i = 0; i < count; i++) values[i] = sgb_load_wide(known, base, first + i);)
}

static inline void sgb_store_wide_run(int type, uint64_t base, int64_t first, int count,
                                      const double *restrict values) {
    // NOLINTNEXTLINE(clang-analyzer-core.CallAndMessage): it cannot tell that callers fill `count` values
    SGB_WITH_WIDE_TYPE(type,
                       for (int i = 0; i < count; i++) sgb_store_wide(known, base, first + i, values[i]);)
}

#endif
