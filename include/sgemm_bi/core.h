/* Statuses, element types and errors.
 *
 * Device pointers and streams cross the interface as uint64_t. A struct that starts with `size` may
 * grow: zero it, set `size` to its sizeof, and fill in what you need. Zero is the default of every
 * optional field. */
#ifndef SGEMM_BI_CORE_H
#define SGEMM_BI_CORE_H

#include <stdint.h>

#ifdef __cplusplus
#define SGB_LINKAGE extern "C"
#else
#define SGB_LINKAGE extern
#endif

#ifdef __GNUC__
#define SGB_API SGB_LINKAGE __attribute__((visibility("default")))
#else
#define SGB_API SGB_LINKAGE
#endif

#define SGB_OK 0
#define SGB_ERR_CUDA 1             /* the driver or NVRTC is missing, or one of their calls failed */
#define SGB_ERR_UNCOVERED 2        /* no kernel, or not the forced one, can run this call */
#define SGB_ERR_DTYPE 3            /* a known type that this operation does not take */
#define SGB_ERR_UNSUPPORTED_ARCH 4 /* a GPU below sm_80, or an architecture that NVRTC lacks */
#define SGB_ERR_INVALID_ARG 5
#define SGB_ERR_PANIC 6      /* a fault in the library */
#define SGB_ERR_NO_MEMORY 7  /* on the host or the device */
#define SGB_ERR_NOT_LOADED 8 /* the op is not loaded: see sgb_engine_load() */
#define SGB_ERR_IO 9         /* the cache could not be listed, cleared or filled */

/* The number of the set of written orders that decides every result's bits. See docs/contract.md. */
#define SGB_CONTRACT 2

#define SGB_F32 0
#define SGB_BF16 1
#define SGB_F16 2
/* Only where an operation says so. */
#define SGB_F64 3
#define SGB_E4M3 4
#define SGB_I32 5
#define SGB_BOOL 6 /* a byte */
#define SGB_I64 7
#define SGB_U8 8

#define SGB_TIER_SCALAR 0 /* chains of fmaf; the same bits everywhere */
#define SGB_TIER_TENSOR 1 /* tensor cores, for bf16 and f16; the same bits within an arithmetic */

/* Which hardware gives the same bits. */
#define SGB_ARITHMETIC_SCALAR 0 /* every GPU and both CPU engines */
#define SGB_ARITHMETIC_AMPERE 1 /* sm_80 to sm_89, and SGB_DEVICE_CPU_AMPERE */
#define SGB_ARITHMETIC_HOPPER 2 /* sm_90 and later, and SGB_DEVICE_CPU */
/* Of FP8 products alone: sm_100 and later, and SGB_DEVICE_CPU_BLACKWELL. Their HOPPER is sm_90 alone. */
#define SGB_ARITHMETIC_BLACKWELL 3

/* The ops, as bits. Any others are in their own headers. */
#define SGB_FAMILY_DENSE 0x1U
#define SGB_FAMILY_QUANTIZED 0x2U
#define SGB_FAMILY_BINARY 0x4U
#define SGB_FAMILY_QR 0x8U
#define SGB_FAMILY_ROWS 0x10U
#define SGB_FAMILY_ATTENTION 0x20U
#define SGB_FAMILY_GROUPED 0x40U
#define SGB_FAMILY_NONE 0x80000000U /* in the options: load nothing yet */

/* The message of this thread's last failed call. Never NULL. */
SGB_API const char *sgb_last_error(void);

/* The library's version, as "major.minor.patch". */
SGB_API const char *sgb_version(void);

#endif
