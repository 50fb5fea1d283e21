// The kernels of the delta op.
#include <stdio.h>

#include "delta/formulas.h"
#include "ops/delta/delta.h"
#include "sgemm_bi/delta.h"

enum {
    SQUARE = 2 * SGB_SQUARE,
    FACTORS = sizeof(SgbFactors),
    SLOTS = SGB_DELTA_ROLES * SGB_DELTA_VARIANTS * 16
};

static bool is_scan(SgbDeltaKernel k) {
    return k.role == SGB_DELTA_SCAN || k.role == SGB_DELTA_SCAN_BACKWARD;
}

static bool has_backends(SgbDeltaKernel k) {
    return is_scan(k) || k.role == SGB_DELTA_GRADIENTS;
}

static SgbDeltaKernel as_compiled(SgbDeltaKernel k) {
    if (k.variant == SGB_DELTA_GENERAL || k.role == SGB_DELTA_SUM_HEADS)
        return (SgbDeltaKernel){k.role == SGB_DELTA_SCAN_BACKWARD ? SGB_DELTA_SCAN
                                : k.role == SGB_DELTA_STEP        ? SGB_DELTA_PREPARE
                                                                  : k.role,
                                SGB_DELTA_GENERAL,
                                false,
                                false,
                                2,
                                1};
    k.groups = is_scan(k) && k.variant == SGB_DELTA_WGMMA && k.atoms == 2 ? k.groups : 1;
    k.atoms = is_scan(k) || k.role == SGB_DELTA_STEP ? k.atoms : 2;
    k.is_delta = k.is_delta && has_backends(k);
    k.variant = has_backends(k) ? k.variant : SGB_DELTA_MMA;
    return k;
}

int sgb_delta_slot(SgbDeltaKernel kernel) {
    const SgbDeltaKernel k = as_compiled(kernel);
    return (int)(k.role * SGB_DELTA_VARIANTS + k.variant) * 16 + 8 * k.is_f16 + 4 * k.is_delta +
           2 * (k.atoms > 2) + (k.groups > 1);
}

int sgb_delta_threads(SgbDeltaKernel kernel) {
    const SgbDeltaKernel k = as_compiled(kernel);
    return k.variant == SGB_DELTA_GENERAL || k.role == SGB_DELTA_GRADIENTS
               ? 256
               : 128 + 128 * is_scan(k) * k.groups;
}

static int gradient_stages(SgbDeltaKernel k) {
    return k.variant == SGB_DELTA_WGMMA ? 3 : 1;
}

int sgb_delta_shared_bytes(SgbDeltaKernel k) {
    if (k.variant == SGB_DELTA_GENERAL || k.role == SGB_DELTA_SUM_HEADS)
        return k.role == SGB_DELTA_SUM_HEADS ? 0 : SGB_TEAM_SHARED_BYTES;
    if (is_scan(k))
        return (2 * k.atoms + k.groups + 1 + k.is_delta) * SQUARE + FACTORS;
    if (k.role == SGB_DELTA_GRADIENTS)
        return gradient_stages(k) * (8 * SQUARE + FACTORS + 8) + (int)sizeof(SgbGateSums);
    if (k.role == SGB_DELTA_STEP)
        return (k.atoms + 2 + 4 * k.is_delta) * SQUARE + FACTORS;
    return 2 * FACTORS + (int)sgb_max(2 * k.atoms * SQUARE, 2 * 4 * SGB_SIDE * (SGB_SIDE + 8));
}

static SgbVariantName name_variant(int index) {
    static const SgbVariantName NAMES[SGB_DELTA_VARIANTS + 1] = {{"delta_wgmma", "wgmma", SGB_TIER_TENSOR},
                                                                 {"delta_mma", "mma", SGB_TIER_TENSOR},
                                                                 {"delta_general", "", SGB_ANY_TIER}};
    return NAMES[sgb_min(index, SGB_DELTA_VARIANTS)];
}

