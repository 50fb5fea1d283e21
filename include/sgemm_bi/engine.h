/* Engines and their memory. One engine may be used from many threads at once. */
#ifndef SGEMM_BI_ENGINE_H
#define SGEMM_BI_ENGINE_H

#include "core.h"

/* CPU engines take host pointers and finish each call before it returns. */
#define SGB_DEVICE_CPU (-2)           /* with the tensor-core arithmetic of sm_90 and later */
#define SGB_DEVICE_CPU_AMPERE (-3)    /* with that of sm_80 to sm_89 */
#define SGB_DEVICE_CPU_BLACKWELL (-4) /* as SGB_DEVICE_CPU, but with the FP8 products of sm_100 and later */

/* A stream of 0 is the engine's, so CUDA's default streams have these handles. */
#define SGB_STREAM_LEGACY 1
#define SGB_STREAM_PER_THREAD 2

#define SGB_NO_SCRATCH (-1)

typedef struct SgbEngine SgbEngine;

/* Reports notes (with a `total` of 0) and the progress of compilation. It may be called from any
 * thread, but from one at a time, and only while the call that was given it or sgb_engine_load() runs. With
 * SGB_ENGINE_ON_DEMAND any call may report: first the kernels that the cache lacks, with a `done` of 0, and
 * then each as it is finished. */
typedef void (*SgbLogCallback)(void *user, const char *message, int32_t done, int32_t total);

typedef struct SgbEngineOptions {
    uint64_t size;
    int32_t device;
    uint32_t families;      /* SGB_FAMILY_ bits to load now; by default SGB_FAMILY_DENSE */
    uint64_t context;       /* your CUcontext, which then decides the device; by default the primary one */
    uint64_t stream;        /* your CUstream; by default the engine makes a non-blocking one */
    int64_t scratch_bytes;  /* the engine's own workspace: 32 MiB by default, or SGB_NO_SCRATCH */
    const char *cache_dir;  /* compiled kernels; "" for none; by default SGB_CACHE_DIR or the user's cache */
    const char *nvrtc_path; /* NVRTC's library or its folder; by default SGB_NVRTC, then a search */
    const char *force;      /* a backend or a variant for the calls of its tier; changes speed only */
    SgbLogCallback log;
    void *log_user;
    int32_t threads; /* for compiling and for a CPU engine; by default one per usable core */
    uint32_t flags;  /* SGB_ENGINE_ bits */
    /* Such as "sm_80": run the kernels that such a GPU gets, as PTX. The arithmetic stays this GPU's, except
     * that PTX cannot reach the FP8 tensor cores of sm_90: see `fp8_arithmetic`. */
    const char *architecture;
} SgbEngineOptions;

/* Compile the portable kernels to PTX for the driver, as is done for a GPU that is newer than NVRTC. */
#define SGB_ENGINE_PTX 0x1U
/* Also compile the variants that this GPU uses only when they are forced. A `force` in the options implies
 * it. */
#define SGB_ENGINE_EVERY_VARIANT 0x2U
/* Load only the `families` that are named, if any. A call of any other compiles just the kernels that it
 * needs, also during a graph capture. */
#define SGB_ENGINE_ON_DEMAND 0x4U
/* In place of some kernels that take several types, layouts or operations, use one for each. The bits are the
 * same. Each compiles sooner, which suits SGB_ENGINE_ON_DEMAND. */
#define SGB_ENGINE_SPECIALIZED 0x8U
/* Launch without PDL, so that no kernel starts before the one in front of it has ended. The bits are the
 * same. SGB_NO_PDL=1 in the environment sets it for every engine. */
#define SGB_ENGINE_NO_PDL 0x10U
/* Fail with SGB_ERR_IO if a kernel that was compiled cannot be written to the cache's folder. */
#define SGB_ENGINE_MUST_CACHE 0x20U

typedef struct SgbEngineInfo {
    uint64_t size;
    char name[96];         /* of the GPU, or "CPU" and the instruction set in use */
    char architecture[16]; /* what the kernels were compiled for, such as "sm_90a"; or "cpu" */
    char nvrtc_path[512];
    int32_t device;
    int32_t compute_capability; /* 90 for 9.0; 0 for a CPU */
    int32_t multiprocessors;    /* or a CPU engine's threads */
    int32_t arithmetic;         /* of the tensor-core tier: SGB_ARITHMETIC_AMPERE or _HOPPER */
    int32_t verified;           /* 1 if results recorded on this architecture confirm that arithmetic */
    int32_t driver_version;     /* 13000 for CUDA 13.0; 0 for a CPU */
    int32_t nvrtc_version;      /* likewise */
    uint32_t families;          /* wholly loaded */
    int32_t kernels;            /* loaded */
    int32_t cached_kernels;     /* of those, how many came from the disk cache */
    double load_seconds;        /* spent finding NVRTC and compiling and loading kernels */
    int32_t fp8_arithmetic;     /* of FP8 products: SGB_ARITHMETIC_AMPERE, _HOPPER or _BLACKWELL */
    int32_t reserved;
} SgbEngineInfo;

/* Where one call runs. Passing NULL means the engine's stream and the engine's scratch. */
typedef struct SgbLaunch {
    uint64_t size;
    uint64_t stream;
    uint64_t workspace; /* device memory with any contents; its size changes only a GEMM's speed */
    uint64_t workspace_bytes;
} SgbLaunch;

/* Creates an engine and compiles its dense kernels. On failure *out is NULL. */
SGB_API int32_t sgb_engine_create(int32_t device, SgbEngine **out);
SGB_API int32_t sgb_engine_create_with(const SgbEngineOptions *options, SgbEngine **out);

/* Waits for the engine's stream, then frees the engine. Accepts NULL. Work that you put on other
 * streams must have finished, and graphs that captured the engine's calls must not be launched again. */
SGB_API void sgb_engine_destroy(SgbEngine *engine);

/* Compiles and loads those of the SGB_FAMILY_ bits that are not loaded yet. */
SGB_API int32_t sgb_engine_load(SgbEngine *engine, uint32_t families);

/* The first waits for the engine's stream, and the second for every stream of its context. */
SGB_API int32_t sgb_engine_synchronize(const SgbEngine *engine);
SGB_API int32_t sgb_context_synchronize(const SgbEngine *engine);

/* The engine's CUstream; 0 for NULL and for a CPU engine. */
SGB_API uint64_t sgb_engine_stream(const SgbEngine *engine);

/* Set info->size first. */
SGB_API int32_t sgb_engine_info(const SgbEngine *engine, SgbEngineInfo *info);

/* Memory of the engine's device, aligned to 256 bytes. No bytes give the address 0, which may be freed.
 * The copies follow earlier work on the engine's stream, and are complete when they return. */
SGB_API int32_t sgb_alloc(const SgbEngine *engine, uint64_t bytes, uint64_t *address);
SGB_API int32_t sgb_free(const SgbEngine *engine, uint64_t address);
SGB_API int32_t sgb_upload(const SgbEngine *engine, uint64_t to, const void *from, uint64_t bytes);
SGB_API int32_t sgb_download(const SgbEngine *engine, void *to, uint64_t from, uint64_t bytes);

#endif
