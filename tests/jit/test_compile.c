// Compiles every kernel for the architectures that are named as arguments, or for all from sm_80 that NVRTC
// lists. With --sampled alone, it takes sm_90a, and sm_86 for the GEMMs. It needs NVRTC and no GPU.
#include <locale.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/device.h"
#include "cuda/nvrtc.h"
#include "runtime/registry.h"
#include "support/test.h"

typedef struct {
    const char *architecture;
    int kernels, faults;
} Totals;

static void check_kernel(void *user, const SgbKernelInfo *kernel) {
    Totals *totals = user;
    const SgbDevice device = sgb_typical_device((int)strtol(totals->architecture + 3, NULL, 10));
    totals->kernels += kernel->family == SGB_FAMILY_DENSE;
    if (kernel->spill_bytes > 0 || kernel->shared_bytes > device.shared_bytes ||
        kernel->registers * kernel->threads > 65536) {
        print_error("%s: %d bytes spilled, %d shared, %d registers\n", kernel->name, kernel->spill_bytes,
                    kernel->shared_bytes, kernel->registers);
        totals->faults++;
    }
}

// The assembler's warning that it had to serialise wgmma arrives as a note.
static void check_note(void *user, const char *message, int32_t done, int32_t total) {
    if (done == 0 && total == 0)
        print_message("%s\n", message);
    ((Totals *)user)->faults += strstr(message, "Performance Loss") != NULL;
}

static void check_kernels(const char *architecture, uint32_t families, uint32_t flags) {
    const bool has_locale = setlocale(LC_ALL, "C.UTF-8");
    Totals totals = {architecture, 0, 0};
    const SgbEngineOptions options = {
        .size = sizeof options, .families = families, .log = check_note, .log_user = &totals, .flags = flags};
    assert_ok(sgb_compile(architecture, &options, check_kernel, &totals));
    print_message("%s: %d dense kernels\n", architecture, totals.kernels);
    assert_in_range(totals.kernels, 20, 160);
    assert_int_equal(totals.faults, 0);
    assert_string_equal(setlocale(LC_ALL, NULL), has_locale ? "C.UTF-8" : "C");
    assert_true(uselocale((locale_t)0) == LC_GLOBAL_LOCALE);
}

static void every_kernel_compiles_within_its_limits(void **state) {
    char **architecture = *state;
    if (*architecture && strcmp(*architecture, "--sampled") == 0) {
        check_kernels("sm_90a", SGB_ALL_FAMILIES, 0);
        check_kernels("sm_90a", SGB_FAMILY_DENSE | SGB_FAMILY_ATTENTION, SGB_ENGINE_SPECIALIZED);
        // Hopper's kernels for the other ops include those of other GPUs.
        check_kernels("sm_86",
                      SGB_FAMILY_DENSE | SGB_FAMILY_QUANTIZED | SGB_FAMILY_BINARY | SGB_FAMILY_FP8 |
                          SGB_FAMILY_CONVOLUTION,
                      SGB_ENGINE_EVERY_VARIANT);
        return;
    }
    for (; *architecture; architecture++) {
        check_kernels(*architecture, SGB_ALL_FAMILIES, SGB_ENGINE_EVERY_VARIANT);
        check_kernels(*architecture, SGB_ALL_FAMILIES, SGB_ENGINE_EVERY_VARIANT | SGB_ENGINE_SPECIALIZED);
    }
}

enum { MOST_ARCHS = 128 };

static int32_t list_architectures(char **listed) {
    static char names[MOST_ARCHS][16];
    int count = 0, archs[MOST_ARCHS];
    SgbNvrtc nvrtc;
    const int32_t status = sgb_nvrtc_open(&nvrtc, NULL, 0);
    if (status == SGB_OK && (nvrtc.nvrtcGetNumSupportedArchs(&count) || count > MOST_ARCHS ||
                             nvrtc.nvrtcGetSupportedArchs(archs)))
        die("NVRTC does not list its architectures");
    for (int i = 0; i < count; i++) {
        snprintf(names[i], sizeof *names, "sm_%d", archs[i]);
        if (archs[i] >= SGB_OLDEST_ARCH)
            *listed++ = names[i];
    }
    return status;
}

int main(int argc, char **argv) {
    char *listed[MOST_ARCHS + 1] = {NULL};
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_prestate(every_kernel_compiles_within_its_limits, argc > 1 ? argv + 1 : listed)};
    if (list_architectures(listed) != SGB_OK) {
        printf("skipped: %s\n", sgb_last_error());
        return EXIT_SKIPPED;
    }
    return cmocka_run_group_tests(tests, NULL, NULL);
}
