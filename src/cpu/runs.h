// Moves runs of elements to and from arrays of f32, in loops that the compiler can vectorise.
#ifndef SGB_CPU_RUNS_H
#define SGB_CPU_RUNS_H

#include "common/numbers.h"

enum { SGB_CPU_RUN = 256, SGB_CACHE_LINE = 64 };

// No vector then straddles two cache lines.
#define SGB_CPU_ALIGNED _Alignas(SGB_CACHE_LINE)

// The elements lie `step` bytes apart.
static inline void sgb_load_run(int type, uint64_t from, int64_t step, int count, float *restrict values) {
    const uint16_t *halves = sgb_pointer(from);
    if (type == SGB_TYPE_F32 && step == 4)
        memcpy(values, sgb_pointer(from), 4 * (size_t)count);
    else if (type == SGB_TYPE_BF16 && step == 2)
        for (int i = 0; i < count; i++)
            values[i] = sgb_widen(SGB_TYPE_BF16, halves[i]);
    else if (type == SGB_TYPE_F16 && step == 2)
        for (int i = 0; i < count; i++)
            values[i] = sgb_widen(SGB_TYPE_F16, halves[i]);
    else if (type == SGB_TYPE_BOOL)
        for (int i = 0; i < count; i++)
            values[i] = (float)(((const unsigned char *)sgb_pointer(from))[i * step] != 0);
    else
        for (int i = 0; i < count; i++)
            values[i] = sgb_load(type, from + (uint64_t)(i * step));
}

// The run itself if it is f32 and dense, and otherwise `copy`, which it is loaded into.
static inline const float *sgb_view_run(int type, uint64_t from, int64_t step, int count, float *copy) {
    if (type == SGB_TYPE_F32 && step == 4)
        return sgb_pointer(from);
    sgb_load_run(type, from, step, count, copy);
    return copy;
}

// NOLINTBEGIN(clang-analyzer-core.CallAndMessage): it cannot tell that callers fill `count` values
static inline void sgb_store_run(int type, uint64_t to, int64_t step, int count,
                                 const float *restrict values) {
    uint32_t *words = sgb_pointer(to);
    uint16_t *halves = sgb_pointer(to);
    if (type == SGB_TYPE_F32 && step == 4)
        for (int i = 0; i < count; i++)
            words[i] = sgb_round_f32(values[i]);
    else if (type == SGB_TYPE_BF16 && step == 2)
        for (int i = 0; i < count; i++)
            halves[i] = sgb_round_bf16(values[i]);
    else if (type == SGB_TYPE_F16 && step == 2)
        for (int i = 0; i < count; i++)
            halves[i] = sgb_round_f16(values[i]);
    else
        for (int i = 0; i < count; i++)
            sgb_store(type, to + (uint64_t)(i * step), values[i]);
}
// NOLINTEND(clang-analyzer-core.CallAndMessage)

static inline void sgb_fill_run(float value, int count, float *values) {
    for (int i = 0; i < count; i++)
        values[i] = value;
}

#endif
