/* Checksums of arrays, at the speed of memory (SGB_FAMILY_CHECKSUM). Those of an array's parts add up to that
 * of the whole. They show faults and differences, but they are not cryptographic. */
#ifndef SGEMM_BI_CHECKSUM_H
#define SGEMM_BI_CHECKSUM_H

#include "plan.h"

#define SGB_FAMILY_CHECKSUM 0x1000000U
#define SGB_CHECKSUM_ARRAYS 12

typedef struct SgbChecksum {
    uint64_t size;
    uint64_t sums;                       /* uint64 [arrays], which each array's checksum is added to */
    uint64_t words[SGB_CHECKSUM_ARRAYS]; /* uint32 [counts[i]] */
    int64_t counts[SGB_CHECKSUM_ARRAYS];
    int64_t firsts[SGB_CHECKSUM_ARRAYS]; /* of a part: the index of its first word in the whole array */
    int64_t arrays;                      /* how many of those are used */
    const char *force; /* a CPU's instruction set, as in SgbEngineOptions, for this call alone */
} SgbChecksum;

SGB_API int32_t sgb_checksum(const SgbEngine *engine, const SgbChecksum *call, const SgbLaunch *launch);
SGB_API int32_t sgb_checksum_plan(const SgbEngine *engine, const SgbChecksum *call, SgbPlan **plan);

#endif
