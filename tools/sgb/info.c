// sgb info
#include <stdio.h>
#include <stdlib.h>

#include "base/device.h"
#include "cli.h"

static void print_version(const char *label, int version, const char *more) {
    printf("%-12s%d.%d%s%s\n", label, version / 1000, version % 1000 / 10, *more ? ", " : "", more);
}

// Says what is there, since the engine's error names only the first thing that is missing.
static int explain(const SgbEngineOptions *options) {
    printf("%-12scannot be used: %s\n", "GPU", sgb_last_error());
    int version = 0;
    if (cuda_open() == SGB_OK && cuda.cuDriverGetVersion(&version) == 0)
        print_version("driver", version, "");
    SgbEngineOptions probe = *options;
    probe.families = SGB_FAMILY_NONE;
    const bool found = sgb_compile("sm_80", &probe, NULL, NULL) == SGB_OK;
    printf("%-12s%s\n", "NVRTC", found ? "found" : sgb_last_error());
    printf("The CPU engines need neither: try --device cpu.\n");
    return EXIT_NO_GPU;
}

int run_info(const Arguments *arguments) {
    SgbEngine *engine = NULL;
    const int32_t status = sgb_engine_create_with(&arguments->engine, &engine);
    clear_progress();
    if (status == SGB_ERR_INVALID_ARG || status == SGB_ERR_UNCOVERED)
        usage_error("%s", sgb_last_error());
    printf("%-12s%s\n", "sgemm-bi", sgb_version());
    if (status != SGB_OK)
        return explain(&arguments->engine);

    const SgbEngineInfo info = engine_info(engine);
    if (info.device < 0) {
        printf("%-12s%s, %d threads\n", "device", info.name, info.multiprocessors);
    } else {
        printf("%-12s%d: %s, sm_%d, %d multiprocessors\n", "GPU", info.device, info.name,
               info.compute_capability, info.multiprocessors);
        print_version("driver", info.driver_version, "");
        print_version("NVRTC", info.nvrtc_version, info.nvrtc_path);
        printf("%-12s%d for %s, %d of them cached, ready in %.3f s\n", "kernels", info.kernels,
               info.architecture, info.cached_kernels, info.load_seconds);
    }
    printf("%-12s%s%s\n", "arithmetic", sgb_arithmetic_name(info.arithmetic),
           info.verified ? "" : " (unverified on this architecture: run sgb verify)");
    printf("%-12s%s\n", "for FP8", sgb_arithmetic_name(info.fp8_arithmetic));
    sgb_engine_destroy(engine);
    return EXIT_SUCCESS;
}