static bool has_variant(const SgbDevice *device, int index) {
    return index != SGB_DELTA_WGMMA || sgb_has_wgmma(device);
}

static int count_slots(void) {
    return SLOTS;
}

static void describe_fast(SgbDeltaKernel k, SgbKernelSpec *spec) {
    const SgbVariantName variant = name_variant((int)k.variant);
    char *name = spec->info.name;
    const size_t used = strlen(name);
    snprintf(name + used, sizeof spec->info.name - used, "%s%s%s%s%s_%s", has_backends(k) ? "_" : "",
             has_backends(k) ? variant.backend : "", has_backends(k) && !k.is_delta ? "_mamba2" : "",
             k.atoms > 2 ? "_256" : "", k.groups > 1 ? "_wide" : "", k.is_f16 ? "f16" : "bf16");
    if (has_backends(k))
        sgb_name_variant(spec, variant.name, variant.backend);
    spec->info.tier = SGB_TIER_TENSOR;
    sgb_define(spec, "FORMAT", k.is_f16 ? SGB_TYPE_F16 : SGB_TYPE_BF16);
    sgb_define(spec, "ON_WGMMA", k.variant == SGB_DELTA_WGMMA);
    sgb_define(spec, "IS_DELTA", k.is_delta);
    sgb_define(spec, "BACKWARD", k.role == SGB_DELTA_SCAN_BACKWARD);
    sgb_define(spec, "ATOMS", k.atoms);
    sgb_define(spec, "GROUPS", k.groups);
    sgb_define(spec, "STAGES", gradient_stages(k));
    sgb_define(spec, "SHARED_BYTES", spec->info.shared_bytes);
}

static bool describe(const SgbDevice *device, int slot, SgbKernelSpec *spec) {
    static const struct {
        const char *name, *file;
        SgbDeltaPhase phase;
    } ROLES[SGB_DELTA_ROLES] = {{"delta_prepare", "delta/prepare.cu", SGB_PREPARING},
                                {"delta_scan", "delta/scan.cu", SGB_SCANNING},
                                {"delta_scan_backward", "delta/scan.cu", SGB_SCANNING},
                                {"delta_gradients", "delta/gradients.cu", SGB_DIFFERENTIATING},
                                {"delta_step", "delta/step.cu"},
                                {"delta_sum_heads", "delta/sum_heads.cu"}};
    const SgbDeltaKernel k = {(SgbDeltaRole)(slot / 16 / SGB_DELTA_VARIANTS),
                              (SgbDeltaVariant)(slot / 16 % SGB_DELTA_VARIANTS),
                              slot & 8,
                              slot & 4,
                              slot & 2 ? 4 : 2,
                              1 + slot % 2};
    const bool is_spare =
        k.variant == SGB_DELTA_MMA && has_backends(k) && sgb_has_wgmma(device) && !device->every_variant;
    if (sgb_delta_slot(k) != slot || !has_variant(device, (int)k.variant) || is_spare)
        return false;
    sgb_start_spec(spec, SGB_FAMILY_DELTA, slot, ROLES[k.role].name, ROLES[k.role].file);
    spec->info.threads = sgb_delta_threads(k);
    spec->info.shared_bytes = sgb_delta_shared_bytes(k);
    sgb_define(spec, "PLAIN_POINTERS", 1);
    if (k.variant != SGB_DELTA_GENERAL) {
        describe_fast(k, spec);
    } else if (k.role != SGB_DELTA_SUM_HEADS) {
        snprintf(spec->info.name, sizeof spec->info.name, "%s_general", ROLES[k.role].name);
        spec->file = "delta/general.cu";
        sgb_name_variant(spec, name_variant(SGB_DELTA_GENERAL).name, "");
        sgb_define(spec, "PHASE", (int)ROLES[k.role].phase);
    }
    return true;
}

const SgbKernelTable sgb_delta_kernels = {count_slots, describe, name_variant, has_variant};
