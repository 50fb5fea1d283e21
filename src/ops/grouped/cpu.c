#include "ops/grouped/grouped.h"

#include "ops/dense/cpu.h"

int32_t sgb_cpu_grouped_gemm(const SgbCpu *cpu, const void *problem) {
    const SgbGroupedProblem *grouped = problem;
    const SgbGemmProblem *whole = &grouped->dense;
    const bool by_rows = whole->a_layout == SGB_K_MAJOR;
    int32_t start = 0;
    for (int32_t group = 0; group < grouped->groups.count + by_rows; group++) {
        const int32_t end =
            sgb_group_end(&grouped->groups, group, start, (int32_t)(by_rows ? whole->m : whole->k));
        const int32_t row = by_rows ? start : 0, term = by_rows ? 0 : start;
        SgbGemmProblem part = *whole;
        part.out.base = sgb_address(&whole->out, group, row, 0);
        part.a.base = sgb_address(&whole->a, group, row, term);
        part.b.base = sgb_address(&whole->b, group, term, 0);
        part.batch = 1;
        *(by_rows ? &part.m : &part.k) = end - start;
        part.k = group == grouped->groups.count ? 0 : part.k;
        part.segment = sgb_min(whole->segment, part.k);
        SGB_TRY(sgb_cpu_gemm(cpu, &part));
        start = end;
    }
    return SGB_OK;
}
