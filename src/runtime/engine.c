// An engine's options, and which ops it may run.
#include "runtime/engine.h"

#include <stdlib.h>

#include "base/error.h"
#include "base/parallel.h"

enum { DEFAULT_SCRATCH_BYTES = 32 << 20 };

int32_t sgb_read_options(const SgbEngineOptions *given, SgbEngineOptions *options) {
    SGB_TRY(sgb_read_struct(options, sizeof *options, given, SGB_SIZE_THROUGH(SgbEngineOptions, flags),
                            "SgbEngineOptions"));
    if (options->device == -1 || options->device < SGB_DEVICE_CPU_BLACKWELL)
        return sgb_fail(SGB_ERR_INVALID_ARG,
                        "device is %" PRId32 ": give a GPU's number, SGB_DEVICE_CPU (-2), "
                        "SGB_DEVICE_CPU_AMPERE (-3) or SGB_DEVICE_CPU_BLACKWELL (-4)",
                        options->device);
    if (options->scratch_bytes < SGB_NO_SCRATCH)
        return sgb_fail(SGB_ERR_INVALID_ARG, "scratch_bytes is %" PRId64 ", below SGB_NO_SCRATCH (-1)",
                        options->scratch_bytes);
    if (options->threads < 0)
        return sgb_fail(SGB_ERR_INVALID_ARG, "threads is %" PRId32 ", below 0", options->threads);
    if (options->flags & ~(SGB_ENGINE_PTX | SGB_ENGINE_EVERY_VARIANT | SGB_ENGINE_ON_DEMAND |
                           SGB_ENGINE_SPECIALIZED | SGB_ENGINE_NO_PDL | SGB_ENGINE_MUST_CACHE))
        return sgb_fail(SGB_ERR_INVALID_ARG, "flags is 0x%" PRIx32 ", which has an unknown bit",
                        options->flags);
    SGB_TRY(sgb_check_families(options->families));
    if (!options->families && !(options->flags & SGB_ENGINE_ON_DEMAND))
        options->families = SGB_FAMILY_DENSE;
    options->scratch_bytes = options->scratch_bytes ? options->scratch_bytes : DEFAULT_SCRATCH_BYTES;
    options->flags |= options->force && *options->force ? SGB_ENGINE_EVERY_VARIANT : 0;
    const char *no_pdl = secure_getenv("SGB_NO_PDL");
    options->flags |= no_pdl && *no_pdl && strcmp(no_pdl, "0") != 0 ? SGB_ENGINE_NO_PDL : 0;
    options->threads = sgb_thread_count(options->threads);
    return SGB_OK;
}

int32_t sgb_engine_require(const SgbEngine *engine, uint32_t family) {
    SGB_REQUIRE(engine);
    if (engine->on_demand || engine->state->families & family)
        return SGB_OK;
    const char *name = sgb_ops[sgb_op_index(family)]->name;
    char capitals[32] = "";
    for (size_t i = 0; name[i] && i + 1 < sizeof capitals; i++)
        capitals[i] = (char)(name[i] >= 'a' ? name[i] - 'a' + 'A' : name[i]);
    return sgb_fail(SGB_ERR_NOT_LOADED,
                    "the %s op is not loaded: call sgb_engine_load(engine, SGB_FAMILY_%s), or name it in the "
                    "options' families",
                    name, capitals);
}
