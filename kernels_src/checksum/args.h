// The arithmetic and the arguments of checksums. The host and the device both compile this file.
#ifndef SGB_KERNELS_CHECKSUM_ARGS_H
#define SGB_KERNELS_CHECKSUM_ARGS_H

#include "common/numbers.h"

enum { SGB_MOST_CHECKED = 12, SGB_CHECKED_PIECE = 8192 };

typedef struct {
    uint64_t words, first;
    int64_t count;
    int64_t end; // of its pieces, among those of all arrays
} SgbChecked;

typedef struct {
    SgbChecked arrays[SGB_MOST_CHECKED];
    uint64_t sums;
    int64_t pieces;
} SgbChecksumArgs;

// Up to SGB_CHECKED_PIECE words of one array.
typedef struct {
    uint64_t words, first, sum;
    int count;
} SgbCheckedPiece;

SGB_INLINE SgbCheckedPiece sgb_checked_piece(const SgbChecksumArgs *args, int64_t piece) {
    int i = 0;
    int64_t start = 0;
    while (piece >= args->arrays[i].end)
        start = args->arrays[i++].end;
    const SgbChecked *array = &args->arrays[i];
    const int64_t done = (piece - start) * SGB_CHECKED_PIECE, left = array->count - done;
    const SgbCheckedPiece found = {array->words + 4 * (uint64_t)done, array->first + (uint64_t)done,
                                   args->sums + 8 * (uint64_t)i,
                                   left < SGB_CHECKED_PIECE ? (int)left : SGB_CHECKED_PIECE};
    return found;
}

// The word times output number `index` of SplitMix64. That is made odd, so a change to one word always shows.
SGB_INLINE uint64_t sgb_checksum_term(uint64_t index, uint32_t word) {
    uint64_t key = (index + 1) * 0x9E3779B97F4A7C15ULL;
    key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9ULL;
    key = (key ^ key >> 27) * 0x94D049BB133111EBULL;
    return ((key ^ key >> 31) | 1) * word;
}

#endif
