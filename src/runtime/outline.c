#include "runtime/outline.h"

#include "base/error.h"

static int32_t list_region(SgbOutline *outline, const SgbRegion *region, bool written) {
    if (!region->rows || !region->columns)
        return SGB_OK;
    if (outline->count == SGB_MOST_REGIONS)
        return sgb_fail(SGB_ERR_PANIC, "%s is one more than the %d regions that a call has room for",
                        region->name, SGB_MOST_REGIONS);
    SGB_TRY(sgb_check_region(region));
    if (written)
        SGB_TRY(sgb_check_distinct(region));
    for (int i = 0; i < outline->count; i++)
        if (written || outline->written[i])
            SGB_TRY(written ? sgb_check_apart(region, &outline->regions[i])
                            : sgb_check_apart(&outline->regions[i], region));
    outline->has_work |= written;
    outline->written[outline->count] = written;
    outline->regions[outline->count++] = *region;
    return SGB_OK;
}

int32_t sgb_reads(SgbOutline *outline, SgbRegion region) {
    return list_region(outline, &region, false);
}

int32_t sgb_writes(SgbOutline *outline, SgbRegion region) {
    return list_region(outline, &region, true);
}
