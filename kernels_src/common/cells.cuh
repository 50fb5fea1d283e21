// The loop of the element-wise kernels.
#pragma once

#include "common/basics.cuh"

// Calls body(matrix, row, cell) once for every cell of a batch, whatever the grid's size.
template <class Body>
SGB_INLINE void for_each_cell(int64_t matrices, int64_t rows, int64_t cells, Body body) {
    const int64_t first_row = (int64_t)blockIdx.y * blockDim.y + threadIdx.y;
    const int64_t first_cell = (int64_t)blockIdx.x * blockDim.x + threadIdx.x;
#pragma unroll 1
    for (int64_t matrix = blockIdx.z; matrix < matrices; matrix += gridDim.z)
#pragma unroll 1
        for (int64_t row = first_row; row < rows; row += (int64_t)gridDim.y * blockDim.y)
#pragma unroll 1
            for (int64_t cell = first_cell; cell < cells; cell += (int64_t)gridDim.x * blockDim.x)
                body(matrix, row, cell);
}
