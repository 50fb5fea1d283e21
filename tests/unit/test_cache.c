// The disk cache, through the compiler and a fake NVRTC.
#include <fcntl.h>
#include <glob.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "jit/cache.h"
#include "support/fake_cuda.h"

enum { NOBODY = 65534 };

static Folder folder;
static SgbEngineOptions options;
static int kernels;
static SgbDigest right_code;
static char last_note[512];

static void keep_note(void *user, const char *message, int32_t done, int32_t total) {
    (void)user;
    if (done == 0 && total == 0)
        snprintf(last_note, sizeof last_note, "%s", message);
}

// Builds the dense op. Gives how many kernels that compiled, or -1 if the code differs from the first
// time.
static int compiled(void) {
    const SgbCompiler compiler = {fake_nvrtc(), options.cache_dir, 2, {keep_note, NULL}};
    SgbDevice device = sgb_typical_device(fake.arch);
    SgbKernelSpec *specs = NULL;
    int count = 0, cached = 0;
    fake.compilations = 0;
    *last_note = '\0';
    must(sgb_choose_target(&compiler, &options, &device));
    must(sgb_list_kernels(SGB_FAMILY_DENSE, &device, &specs, &count));
    SgbImage *images = must_allocate((size_t)count, sizeof *images);
    must(sgb_compile_kernels(&compiler, &device, specs, count, images));
    SgbHash hash = sgb_hash_start();
    for (int i = 0; i < count; i++) {
        cached += images[i].cached;
        sgb_hash_add(&hash, images[i].code, images[i].size);
        sgb_hash_add(&hash, &specs[i].info.registers, sizeof specs[i].info.registers);
    }
    sgb_free_images(images, count);
    free(specs);
    const SgbDigest code = sgb_hash_finish(hash);
    if (!*right_code.text)
        right_code = code;
    return cached + fake.compilations == count && strcmp(code.text, right_code.text) == 0 ? fake.compilations
                                                                                          : -1;
}

static int set_up(void **state) {
    (void)state;
    fake_reset(86);
    folder = make_folder();
    options = (SgbEngineOptions){.size = sizeof options, .log = keep_note, .cache_dir = ""};
    kernels = compiled();
    options.cache_dir = folder.text;
    return 0;
}

static int tear_down(void **state) {
    (void)state;
    assert_fake_is_clean();
    chmod(folder.text, 0700);
    remove_folder(&folder);
    return 0;
}

static glob_t files(void) {
    char pattern[300];
    glob_t found = {0};
    snprintf(pattern, sizeof pattern, "%s/*", folder.text);
    glob(pattern, 0, NULL, &found);
    return found;
}

static size_t count_files(void) {
    glob_t found = files();
    const size_t count = found.gl_pathc;
    globfree(&found);
    return count;
}

static SgbCacheInfo cache_info(const SgbEngineOptions *with) {
    SgbCacheInfo info = {.size = sizeof info};
    assert_ok(sgb_cache_info(with, &info));
    return info;
}

TEST(the_key_covers_the_architecture_the_options_and_the_version) {
    assert_int_equal(compiled(), kernels);
    assert_int_equal(compiled(), 0);
    fake.arch = 89;
    assert_int_equal(compiled(), kernels);
    fake.nvrtc_version = 13010;
    assert_int_equal(compiled(), kernels);
    options.flags = SGB_ENGINE_PTX;
    assert_int_equal(compiled(), kernels);
    assert_int_equal(cache_info(&options).entries, 4 * kernels);
}

static void flip(const char *path, off_t offset) {
    unsigned char byte = 0;
    const int file = open(path, O_RDWR);
    assert_int_equal(pread(file, &byte, 1, offset), 1);
    byte ^= 1;
    assert_int_equal(pwrite(file, &byte, 1, offset), 1);
    close(file);
}

