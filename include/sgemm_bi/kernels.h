/* Listing kernels, compiling them without a GPU, and their disk cache. */
#ifndef SGEMM_BI_KERNELS_H
#define SGEMM_BI_KERNELS_H

#include "engine.h"

#define SGB_KERNEL_PRODUCT 0
#define SGB_KERNEL_BIAS_GRADIENT 1
#define SGB_KERNEL_SUPPORT 2 /* any kernel but a GEMM's */

typedef struct SgbKernelInfo {
    uint64_t size;
    char name[96];          /* "gemm_mma_128x128_16bit_nt" */
    char variant[64];       /* "gemm_mma_128x128", or "" if it cannot be forced */
    char kernel_family[16]; /* its backend: "mma" */
    uint32_t family;        /* the SGB_FAMILY_ bit that loads it */
    int32_t role;           /* SGB_KERNEL_ */
    int32_t tier;
    uint32_t dtypes;  /* bit 1 << type for each operand type that it takes */
    uint32_t layouts; /* bit 1 << flags for each combination of SGB_TRANSPOSE_ flags that it takes */
    int32_t tile_m, tile_n, tile_k, stages;
    int32_t threads, shared_bytes;
    int32_t registers;   /* per thread; 0 for PTX */
    int32_t spill_bytes; /* of local memory per thread */
    int32_t specialized; /* 1 if only SGB_ENGINE_SPECIALIZED gives it */
} SgbKernelInfo;

/* Describes loaded kernel `index`, from 0 to below SgbEngineInfo's `kernels`. Set info->size first. */
SGB_API int32_t sgb_engine_kernel(const SgbEngine *engine, int32_t index, SgbKernelInfo *info);

typedef void (*SgbKernelCallback)(void *user, const SgbKernelInfo *info);

/* Compiles what an engine with these options (or NULL) would load on `architecture`, such as "sm_86",
 * into the options' cache. It needs NVRTC but no driver. `each`, if given, then sees every kernel. */
SGB_API int32_t sgb_compile(const char *architecture, const SgbEngineOptions *options, SgbKernelCallback each,
                            void *user);

typedef struct SgbCacheInfo {
    uint64_t size;
    char path[1024]; /* "" if the cache is turned off */
    int32_t usable;  /* 0 if it is off or cannot be trusted; the options' log is told why */
    int32_t entries;
    uint64_t bytes, limit_bytes;
} SgbCacheInfo;

/* The cache that an engine with these options (or NULL) would use. Set info->size first. */
SGB_API int32_t sgb_cache_info(const SgbEngineOptions *options, SgbCacheInfo *info);

/* Removes that cache's entries, and no other file. */
SGB_API int32_t sgb_cache_clear(const SgbEngineOptions *options);

#endif
