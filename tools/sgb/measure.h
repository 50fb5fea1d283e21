// Checks and times one case of the benchmark.
#ifndef SGB_TOOL_MEASURE_H
#define SGB_TOOL_MEASURE_H

#include "suites.h"

enum { MOST_VARIANTS = 128, MOST_EXTRAS = 4 };

typedef struct {
    char name[96];
    double us;
    double bytes; // that an extra moves, if it is bound by them
} Timing;

// Times are medians, in microseconds for each call, and 0 where nothing could be timed.
typedef struct {
    Timing ours; // named by its kernel
    double baseline_us, unsplit_us;
    Timing variants[MOST_VARIANTS];
    Timing extras[MOST_EXTRAS]; // related work
    int variant_count, extra_count;
    double flops, bytes; // of the work itself, with each operand moved once
} Measurement;

typedef struct {
    const SgbEngine *engine, *reference;
    const char *force; // from the command line
} Bench;

// They die if a result is wrong.
typedef void Measure(const Bench *bench, const Case *of, bool every_variant, Measurement *result);
Measure measure_dense, measure_quantized, measure_binary, measure_qr;

// In bytes read and written for each microsecond.
double measure_copy_rate(const Bench *bench);

#endif
