#include "runtime/checks.h"

#include "base/error.h"

int32_t sgb_check_dtype(const char *name, int32_t dtype) {
    if (dtype < SGB_F32 || dtype > SGB_F16)
        return sgb_fail(SGB_ERR_INVALID_ARG,
                        "%s is %" PRId32 ", not SGB_F32 (0), SGB_BF16 (1) or SGB_F16 (2)", name, dtype);
    return SGB_OK;
}

int32_t sgb_check_wide_dtype(const char *name, int32_t dtype) {
    return sgb_check_choice(name, dtype, SGB_F32, SGB_F64, "SGB_F32, SGB_BF16, SGB_F16 or SGB_F64");
}

int32_t sgb_check_not_negative(const char *name, int64_t value) {
    return value < 0 ? sgb_fail(SGB_ERR_INVALID_ARG, "%s is %" PRId64 ", below 0", name, value) : SGB_OK;
}

int32_t sgb_check_range(const char *name, int64_t value, int64_t least, int64_t most) {
    if (value < least || value > most)
        return sgb_fail(SGB_ERR_INVALID_ARG, "%s is %" PRId64 ", not from %" PRId64 " to %" PRId64, name,
                        value, least, most);
    return SGB_OK;
}

int32_t sgb_check_tier(int32_t tier, int32_t dtype) {
    if (tier != SGB_TIER_SCALAR && tier != SGB_TIER_TENSOR)
        return sgb_fail(SGB_ERR_INVALID_ARG,
                        "tier is %" PRId32 ", not SGB_TIER_SCALAR (0) or SGB_TIER_TENSOR (1)", tier);
    if (tier == SGB_TIER_TENSOR && dtype == SGB_F32)
        return sgb_fail(SGB_ERR_DTYPE, "dtype is SGB_F32 (0), but tensor cores take SGB_BF16 or SGB_F16");
    return SGB_OK;
}

int32_t sgb_check_segment(int64_t segment) {
    SGB_TRY(sgb_check_not_negative("segment", segment));
    if (segment % 64)
        return sgb_fail(SGB_ERR_INVALID_ARG, "segment is %" PRId64 ", not 0 or a multiple of 64", segment);
    return SGB_OK;
}

int32_t sgb_check_contract(int32_t contract) {
    if (contract == 1)
        return sgb_fail(
            SGB_ERR_INVALID_ARG,
            "contract is 1, which release 0.3 removed. Set it to 0 or 2 and pin your digests afresh, "
            "or replay the run on release 0.2");
    if (contract && contract != SGB_CONTRACT)
        return sgb_fail(SGB_ERR_INVALID_ARG, "contract is %" PRId32 ", not 0 or SGB_CONTRACT (2)", contract);
    return SGB_OK;
}

int32_t sgb_check_reserved(int32_t reserved) {
    return reserved ? sgb_fail(SGB_ERR_INVALID_ARG, "reserved is %" PRId32 ", not 0", reserved) : SGB_OK;
}

int32_t sgb_check_choice(const char *name, int32_t value, int32_t first, int32_t last, const char *names) {
    if (value < first || value > last)
        return sgb_fail(SGB_ERR_INVALID_ARG, "%s is %" PRId32 ", not %s (%" PRId32 " to %" PRId32 ")", name,
                        value, names, first, last);
    return SGB_OK;
}

int32_t sgb_check_pitch(const char *name, int64_t *pitch, int64_t length) {
    if (*pitch && *pitch < length)
        return sgb_fail(SGB_ERR_INVALID_ARG,
                        "%s is %" PRId64 ", below the %" PRId64 " elements that it spans", name, *pitch,
                        length);
    *pitch = *pitch ? *pitch : length;
    return SGB_OK;
}
