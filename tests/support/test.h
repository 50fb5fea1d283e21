// cmocka, and checks that several tests share.
#ifndef SGB_TESTS_TEST_H
#define SGB_TESTS_TEST_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "cases/dense.h"

#define TEST(name) static void name(void **state __attribute__((unused)))

// What Meson takes to mean that a whole program was skipped.
enum { EXIT_SKIPPED = 77 };

// The call must give `expected`, with `text` somewhere in its message.
#define assert_refused(call, expected, text) check_status(call, expected, text, __FILE__, __LINE__)
#define assert_ok(call) check_status(call, SGB_OK, "", __FILE__, __LINE__)
void check_status(int32_t status, int32_t expected, const char *text, const char *file, int line);

// SGB_TEST_SEED, or 1. It is printed.
uint64_t test_seed(void);

SgbEngine *make_engine(int32_t device, const char *force, int threads);

// Stages a dense case. The rest are for one that is no bias gradient: its descriptor, and a row of its
// fetched output.
Case stage_gemm(const Gemm *gemm, const SgbEngine *engine, const SgbEngine *reference);
SgbProduct *product_in(const Case *c);
const void *result_row(const Case *c, int64_t matrix, int64_t row);

// A new empty folder, and its removal with all that it holds.
typedef struct {
    char text[256];
} Folder;
Folder make_folder(void);
void remove_folder(const Folder *folder);

// Runs `body` in a forked child, which is killed if it hangs. child_status() waits, and gives what
// the body returned, or 128 plus the signal that ended it.
int start_child(int (*body)(void *argument), void *argument);
int child_status(int child);

// Runs body(&index) in `count` threads at once.
void run_threads(int count, void *(*body)(void *index));

#endif
