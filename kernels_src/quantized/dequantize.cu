// Turns codes of SGB_CODE and their scales into values of any type and alignment.
// A thread takes 8 columns of 4 rows, and has all of their loads in flight at once.
#include "arch/ptx.cuh"
#include "common/cells.cuh"
#include "common/runs.cuh"
#include "quantized/codes.h"

constexpr int RUN = 8, ROWS = 4;

SGB_INLINE uint64_t load_codes(uint64_t from, int count) {
    if constexpr (SGB_CODE == SGB_CODE_E4M3)
        return load_bytes<uint64_t>(from, count);
    return load_bytes<uint32_t>(from, SGB_CODE);
}

extern "C" __global__ void __launch_bounds__(256, 4) SGB_KERNEL(const __grid_constant__ SgbCodingArgs args) {
    const SgbCodes &matrix = args.matrix;
    pdl_wait();
    for_each_cell(1, (matrix.rows + ROWS - 1) / ROWS, (matrix.columns + RUN - 1) / RUN,
                  [&](int64_t, int64_t band, int64_t cell) {
                      const int64_t column = cell * RUN;
                      const int count = clamped(matrix.columns - column, RUN);
                      uint64_t codes[ROWS];
                      float scales[ROWS];
#pragma unroll
                      for (int i = 0; i < ROWS; i++) {
                          const int64_t row = sgb_min(band * ROWS + i, matrix.rows - 1);
                          codes[i] = load_codes(
                              matrix.codes + row * matrix.pitch + sgb_code_byte(SGB_CODE, column), count);
                          scales[i] = sgb_scale_at(&matrix, row, column);
                      }
#pragma unroll
                      for (int i = 0; i < ROWS; i++) {
                          float values[RUN];
#pragma unroll
                          for (int j = 0; j < RUN; j++)
                              values[j] =
                                  sgb_decode(SGB_CODE, sgb_code_of(SGB_CODE, codes[i], j)) * scales[i];
                          if (band * ROWS + i < matrix.rows)
                              with_type(args.values.type, [&](auto type) {
                                  store_run<type.value>(sgb_address(&args.values, 0, band * ROWS + i, column),
                                                        values, count);
                              });
                      }
                  });
}
