#include "base/error.h"
#include "cpu/cpu.h"

static const SgbCpuPath PATHS[] = {
#ifdef __x86_64__
    {"avx512", SGB_CPU_AVX512},
    {"avx2", SGB_CPU_AVX2},
#endif
    {"baseline", SGB_CPU_BASELINE},
    {"plain", SGB_CPU_PLAIN}};

const SgbCpuPath *sgb_cpu_path(int index) {
#ifdef __x86_64__
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma"))
        index += 2;
    else if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
             !__builtin_cpu_supports("avx512vl") || !__builtin_cpu_supports("avx512dq"))
        index += 1;
#endif
    return index < (int)SGB_COUNT(PATHS) ? &PATHS[index] : NULL;
}

int32_t sgb_find_cpu_path(const char *name, const SgbCpuPath **path) {
    for (int i = 0; (*path = sgb_cpu_path(i)); i++)
        if (!name || !*name || strcmp(name, (*path)->name) == 0)
            return SGB_OK;
    return sgb_fail(SGB_ERR_INVALID_ARG,
                    "force is \"%s\", but this CPU's paths go from \"plain\" up to \"%s\"", name,
                    sgb_cpu_path(0)->name);
}
