#include "runtime/regions.h"

#include "base/error.h"
#include "base/sizes.h"

// Beyond any address space, and small enough that sums and products of offsets stay in range.
static const int64_t LARGEST_SPAN = INT64_C(1) << 57;

static bool is_empty(const SgbRegion *region) {
    return region->rows == 0 || region->columns == 0;
}

static int64_t matrix_span(const SgbRegion *region) {
    return sgb_plus(sgb_times(region->rows - 1, region->pitch), region->columns);
}

static int64_t span_bytes(const SgbRegion *region) {
    return sgb_times(sgb_plus(sgb_times(region->matrices - 1, region->stride), matrix_span(region)),
                     region->element_bytes);
}

int32_t sgb_check_region(const SgbRegion *r) {
    if (is_empty(r))
        return SGB_OK;
    if (!r->base)
        return sgb_fail(SGB_ERR_INVALID_ARG, "%s is NULL, but has %" PRId64 " x %" PRId64 " elements",
                        r->name, r->rows, r->columns);
    if (r->base & (uint64_t)(r->element_bytes - 1))
        return sgb_fail(SGB_ERR_INVALID_ARG,
                        "%s is 0x%" PRIx64 ", which is not a multiple of its %d-byte element", r->name,
                        r->base, r->element_bytes);
    const int64_t bytes = span_bytes(r);
    // An input's matrices may overlap, and then hold more than they span.
    const int64_t held =
        sgb_times(sgb_times(r->stride ? r->matrices : 1, r->rows), sgb_times(r->columns, r->element_bytes));
    if (sgb_max(bytes, held) > LARGEST_SPAN || r->base + (uint64_t)bytes < r->base)
        return sgb_fail(SGB_ERR_INVALID_ARG,
                        "%s overflows the address space: %" PRId64 " x %" PRId64 " x %" PRId64
                        " elements with strides %" PRId64 " and %" PRId64 " at 0x%" PRIx64,
                        r->name, r->matrices, r->rows, r->columns, r->stride, r->pitch, r->base);
    return SGB_OK;
}

int32_t sgb_check_distinct(const SgbRegion *r) {
    if (is_empty(r) || r->matrices == 1 || r->stride >= matrix_span(r))
        return SGB_OK;
    // Matrices may also interleave within each row, as attention heads do.
    if (r->stride >= r->columns && r->pitch >= (r->matrices - 1) * r->stride + r->columns)
        return SGB_OK;
    return sgb_fail(SGB_ERR_INVALID_ARG,
                    "%s has a stride of %" PRId64 ", so its %" PRId64 " matrices, which each span %" PRId64
                    " elements, overlap",
                    r->name, r->stride, r->matrices, matrix_span(r));
}

static uint64_t common_divisor(uint64_t a, uint64_t b) {
    while (b) {
        const uint64_t rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}

// A region lies within runs of `width` bytes that start multiples of `period` bytes from its first.
typedef struct {
    uint64_t width, period;
} Runs;

// A run is a piece of a row, or a row, or it spans the axis of the lesser stride.
enum { PIECES, ROWS, JOINED, KINDS_OF_RUNS };

static Runs runs_of(const SgbRegion *r, int kind) {
    const uint64_t size = (uint64_t)r->element_bytes, pitch = r->rows > 1 ? (uint64_t)r->pitch : 0;
    const uint64_t stride = r->matrices > 1 ? (uint64_t)r->stride : 0;
    if (kind == PIECES && r->piece)
        return (Runs){(uint64_t)r->piece * size,
                      common_divisor(common_divisor(pitch, stride), (uint64_t)r->step) * size};
    if (kind != JOINED)
        return (Runs){(uint64_t)r->columns * size, common_divisor(pitch, stride) * size};
    const uint64_t lesser =
        stride < pitch ? (uint64_t)(r->matrices - 1) * stride : (uint64_t)(r->rows - 1) * pitch;
    return (Runs){(lesser + (uint64_t)r->columns) * size, (stride < pitch ? pitch : stride) * size};
}

int32_t sgb_check_apart(const SgbRegion *written, const SgbRegion *other) {
    if (is_empty(written) || is_empty(other))
        return SGB_OK;
    const SgbRegion *low = written->base < other->base ? written : other,
                    *high = low == written ? other : written;
    const uint64_t distance = high->base - low->base;
    if (distance >= (uint64_t)span_bytes(low))
        return SGB_OK;
    for (int i = 0; i < KINDS_OF_RUNS * KINDS_OF_RUNS; i++) {
        const Runs below = runs_of(low, i % KINDS_OF_RUNS), above = runs_of(high, i / KINDS_OF_RUNS);
        const uint64_t period = common_divisor(below.period, above.period);
        if (period && distance % period >= below.width && distance % period + above.width <= period)
            return SGB_OK;
    }
    return sgb_fail(
        SGB_ERR_INVALID_ARG,
        "%s (%" PRId64 " bytes at 0x%" PRIx64 ") overlaps %s (%" PRId64 " bytes at 0x%" PRIx64 ")",
        written->name, span_bytes(written), written->base, other->name, span_bytes(other), other->base);
}
