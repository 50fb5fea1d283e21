// The vectorised routines. The build compiles this file once for each instruction set, and
// SGB_PANELS names the result.
#include "ops/dense/cpu_panels.h"

#include "cpu/lanes.h"

// Chains that the scalar routine holds in registers. Panels are padded with zeros to whole tiles.
enum { TILE_ROWS = 4, TILE_VECTORS = 2, TILE_COLUMNS = TILE_VECTORS * LANES };

static inline void pack_as(SgbPanel *panel, const SgbPanelSource *source, int type) {
    const int size = sgb_type_size(type);
    if (source->index_stride == size) {
        for (int term = 0; term < source->terms; term++)
            for (int i = 0; i < source->indices; i++)
                panel->numbers.values[term][i] =
                    sgb_load(type, source->base + (uint64_t)(term * source->term_stride + (int64_t)i * size));
        return;
    }
    for (int i = 0; i < source->indices; i++)
        for (int term = 0; term < source->terms; term++)
            panel->numbers.values[term][i] = sgb_load(
                type, source->base + (uint64_t)(term * source->term_stride + i * source->index_stride));
}

static void pack(SgbPanel *panel, const SgbPanelSource *source) {
    const int64_t indices = sgb_round_up(source->indices, TILE_COLUMNS);
    for (int term = 0; term < sgb_round_up(source->terms, SGB_LONGEST_TENSOR_BLOCK); term++)
        for (int i = term < source->terms ? source->indices : 0; i < indices; i++)
            panel->numbers.values[term][i] = 0.0F;
    if (!source->base) {
        for (int term = 0; term < source->terms; term++)
            for (int i = 0; i < source->indices; i++)
                panel->numbers.values[term][i] = 1.0F;
    } else if (source->type == SGB_TYPE_F32) {
        pack_as(panel, source, SGB_TYPE_F32);
    } else if (source->type == SGB_TYPE_BF16) {
        pack_as(panel, source, SGB_TYPE_BF16);
    } else {
        pack_as(panel, source, SGB_TYPE_F16);
    }
}

static void split(SgbPanel *panel, const SgbPanelSource *source) {
    const Ints least = all_ints(sgb_least_exponent(source->type));
    for (int term = 0; term < sgb_round_up(source->terms, SGB_LONGEST_TENSOR_BLOCK); term++)
        for (int i = 0; i < source->indices; i += LANES) {
            Floats *values = (Floats *)&panel->numbers.values[term][i];
            const Ints magnitude = (Ints)*values & 0x7FFFFFFF;
            const Ints absent = (magnitude == 0) | (magnitude >= 0x7F800000);
            const Ints exponent = ~absent & max_ints(exponents_of(*values), least);
            *(Ints *)&panel->seen[i] |=
                ((magnitude == 0x7F800000) & SGB_SAW_INFINITY) | ((magnitude > 0x7F800000) & SGB_SAW_NAN);
            // In two steps, since 2^-127 is not a normal number.
            *values = (Floats)(~absent & (Ints)*values) * two_to_the(-(exponent >> 1)) *
                      two_to_the((exponent >> 1) - exponent);
            *(Ints *)&panel->numbers.exponents[term][i] = pick(absent, all_ints(SGB_ZERO_EXPONENT), exponent);
        }
}

static void scalar(SgbNumbers *chains, const SgbPanel *a, const SgbPanel *b, int rows, int columns,
                   int terms) {
    for (int column = 0; column < columns; column += TILE_COLUMNS)
        for (int row = 0; row < rows; row += TILE_ROWS) {
            Floats tile[TILE_ROWS][TILE_VECTORS];
            for (int i = 0; i < TILE_ROWS; i++)
                for (int j = 0; j < TILE_VECTORS; j++)
                    tile[i][j] = *(Floats *)&chains->values[row + i][column + j * LANES];
            for (int term = 0; term < terms; term++)
                for (int i = 0; i < TILE_ROWS; i++)
                    for (int j = 0; j < TILE_VECTORS; j++)
                        tile[i][j] =
                            fused(a->numbers.values[term][row + i],
                                  *(const Floats *)&b->numbers.values[term][column + j * LANES], tile[i][j]);
            for (int i = 0; i < TILE_ROWS; i++)
                for (int j = 0; j < TILE_VECTORS; j++)
                    *(Floats *)&chains->values[row + i][column + j * LANES] = tile[i][j];
        }
}

// value x 2^shift, cut towards zero. Any shift below -63 leaves nothing either way.
static inline Ints cut(Floats value, Ints shift) {
    return to_ints(value * two_to_the(max_ints(shift, all_ints(-63))));
}

// Cuts (first + second) x 2^unit to f32. The sum needs 33 bits, so it is taken as sign and magnitude.
static inline void cut_sum(Ints first, Ints second, Ints unit, Floats *value, Ints *exponent) {
    const Ints negative = ((first >> 1) + (second >> 1) + (first & second & 1)) >> 31;
    const Words magnitude = (((Words)first + (Words)second) ^ (Words)negative) - (Words)negative;
    const Ints excess = exponents_of(to_floats((Ints)(magnitude >> 24))) + 1;
    const Ints dropped = max_ints(max_ints(excess, -149 - unit), all_ints(0));
    const Ints kept = (Ints)(magnitude >> (Words)dropped);
    const Floats whole = to_floats((kept ^ negative) - negative);
    const Ints power = max_ints(exponents_of(whole) + unit + dropped, all_ints(-126));
    *value = whole * two_to_the(max_ints(unit + dropped - power, all_ints(-63)));
    *exponent = pick(kept == 0, all_ints(SGB_ZERO_EXPONENT),
                     pick(power > 127, all_ints(SGB_OVERFLOW_EXPONENT), power));
}

// One block of `count` terms for a vector of chains.
static inline __attribute__((always_inline)) void tensor_block(SgbNumbers *chains, const SgbNumbers *a,
                                                               const SgbNumbers *b, int row, int column,
                                                               int first, int count,
                                                               const SgbTensorModel *model) {
    Floats *value = (Floats *)&chains->values[row][column];
    Ints *exponent = (Ints *)&chains->exponents[row][column];
    Ints exponents[SGB_LONGEST_TENSOR_BLOCK], largest = max_ints(*exponent, all_ints(model->least_exponent));
    for (int i = 0; i < count; i++) {
        exponents[i] = a->exponents[first + i][row] + *(const Ints *)&b->exponents[first + i][column];
        largest = max_ints(largest, exponents[i]);
    }
    const Ints unit = largest - model->fraction_bits;
    Ints sums[2] = {cut(*value, *exponent - unit), all_ints(0)};
    for (int i = 0; i < count; i++)
        sums[i % 2] += cut(a->values[first + i][row] * *(const Floats *)&b->values[first + i][column],
                           exponents[i] - unit);
    cut_sum(sums[0], sums[1], unit, value, exponent);
}

static void tensor(SgbNumbers *chains, const SgbPanel *a, const SgbPanel *b, int rows, int columns, int terms,
                   const SgbTensorModel *model) {
    for (int first = 0; first < terms; first += model->terms)
        for (int row = 0; row < rows; row++)
            for (int column = 0; column < columns; column += LANES)
                if (model->terms == 16) // constant counts let the loops unroll
                    tensor_block(chains, &a->numbers, &b->numbers, row, column, first, 16, model);
                else
                    tensor_block(chains, &a->numbers, &b->numbers, row, column, first, 8, model);
}

const SgbPanelRoutines SGB_PANELS = {pack, split, scalar, tensor};
