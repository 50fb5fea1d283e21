#include "jit/spec.h"

#include <stdio.h>
#include <string.h>

void sgb_start_spec(SgbKernelSpec *spec, uint32_t family, int slot, const char *name, const char *file) {
    *spec = (SgbKernelSpec){.info = {.size = sizeof spec->info,
                                     .family = family,
                                     .role = SGB_KERNEL_SUPPORT,
                                     .threads = SGB_SUPPORT_THREADS},
                            .slot = slot,
                            .file = file};
    snprintf(spec->info.name, sizeof spec->info.name, "%s", name);
}

void sgb_define(SgbKernelSpec *spec, const char *name, int value) {
    const size_t used = strlen(spec->defines);
    snprintf(spec->defines + used, sizeof spec->defines - used, "#define SGB_%s %d\n", name, value);
}

void sgb_name_variant(SgbKernelSpec *spec, const char *variant, const char *backend) {
    snprintf(spec->info.variant, sizeof spec->info.variant, "%s", variant);
    snprintf(spec->info.kernel_family, sizeof spec->info.kernel_family, "%s", backend);
}

void sgb_specialize(SgbKernelSpec *spec, const char *what) {
    const size_t used = strlen(spec->info.name);
    snprintf(spec->info.name + used, sizeof spec->info.name - used, "_%s", what);
    spec->info.specialized = 1;
}
