#include "base/device.h"

#include <stdio.h>

#include "sgemm_bi/core.h"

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

bool sgb_has_wgmma(const SgbDevice *device) {
    return device->target == 90 && !device->ptx;
}

SgbArchName sgb_target_name(const SgbDevice *device) {
    SgbArchName name;
    snprintf(name.text, sizeof name.text, "%s_%d%s", device->ptx ? "compute" : "sm", device->target,
             sgb_has_wgmma(device) ? "a" : "");
    return name;
}

int sgb_tensor_arithmetic(int arch) {
    return arch < 90 ? SGB_ARITHMETIC_AMPERE : SGB_ARITHMETIC_HOPPER;
}

// The A100, Ada, the H100 and H200, and the B200: see docs/contract.md.
bool sgb_arithmetic_is_verified(int arch) {
    return arch == 80 || arch == 89 || arch == 90 || arch == 100;
}
