// The vectorised routines. The build compiles this file once for each instruction set, and
// SGB_PANELS names the result.
#include "ops/dense/cpu_panels.h"

#include "ops/dense/cpu_tensor.h"

// Chains that the scalar routine holds in registers. Panels are padded with zeros to whole tiles.
enum { TILE_ROWS = 4, TILE_VECTORS = 2, TILE_COLUMNS = TILE_VECTORS * LANES };

static inline void pack_as(SgbPanel *panel, const SgbPanelSource *source, int type) {
    const int size = sgb_type_size(type);
    if (source->index_stride == size) {
        for (int term = 0; term < source->terms; term++)
            for (int i = 0; i < source->indices; i++)
                panel->values[term][i] =
                    sgb_load(type, source->base + (uint64_t)(term * source->term_stride + (int64_t)i * size));
        return;
    }
    for (int i = 0; i < source->indices; i++)
        for (int term = 0; term < source->terms; term++)
            panel->values[term][i] = sgb_load(
                type, source->base + (uint64_t)(term * source->term_stride + i * source->index_stride));
}

static void pack(SgbPanel *panel, const SgbPanelSource *source) {
    panel->type = source->type;
    panel->indices = source->indices;
    panel->terms = source->terms;
    const int64_t indices = sgb_round_up(source->indices, TILE_COLUMNS);
    for (int term = 0; term < sgb_round_up(source->terms, SGB_LONGEST_TENSOR_BLOCK); term++)
        for (int i = term < source->terms ? source->indices : 0; i < indices; i++)
            panel->values[term][i] = 0.0F;
    if (!source->base) {
        for (int term = 0; term < source->terms; term++)
            for (int i = 0; i < source->indices; i++)
                panel->values[term][i] = 1.0F;
    } else if (source->type == SGB_TYPE_F32) {
        pack_as(panel, source, SGB_TYPE_F32);
    } else if (source->type == SGB_TYPE_BF16) {
        pack_as(panel, source, SGB_TYPE_BF16);
    } else {
        pack_as(panel, source, SGB_TYPE_F16);
    }
}

static void scalar(SgbChains chains, const SgbPanel *a, const SgbPanel *b) {
    const int rows = a->indices, columns = b->indices, terms = a->terms;
    for (int column = 0; column < columns; column += TILE_COLUMNS)
        for (int row = 0; row < rows; row += TILE_ROWS) {
            Floats tile[TILE_ROWS][TILE_VECTORS];
            for (int i = 0; i < TILE_ROWS; i++)
                for (int j = 0; j < TILE_VECTORS; j++)
                    tile[i][j] = *(Floats *)&chains[row + i][column + j * LANES];
            for (int term = 0; term < terms; term++)
                for (int i = 0; i < TILE_ROWS; i++)
                    for (int j = 0; j < TILE_VECTORS; j++)
                        tile[i][j] = fused(a->values[term][row + i],
                                           *(const Floats *)&b->values[term][column + j * LANES], tile[i][j]);
            for (int i = 0; i < TILE_ROWS; i++)
                for (int j = 0; j < TILE_VECTORS; j++)
                    *(Floats *)&chains[row + i][column + j * LANES] = tile[i][j];
        }
}

const SgbPanelRoutines SGB_PANELS = {pack, scalar, tensor};
