// The constants and arguments of QR. The host and the device both compile this file.
#ifndef SGB_KERNELS_QR_ARGS_H
#define SGB_KERNELS_QR_ARGS_H

#include "common/views.h"

// These decide the bits. See docs/ops/qr.md.
enum {
    SGB_QR_LANES = 32,   // accumulators of a column's sum
    SGB_QR_CHUNK = 1024, // rows that are summed before they are added to the total
    SGB_QR_SHORT = 128,  // the most rows for which reflectors are applied one at a time
    SGB_QR_PANEL = 32    // reflectors that are otherwise applied together
};

// These only share out the work: the columns that a warp reflects, and those that a block updates.
enum { SGB_QR_WARP_COLUMNS = 4, SGB_QR_BLOCK_COLUMNS = 96 };
enum { SGB_QR_UPDATE_THREADS = 128, SGB_QR_HOLDING_WARPS = 8 };
// The values of V^T [V C] for one block and one chunk.
enum { SGB_QR_PRODUCTS = SGB_QR_PANEL * (SGB_QR_PANEL + SGB_QR_BLOCK_COLUMNS) };

// What a launch does of an update.
enum { SGB_QR_WHOLE, SGB_QR_MULTIPLY, SGB_QR_SUBTRACT };

typedef enum {
    SGB_QR_FACTOR,  // factors the `reflectors` columns of v, one at a time
    SGB_QR_REFLECT, // applies them to c one at a time; at most SGB_QR_SHORT rows
    SGB_QR_UPDATE,  // applies at most SGB_QR_PANEL of them to c together
    SGB_QR_START    // makes c the upper triangle of v, or the identity if there is no v
} SgbQrStage;

// Each view starts at the stage's corner. v's rows, and tau's, are adjacent.
typedef struct {
    SgbView v, tau, c;
    int64_t batch;
    int32_t rows, reflectors, columns; // the last are c's
    int32_t backwards;                 // from the last reflector, which applies Q and not its transpose
    int32_t triangular;                // reflector j leaves the columns before j alone
    int32_t warps, in_shared;          // that factor one matrix, and where they keep it
    int32_t phase, part_rows;          // of an update, and the rows that one of its blocks takes
    uint64_t partials;                 // each chunk's products, between the two phases
} SgbQrArgs;

#endif
