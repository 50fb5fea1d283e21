// A GPU as the planner and the compiler see it: plain numbers, so tests can describe any GPU.
#ifndef SGB_BASE_DEVICE_H
#define SGB_BASE_DEVICE_H

#include <stdbool.h>
#include <stdint.h>

enum { SGB_OLDEST_ARCH = 80 };

typedef struct {
    int arch;   // 90 for compute capability 9.0
    int target; // what kernels are compiled for: `arch`, or an older one as PTX
    bool ptx;   // the driver finishes the compilation
    bool pdl;   // programmatic dependent launch: a kernel may start while the one before it still runs
    bool every_variant; // is compiled, and not only those that the planner may choose
    bool specialized;   // as in SGB_ENGINE_SPECIALIZED
    int multiprocessors;
    int shared_bytes;       // that one block may have
    double bytes_per_cycle; // of memory bandwidth, for the whole GPU
} SgbDevice;

typedef struct {
    char text[16];
} SgbArchName;

// A typical GPU of an architecture, for when none is at hand.
SgbDevice sgb_typical_device(int arch);

// Reads a name such as "sm_86" or "sm_90a".
int32_t sgb_parse_architecture(const char *architecture, int *number);

// Limits the device to PTX for an architecture that is no newer than its own, and to that one's shared
// memory.
int32_t sgb_limit_device(SgbDevice *device, const char *architecture);

bool sgb_has_wgmma(const SgbDevice *device);

// As NVRTC spells it: "sm_90a", or "compute_80" for PTX.
SgbArchName sgb_target_name(const SgbDevice *device);

// The SGB_ARITHMETIC_ of an architecture's tensor cores, and whether recorded results confirm it.
int sgb_tensor_arithmetic(int arch);
bool sgb_arithmetic_is_verified(int arch);

// Only wgmma multiplies FP8 codes as they are. Elsewhere they are widened to 16 bits.
int sgb_fp8_arithmetic(const SgbDevice *device);

// Of any SGB_ARITHMETIC_ but the scalar one: its name, and the SGB_DEVICE_CPU that has it for FP8 products.
const char *sgb_arithmetic_name(int arithmetic);
int32_t sgb_cpu_device(int arithmetic);

#endif
