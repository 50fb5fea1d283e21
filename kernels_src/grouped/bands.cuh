// Numbers the tiles of groups that share out rows. Each group starts a tile of its own, and a tall one is cut
// into bands, so that tiles which run together share their operands in L2.
#pragma once

#include "common/basics.cuh"
#include "grouped/args.h"

struct Place {
    int row, column; // the first counts rows, and the second tiles
};

// A warp walks the offsets for itself, so units must be asked for in ascending order. With `paired`, a unit
// is a tile and the one below it, for the two blocks of a cluster.
template <int TILE_M>
struct Bands {
    static constexpr int BAND_ROWS = 2048 / (2 * TILE_M) * (2 * TILE_M);
    int group = -1, group_end = 0;
    int start = 0, end = 0;       // of a band in the group
    uint32_t first = 0, last = 0; // the band's units, without the last

    SGB_METHOD int down(int paired) const { return (ceil_div(end - start, TILE_M) + paired) >> paired; }

    SGB_METHOD void next_group(const SgbGroups &groups, int size) {
        group_end = __shfl_sync(~0U, sgb_group_end(&groups, ++group, group_end, size), 0);
    }

    // Moves on to that unit's band, if there is one.
    SGB_METHOD bool reach(uint32_t unit, const SgbGroups &groups, int rows, int across, int paired) {
#pragma unroll 1
        while (unit >= last) {
            if (end == rows)
                return false;
            if (end == group_end)
                next_group(groups, rows);
            start = end;
            end += sgb_min(group_end - end, BAND_ROWS);
            first = last;
            last += down(paired) * across;
        }
        return true;
    }

    // Of this block's tile.
    SGB_METHOD Place place(uint32_t unit, int paired) const {
        const int column = (int)((unit - first) / down(paired)),
                  row = (int)(unit - first) - column * down(paired);
        return {start + ((row << paired) + ((int)blockIdx.x & paired)) * TILE_M, column};
    }
};
