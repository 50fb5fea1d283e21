#include "runtime/force.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/error.h"

SgbForce sgb_match_force(const SgbKernelTable *kernels, const char *name) {
    SgbForce force = {0};
    SgbVariantName variant;
    for (int i = 0; name && *name && (variant = kernels->variant(i)).name; i++) {
        const bool by_backend = strcmp(name, variant.backend) == 0;
        if (by_backend || strcmp(name, variant.name) == 0)
            force = (SgbForce){force.variants | UINT64_C(1) << i, by_backend ? variant.backend : variant.name,
                               variant.tier, by_backend};
    }
    return force;
}

static bool is_compiled(const SgbKernelTable *kernels, const SgbDevice *device, const SgbForce *force) {
    for (int i = 0; i < SGB_MOST_VARIANTS; i++)
        if (force->variants >> i & 1 && (!kernels->has_variant || kernels->has_variant(device, i)))
            return true;
    return false;
}

static int32_t require_compiled(const SgbKernelTable *kernels, const SgbDevice *device,
                                const SgbForce *force) {
    if (is_compiled(kernels, device, force))
        return SGB_OK;
    const SgbArchName target = sgb_target_name(device);
    SgbDevice complete = *device;
    complete.every_variant = true;
    return sgb_fail(SGB_ERR_UNCOVERED, "force is \"%s\", which is not compiled for %s%s", force->name,
                    target.text,
                    is_compiled(kernels, &complete, force) ? " without SGB_ENGINE_EVERY_VARIANT" : "");
}

int32_t sgb_read_call_force(const SgbOp *op, const SgbDevice *device, const char *name, SgbForce *force) {
    *force = sgb_match_force(op->kernels, name);
    if (*name && !force->variants)
        return sgb_fail(SGB_ERR_INVALID_ARG,
                        "force is \"%s\", which is no backend or variant of the %s kernels", name, op->name);
    return *name && device ? require_compiled(op->kernels, device, force) : SGB_OK;
}

// The first op that knows the name must have it on this device.
int32_t sgb_read_engine_force(const SgbDevice *device, const char *name, SgbForce forces[SGB_OP_COUNT]) {
    bool known = !name || !*name;
    for (int i = 0; i < SGB_OP_COUNT; i++) {
        forces[i] = sgb_match_force(sgb_ops[i]->kernels, name);
        forces[i].optional = forces[i].variants && !sgb_ops[i]->obeys_engine;
        if (forces[i].variants && !known)
            SGB_TRY(require_compiled(sgb_ops[i]->kernels, device, &forces[i]));
        known = known || forces[i].variants;
    }
    return known ? SGB_OK
                 : sgb_fail(SGB_ERR_INVALID_ARG,
                            "force is \"%s\", which is neither fma, mma, wgmma nor a variant", name);
}

int32_t sgb_uncovered(const SgbForce *force, const char *format, ...) {
    char call[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(call, sizeof call, format, arguments);
    va_end(arguments);
    return force->variants
               ? sgb_fail(SGB_ERR_UNCOVERED, "%s is forced, but does not cover %s", force->name, call)
               : sgb_fail(SGB_ERR_UNCOVERED, "no kernel covers %s", call);
}
