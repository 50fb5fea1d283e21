// What sgb's commands share.
#ifndef SGB_TOOL_CLI_H
#define SGB_TOOL_CLI_H

#include <stdbool.h>

#include "harness/gpu.h"

enum { EXIT_USAGE = 2, EXIT_NO_GPU = 3 };

// What the command line gave. Strings are NULL if they were left out.
typedef struct {
    SgbEngineOptions engine;
    const char *arch, *suite, *shape, *dtype, *op, *tier, *layout;
    uint64_t seed;
    int64_t count;
    bool json, variants, clear;
} Arguments;

// All of sgb, which the Python package also runs.
int sgb_main(int argc, char **argv);

int run_info(const Arguments *arguments);
int run_verify(const Arguments *arguments);
int run_bench(const Arguments *arguments);
int run_compile(const Arguments *arguments);
int run_cache(const Arguments *arguments);

// Prints the message and a hint, and exits with EXIT_USAGE.
__attribute__((format(printf, 1, 2))) _Noreturn void usage_error(const char *format, ...);

// Rewrites one line on stderr, if that is a terminal. It goes away when done reaches total.
void show_progress(const char *activity, const char *item, int done, int total);
void clear_progress(void);

// An SgbLogCallback.
void show_log(void *user, const char *message, int32_t done, int32_t total);

// With every variant. Exits, saying why, if there can be no such engine.
SgbEngine *open_engine(const SgbEngineOptions *options);

// The CPU engine that has the arithmetic of `engine`. `path` is its `force`.
SgbEngine *open_reference(const SgbEngine *engine, const char *path);

// The SGB_FAMILY_ bits of a name, which may be "all".
uint32_t family_bits(const char *name);

#endif
