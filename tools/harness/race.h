// Times a case beside other ways of doing the same work, in turns, after checking each.
#ifndef SGB_HARNESS_RACE_H
#define SGB_HARNESS_RACE_H

#include "harness/table.h"
#include "harness/workload.h"

enum { MOST_EXTRAS = 4, RACE_ROUNDS = 9 };

typedef struct {
    char name[96];
    double us;
    double bytes; // that an extra moves, if it is bound by them
} Timing;

// Times are medians, in microseconds for each call, and 0 where nothing could be timed.
typedef struct {
    Label label;
    Timing ours; // named by its kernel
    double baseline_us, unsplit_us;
    Timing variants[SGB_MOST_VARIANTS];
    Timing extras[MOST_EXTRAS]; // related work
    int variant_count, extra_count;
} Measurement;

typedef struct {
    const SgbEngine *engine, *reference;
    const char *force; // the engine's
} Bench;

// Takes the case over. It dies if a result is wrong.
void race_case(const Bench *bench, const Case *c, const Draw *draw, bool every_variant, Measurement *result);

// In bytes read and written for each microsecond.
double measure_copy_rate(const Bench *bench);

// ---- For a row's enter_rivals. A case that is given is taken over, and NULL stands for the one being timed.

// Another library's way.
typedef struct {
    const char *name;
    void (*enqueue)(void *own, const void *descriptor, CuHandle stream);
    void (*release)(void *own);
    void *own;
    Tolerance tolerance;
} Baseline;

void race_enter_baseline(Race *race, Baseline baseline);

// cuBLASLt on a dense GEMM, unless it is missing. With `unsplit_too`, also the faster of its two ways without
// split-K.
void race_enter_cublas(Race *race, const Case *gemm, bool unsplit_too);

// Related work, whose time is reported under its name. With `then_ours`, the case being timed follows each
// call.
void race_enter_extra(Race *race, const char *name, const Case *c, bool then_ours);

#endif
