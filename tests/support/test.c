#include "support/test.h"

#include <ftw.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

void check_status(int32_t status, int32_t expected, const char *text, const char *file, int line) {
    if (status == expected && strstr(sgb_last_error(), text))
        return;
    print_error("status %d, \"%s\"; expected %d, \"%s\"\n", status, sgb_last_error(), expected, text);
    _fail(file, line);
    abort(); // not reached, which analysers cannot tell from cmocka's header
}

uint64_t test_seed(void) {
    const char *text = getenv("SGB_TEST_SEED");
    const unsigned long long seed = text ? strtoull(text, NULL, 10) : 1;
    print_message("SGB_TEST_SEED=%llu\n", seed);
    return seed;
}

SgbEngine *make_engine(int32_t device, const char *force, int threads) {
    SgbEngine *engine = NULL;
    must(sgb_engine_create_with(
        &(SgbEngineOptions){
            .size = sizeof(SgbEngineOptions), .device = device, .force = force, .threads = threads},
        &engine));
    return engine;
}

Case stage_gemm(const Gemm *gemm, const SgbEngine *engine, const SgbEngine *reference) {
    Case c = {0};
    gemm_case(&c, gemm);
    case_stage(&c, engine, reference);
    return c;
}

SgbProduct *product_in(const Case *c) {
    return c->descriptor;
}

const void *result_row(const Case *c, int64_t matrix, int64_t row) {
    const SgbProduct *p = product_in(c);
    const Buffer *out = &c->buffers[PART_OUT];
    return out->got + out->start + (matrix * p->out_stride + row * p->ldout) * sgb_type_size(p->out_dtype);
}

Folder make_folder(void) {
    Folder folder;
    snprintf(folder.text, sizeof folder.text, "%s/sgb-test-XXXXXX", P_tmpdir);
    assert_non_null(mkdtemp(folder.text));
    return folder;
}

static int remove_one(const char *path, const struct stat *status, int kind, struct FTW *where) {
    (void)status, (void)kind, (void)where;
    return remove(path);
}

void remove_folder(const Folder *folder) {
    assert_int_equal(nftw(folder->text, remove_one, 8, FTW_DEPTH | FTW_PHYS), 0);
}

int start_child(int (*body)(void *argument), void *argument) {
    fflush(NULL);
    const pid_t child = fork();
    assert_true(child >= 0);
    if (child == 0) {
        alarm(120);
        _exit(body(argument));
    }
    return child;
}

int child_status(int child) {
    int status = 0;
    assert_int_equal(waitpid(child, &status, 0), child);
    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

void run_threads(int count, void *(*body)(void *index)) {
    pthread_t threads[32];
    int indices[32];
    assert_in_range(count, 1, 32);
    for (int i = 0; i < count; i++) {
        indices[i] = i;
        assert_int_equal(pthread_create(&threads[i], NULL, body, &indices[i]), 0);
    }
    for (int i = 0; i < count; i++)
        assert_int_equal(pthread_join(threads[i], NULL), 0);
}
