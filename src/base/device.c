#include "base/device.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/sizes.h"
#include "sgemm_bi/engine.h"

static int shared_kib(int arch) {
    if (arch == 80 || arch == 87)
        return 163;
    return arch >= 90 && arch < 120 ? 227 : 99;
}

SgbDevice sgb_typical_device(int arch) {
    return (SgbDevice){.arch = arch,
                       .target = arch,
                       .pdl = arch >= 90,
                       .every_variant = true,
                       .multiprocessors = arch >= 90 ? 132 : 108,
                       .shared_bytes = shared_kib(arch) * 1024,
                       .bytes_per_cycle = arch >= 90 ? 1690 : 1100};
}

int32_t sgb_parse_architecture(const char *architecture, int *number) {
    char *end = NULL;
    const bool starts_well =
        strncmp(architecture, "sm_", 3) == 0 && architecture[3] >= '1' && architecture[3] <= '9';
    const long arch = starts_well ? strtol(architecture + 3, &end, 10) : 0;
    if (!starts_well || arch > 9999 || (*end && (arch != 90 || strcmp(end, "a") != 0)))
        return sgb_fail(SGB_ERR_INVALID_ARG,
                        "the architecture is \"%s\", and should look like sm_86 or sm_90a", architecture);
    if (arch < SGB_OLDEST_ARCH)
        return sgb_fail(SGB_ERR_UNSUPPORTED_ARCH,
                        "the architecture is %s, and sm_%d (Ampere) or newer is needed", architecture,
                        SGB_OLDEST_ARCH);
    *number = (int)arch;
    return SGB_OK;
}

int32_t sgb_limit_device(SgbDevice *device, const char *architecture) {
    int arch = 0;
    SGB_TRY(sgb_parse_architecture(architecture, &arch));
    if (arch > device->arch)
        return sgb_fail(SGB_ERR_INVALID_ARG,
                        "the architecture is %s, but the GPU is sm_%d, which runs no newer code",
                        architecture, device->arch);
    device->target = arch;
    device->ptx = true;
    device->shared_bytes = (int)sgb_min(device->shared_bytes, shared_kib(arch) * 1024);
    return SGB_OK;
}

bool sgb_has_wgmma(const SgbDevice *device) {
    return device->target == 90 && !device->ptx;
}

SgbArchName sgb_target_name(const SgbDevice *device) {
    SgbArchName name = {""};
    snprintf(name.text, sizeof name.text, "%s_%d%s", device->ptx ? "compute" : "sm", device->target,
             sgb_has_wgmma(device) ? "a" : "");
    return name;
}

int sgb_tensor_arithmetic(int arch) {
    return arch < 90 ? SGB_ARITHMETIC_AMPERE : SGB_ARITHMETIC_HOPPER;
}

int sgb_fp8_arithmetic(const SgbDevice *device) {
    return device->arch >= 90 && !sgb_has_wgmma(device) ? SGB_ARITHMETIC_BLACKWELL
                                                        : sgb_tensor_arithmetic(device->arch);
}

static const struct {
    const char *name;
    int32_t cpu;
} ARITHMETICS[] = {[SGB_ARITHMETIC_AMPERE] = {"ampere", SGB_DEVICE_CPU_AMPERE},
                   [SGB_ARITHMETIC_HOPPER] = {"hopper", SGB_DEVICE_CPU},
                   [SGB_ARITHMETIC_BLACKWELL] = {"blackwell", SGB_DEVICE_CPU_BLACKWELL}};

const char *sgb_arithmetic_name(int arithmetic) {
    return ARITHMETICS[arithmetic].name;
}

int32_t sgb_cpu_device(int arithmetic) {
    return ARITHMETICS[arithmetic].cpu;
}

// The A100, Ada, the H100 and H200, and the B200: see docs/contract.md.
bool sgb_arithmetic_is_verified(int arch) {
    return arch == 80 || arch == 89 || arch == 90 || arch == 100;
}
