// Copies an operand whose rows start at any even address into rows that start on 16 bytes.
// It reads nothing outside the rows. A thread owns one 16-byte chunk, and pads a row's last with zeros.
#include "arch/ptx.cuh"
#include "common/cells.cuh"
#include "dense/args.h"

SGB_INLINE Chunk read_whole_chunk(uint64_t from) {
    const auto word = [&](int byte) { return global_at<const uint32_t>(from + byte); };
    if (from % 4 == 0)
        return {{word(0), word(4), word(8), word(12)}};
    const uint32_t words[5] = {(uint32_t)global_at<const uint16_t>(from) << 16, word(2), word(6), word(10),
                               global_at<const uint16_t>(from + 14)};
    Chunk chunk;
#pragma unroll
    for (int i = 0; i < 4; i++)
        chunk.at[i] = words[i] >> 16 | words[i + 1] << 16;
    return chunk;
}

extern "C" __global__ void __launch_bounds__(256) SGB_KERNEL(const __grid_constant__ SgbAlignArgs args) {
    pdl_wait();
    for_each_cell(args.batch, args.rows, (args.row_bytes + 15) / 16,
                  [&](int64_t matrix, int64_t row, int64_t chunk) {
                      const uint64_t from =
                          args.from.base + matrix * args.from.batch + row * args.from.pitch + chunk * 16;
                      const int bytes = clamped(args.row_bytes - chunk * 16, 16);
                      global_at<Chunk>(args.to + (matrix * args.rows + row) * args.to_pitch + chunk * 16) =
                          bytes == 16 ? read_whole_chunk(from) : gather_chunk(from, bytes);
                  });
}