TEST(a_damaged_misplaced_or_foreign_entry_is_compiled_again) {
    compiled();
    glob_t found = files();
    char **path = found.gl_pathv;
    struct stat status;
    assert_int_equal(stat(path[0], &status), 0);
    for (off_t offset = 0; offset < status.st_size; offset += offset < 160 ? 1 : 37) {
        flip(path[0], offset);
        assert_int_equal(compiled(), 1);
    }
    assert_true(!truncate(path[0], status.st_size / 2) && !truncate(path[1], 0) &&
                !truncate(path[2], 100000));
    assert_true(!rename(path[3], path[4]) && !chmod(path[5], 0666)); // one is gone, and one has another's key
    assert_true(!unlink(path[6]) && !symlink(path[8], path[6]) && !unlink(path[7]) && !mkfifo(path[7], 0600));
    assert_int_equal(compiled(), 8);
    assert_int_equal(compiled(), 0);
    if (chown(path[0], NOBODY, NOBODY) == 0 && geteuid() != NOBODY)
        assert_int_equal(compiled(), 1);
    globfree(&found);
}

TEST(a_folder_that_others_can_write_to_is_not_trusted) {
    compiled();
    const mode_t modes[] = {0777, 0775, 01777};
    for (size_t i = 0; i < SGB_COUNT(modes); i++) {
        assert_int_equal(chmod(folder.text, modes[i]), 0);
        assert_int_equal(compiled(), kernels);
        assert_non_null(strstr(last_note, "other users can write"));
        assert_refused(sgb_cache_clear(&options), SGB_ERR_IO, "left alone");
    }
}

// Root may write anywhere, so it becomes another user, as in a container whose image holds the cache.
static int use_read_only(void *argument) {
    if (geteuid() == 0 && setuid(NOBODY) != 0)
        return 1;
    const bool reads = compiled() == 0;
    fake.arch = 80;
    return !(reads && compiled() == kernels && strstr(last_note, "could not be written") &&
             sgb_cache_clear(argument) == SGB_ERR_IO);
}

TEST(a_read_only_cache_works) {
    const mode_t mask = umask(022);
    compiled();
    umask(mask);
    assert_int_equal(chmod(folder.text, 0555), 0);
    assert_int_equal(child_status(start_child(use_read_only, &options)), 0);
    assert_int_equal(count_files(), kernels);
}

static int insist_on_caching(void *argument) {
    (void)argument;
    SgbEngine *engine = NULL;
    SgbEngineOptions insisting = options;
    char below[PATH_MAX];
    insisting.flags = SGB_ENGINE_MUST_CACHE;
    if ((geteuid() == 0 && setuid(NOBODY) != 0) || fake_engine(insisting, &engine) != SGB_OK)
        return 1;
    sgb_engine_destroy(engine);
    fake.arch = 80;
    if (fake_engine(insisting, &engine) != SGB_ERR_IO || !strstr(sgb_last_error(), "Permission denied"))
        return 2;
    snprintf(below, sizeof below, "%s/a/b", folder.text);
    insisting.cache_dir = below;
    return fake_engine(insisting, &engine) != SGB_ERR_IO || !strstr(sgb_last_error(), "Permission denied");
}

TEST(a_cache_that_must_be_filled_says_why_it_cannot_be) {
    const mode_t mask = umask(022);
    compiled();
    umask(mask);
    assert_int_equal(chmod(folder.text, 0555), 0);
    assert_int_equal(child_status(start_child(insist_on_caching, NULL)), 0);
}

static int fill_the_disk(void *argument) {
    (void)argument;
    signal(SIGXFSZ, SIG_IGN);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){170, 170});
    return compiled() != kernels;
}

TEST(a_full_disk_leaves_no_partial_entry) {
    assert_int_equal(child_status(start_child(fill_the_disk, NULL)), 0);
    assert_int_equal(count_files(), 0);
}

static void assert_default_is(const char *below) {
    const SgbCacheInfo info = cache_info(NULL);
    assert_true(info.usable && strncmp(info.path, folder.text, strlen(folder.text)) == 0);
    assert_string_equal(info.path + strlen(folder.text), below);
}

