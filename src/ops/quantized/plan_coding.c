// Plans the conversions between values and codes.
#include "ops/quantized/kernels.h"

// The runs are those of kernels_src/quantized/quantize.cu and dequantize.cu.
enum { QUANTIZED_RUN = 16, DEQUANTIZED_RUN = 8, DEQUANTIZED_ROWS = 4, MOST_BLOCKS = 1 << 20 };
// With its alignment it fits the scratch that an engine has by default.
enum { STAGING_BYTES = (32 << 20) - SGB_WORKSPACE_ALIGNMENT };

static void emit_pass(SgbSink *sink, const SgbCoding *coding, int pass) {
    const SgbCodes *matrix = &coding->matrix;
    const SgbCodingArgs args = {*matrix, coding->values, pass};
    const int64_t runs = sgb_ceil_div(matrix->columns, QUANTIZED_RUN);
    SgbStep step;
    if (matrix->band_shift) {
        sgb_start_step(&step, SGB_SLOT_QUANTIZE_BLOCKS, &args, sizeof args);
        step.grid[0] = (uint32_t)sgb_min(matrix->groups, MOST_BLOCKS);
        step.grid[1] = (uint32_t)sgb_min(sgb_bands_of(matrix), UINT16_MAX);
        step.block[0] = SGB_BLOCK_QUANTIZING_THREADS;
        step.shared_bytes = SGB_BLOCK_QUANTIZING_THREADS / 32 * sizeof(float);
    } else if (matrix->code == SGB_CODE_E2M1) {
        sgb_start_step(&step, SGB_SLOT_QUANTIZE_FP4, &args, sizeof args);
        sgb_spread_over_cells(&step, 1, matrix->rows, runs);
    } else {
        // Two runs for each thread leave room for more rows at once.
        const int64_t threads = sgb_min(sgb_round_up(runs / 2 + 1, 32), SGB_SUPPORT_THREADS);
        sgb_start_step(&step, SGB_SLOT_QUANTIZE_FP8, &args, sizeof args);
        step.grid[0] = pass == SGB_PASS_SHARE ? 1 : (uint32_t)sgb_min(matrix->rows, MOST_BLOCKS);
        step.block[0] = pass == SGB_PASS_SHARE ? SGB_SUPPORT_THREADS : (uint32_t)threads;
        step.shared_bytes = SGB_SUPPORT_THREADS / 32 * sizeof(float);
    }
    sgb_emit(sink, SGB_FAMILY_QUANTIZED, &step);
}

void sgb_emit_quantize(SgbSink *sink, const void *coding, const void *choice) {
    (void)choice;
    if (!((const SgbCoding *)coding)->one_scale) {
        emit_pass(sink, coding, SGB_PASS_ALL);
        return;
    }
    for (int pass = SGB_PASS_MEASURE; pass <= SGB_PASS_ENCODE; pass++)
        emit_pass(sink, coding, pass);
}

// Uploads `rows` rows at a time to `staging`, and runs the pass on them.
static void stream_pass(SgbSink *sink, const SgbCoding *whole, uint64_t staging, int64_t rows, int pass) {
    const SgbCodes *matrix = &whole->matrix;
    for (int64_t first = 0; first < matrix->rows && sink->status == SGB_OK; first += rows) {
        SgbCoding part = *whole;
        part.matrix.codes += (uint64_t)(first * matrix->pitch);
        part.matrix.scales = sgb_scale_address(matrix, first, 0);
        part.matrix.rows = sgb_min(rows, matrix->rows - first);
        part.values.base = staging;
        sgb_emit_upload(sink, staging, sgb_address(&whole->values, 0, first, 0),
                        part.matrix.rows * whole->values.row);
        emit_pass(sink, &part, pass);
    }
}

// The choice is the number of rows that are staged at a time, at the start of the workspace.
int32_t sgb_choose_staging(SgbPlanner *planner, const void *coding, void *choice) {
    const SgbCoding *c = coding;
    const int64_t row_bytes = c->values.row, room = sgb_min(sgb_spare_bytes(planner), STAGING_BYTES);
    int64_t *rows = choice;
    const int shift = c->matrix.band_shift;
    *rows = row_bytes ? sgb_min(sgb_max(room / row_bytes >> shift, 1) << shift, c->matrix.rows) : 0;
    sgb_reserve(planner, *rows * row_bytes);
    return SGB_OK;
}

void sgb_emit_quantize_from_host(SgbSink *sink, const void *coding, const void *choice) {
    SgbCoding c = *(const SgbCoding *)coding;
    const int64_t row_bytes = c.values.row, rows = *(const int64_t *)choice;
    const uint64_t staging = sink->workspace;
    if (rows == c.matrix.rows || rows == 0) {
        if (rows)
            sgb_emit_upload(sink, staging, c.values.base, rows * row_bytes);
        c.values.base = staging;
        sgb_emit_quantize(sink, &c, NULL);
    } else if (c.one_scale) {
        stream_pass(sink, &c, staging, rows, SGB_PASS_MEASURE);
        emit_pass(sink, &c, SGB_PASS_SHARE);
        stream_pass(sink, &c, staging, rows, SGB_PASS_ENCODE);
    } else {
        stream_pass(sink, &c, staging, rows, SGB_PASS_ALL);
    }
}

void sgb_emit_decoding(SgbSink *sink, uint32_t family, int slot, const SgbCoding *coding) {
    const SgbCodingArgs args = {coding->matrix, coding->values};
    SgbStep step;
    sgb_start_step(&step, slot, &args, sizeof args);
    sgb_spread_over_cells(&step, 1, sgb_ceil_div(args.matrix.rows, DEQUANTIZED_ROWS),
                          sgb_ceil_div(args.matrix.columns, DEQUANTIZED_RUN));
    sgb_emit(sink, family, &step);
}

void sgb_emit_dequantize(SgbSink *sink, const void *coding, const void *choice) {
    (void)choice;
    const int code = ((const SgbCoding *)coding)->matrix.code;
    sgb_emit_decoding(sink, SGB_FAMILY_QUANTIZED,
                      code == SGB_CODE_E4M3   ? SGB_SLOT_DEQUANTIZE_FP8
                      : code == SGB_CODE_E2M1 ? SGB_SLOT_DEQUANTIZE_FP4
                                              : SGB_SLOT_DEQUANTIZE_SIGN,
                      coding);
}
