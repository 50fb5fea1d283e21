// A driver and an NVRTC that run nothing. They count what is alive, check each call against CUDA's
// rules, record launches, and can make any one call fail. Threads may share them.
#ifndef SGB_TESTS_FAKE_CUDA_H
#define SGB_TESTS_FAKE_CUDA_H

#include "dense/args.h"
#include "runtime/engine.h"
#include "runtime/steps.h"
#include "support/test.h"

enum { FAKE_PRIMARY_CONTEXT = 0xC0, FAKE_GREEN_CONTEXT = 0xE0, /* of GPU 1 */ FAKE_LAUNCHES_KEPT = 16 };

typedef struct {
    char kernel[96];
    CuLaunchConfig config;
    CuHandle context;
    bool pdl;
    unsigned cluster;
    _Alignas(64) unsigned char args[SGB_MAX_ARGS_BYTES]; // where a tensor map opens with its base
} FakeLaunch;

typedef struct {
    // What it pretends to be.
    int arch, driver_version, nvrtc_version, newest_nvrtc_arch;
    CuHandle capturing_stream;
    long failing_call;        // counted from 1 over `calls`; 0 for none
    void (*on_compile)(void); // called in the middle of each compilation
    // What it saw.
    long calls;
    const char *failed, *misuse; // names of the call that was made to fail and of the first wrong one
    int contexts, streams, modules, allocations, programs; // alive
    int compilations, slow_calls;                          // those that allocate, load or wait
    char arch_option[32];
    uint64_t last_allocation;
    int interrupted_pairs; // launches 2i and 2i + 1 that came from different threads
    int launch_count;
    FakeLaunch launches[FAKE_LAUNCHES_KEPT]; // launch i is at i % FAKE_LAUNCHES_KEPT
} FakeCuda;

extern FakeCuda fake;

// This thread's current context and capture mode.
extern _Thread_local CuHandle fake_context;
extern _Thread_local int fake_capture_mode;

// Starts afresh as a GPU of this architecture.
void fake_reset(int arch);

// Counts a call that is made elsewhere, and says whether it is the one to fail.
bool fake_fails(const char *name);

SgbNvrtc fake_nvrtc(void);

// The cache is off unless the options name one.
int32_t fake_engine(SgbEngineOptions options, SgbEngine **engine);

// Checks that nothing is alive, that no rule was broken, and that this thread is as it started.
void assert_fake_is_clean(void);

// A layer whose operands lie at addresses that are far apart and never read.
SgbGemm fake_gemm(int64_t m, int64_t k, int64_t n, int dtype);

#endif