TEST(the_environment_moves_the_cache_or_turns_it_off) {
    unsetenv("SGB_CACHE_DIR");
    unsetenv("XDG_CACHE_HOME");
    unsetenv("HOME");
    assert_false(cache_info(&(SgbEngineOptions){.size = sizeof options, .log = keep_note}).usable);
    assert_non_null(strstr(last_note, "HOME"));
    setenv("HOME", folder.text, 1);
    assert_default_is("/.cache/sgemm-bi");
    setenv("XDG_CACHE_HOME", folder.text, 1);
    assert_default_is("/sgemm-bi");
    setenv("SGB_CACHE_DIR", folder.text, 1);
    assert_default_is("");
    setenv("SGB_CACHE_DIR", "", 1);
    assert_false(cache_info(NULL).usable);
    options.cache_dir = "/dev/null/cache";
    assert_int_equal(compiled(), kernels);
    assert_non_null(strstr(last_note, "/dev/null/cache"));
}

TEST(trimming_keeps_what_was_used_last_and_what_is_not_ours) {
    compiled();
    const SgbCacheInfo one_set = cache_info(&options);
    glob_t found = files();
    char draft[400], stranger[400];
    snprintf(draft, sizeof draft, "%s.1-1", found.gl_pathv[0]);
    snprintf(stranger, sizeof stranger, "%s/notes.kernel", folder.text);
    globfree(&found);
    fake.arch = 80;
    compiled();
    close(creat(draft, 0600));
    close(creat(stranger, 0600));
    found = files();
    for (size_t i = 0; i < found.gl_pathc; i++)
        assert_int_equal(utimensat(AT_FDCWD, found.gl_pathv[i], (struct timespec[]){{1000, 0}, {1000, 0}}, 0),
                         0);
    globfree(&found);
    fake.arch = 86;
    assert_int_equal(compiled(), 0);

    SgbCache cache;
    sgb_cache_open(&cache, folder.text, &(SgbLog){0});
    assert_int_equal(sgb_cache_trim(&cache, (int64_t)one_set.bytes).entries, kernels);
    sgb_cache_close(&cache);
    assert_int_equal(compiled(), 0);
    assert_ok(sgb_cache_clear(&options));
    assert_true(count_files() == 1 && access(stranger, F_OK) == 0);
}

static void dawdle(void) {
    usleep(1000);
}

static void die_halfway(void) {
    static atomic_int calls;
    if (++calls == 5)
        raise(SIGKILL);
}

static int create_among_others(void *doomed) {
    fake.on_compile = doomed ? die_halfway : dawdle;
    return compiled() < 0;
}

TEST(processes_share_an_empty_cache_although_one_is_killed) {
    int children[8];
    for (size_t i = 0; i < SGB_COUNT(children); i++)
        children[i] = start_child(create_among_others, i == 0 ? children : NULL);
    for (size_t i = 1; i < SGB_COUNT(children); i++)
        assert_int_equal(child_status(children[i]), 0);
    const int first = child_status(children[0]); // it survives if the others left it under five to compile
    assert_true(first == 128 + SIGKILL || first == 0);
    assert_int_equal(cache_info(&options).entries, kernels);
    assert_int_equal(compiled(), 0);
}

#define CACHED(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        CACHED(the_key_covers_the_architecture_the_options_and_the_version),
        CACHED(a_damaged_misplaced_or_foreign_entry_is_compiled_again),
        CACHED(a_folder_that_others_can_write_to_is_not_trusted),
        CACHED(a_read_only_cache_works),
        CACHED(a_cache_that_must_be_filled_says_why_it_cannot_be),
        CACHED(a_full_disk_leaves_no_partial_entry),
        CACHED(the_environment_moves_the_cache_or_turns_it_off),
        CACHED(trimming_keeps_what_was_used_last_and_what_is_not_ours),
        CACHED(processes_share_an_empty_cache_although_one_is_killed),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
