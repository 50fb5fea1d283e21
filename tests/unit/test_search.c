// Where NVRTC is sought, and what is said when it is not found. The arguments are stand-ins for versions 12
// and 13. Each search runs in a child, since a library that is found stays loaded.
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cuda/nvrtc.h"
#include "support/test.h"

static const char *const WHEEL_12 = "venv/lib/python3.12/site-packages/nvidia/cuda_nvrtc/lib";
static const char *const WHEEL_13 = "venv/lib/python3.12/site-packages/nvidia/cu13/lib";
static char **stubs;
static Folder root;

typedef struct {
    char text[512];
} Path;

static Path path_of(const char *folder, const char *format, int major) {
    Path path;
    const int used = snprintf(path.text, sizeof path.text, "%s/%s/", root.text, folder);
    snprintf(path.text + used, sizeof path.text - (size_t)used, format, major);
    return path;
}

static void copy_stub(int major, Path path) {
    for (char *slash = strchr(path.text + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        mkdir(path.text, 0700);
        *slash = '/';
    }
    FILE *from = fopen(stubs[major - 12], "rb"), *to = fopen(path.text, "wb");
    assert_true(from && to);
    for (int byte = fgetc(from); byte != EOF; byte = fgetc(from))
        fputc(byte, to);
    fclose(from);
    assert_int_equal(fclose(to), 0);
}

static void install(const char *folder, int major) {
    copy_stub(major, path_of(folder, "libnvrtc.so.%d", major));
    copy_stub(major, path_of(folder, "libnvrtc-builtins.so.%d.4", major));
}

static void point(const char *variable, const char *folder) {
    Path path;
    snprintf(path.text, sizeof path.text, "%s/%s", root.text, folder);
    setenv(variable, path.text, 1);
}

static int set_up(void **state) {
    (void)state;
    root = make_folder();
    const char *const variables[] = {"SGB_NVRTC", "PYTHONPATH", "VIRTUAL_ENV", "CONDA_PREFIX",
                                     "HOME",      "CUDA_HOME",  "CUDA_PATH"};
    for (size_t i = 0; i < SGB_COUNT(variables); i++)
        unsetenv(variables[i]);
    return 0;
}

static int tear_down(void **state) {
    (void)state;
    remove_folder(&root);
    return 0;
}

typedef struct {
    const char *option;
    int driver_version;
    const char *found_in, *message[3]; // one or the other
} Search;

static int search(void *argument) {
    const Search *s = argument;
    SgbNvrtc nvrtc;
    const int32_t status = sgb_nvrtc_open(&nvrtc, s->option, s->driver_version);
    bool right = s->found_in ? status == SGB_OK && strstr(nvrtc.path, s->found_in) : status == SGB_ERR_CUDA;
    for (size_t i = 0; i < SGB_COUNT(s->message) && s->message[i]; i++)
        right = right && strstr(sgb_last_error(), s->message[i]);
    if (!right)
        fprintf(stderr, "found \"%s\": %s\n", nvrtc.path, sgb_last_error());
    return !right;
}

#define assert_search(...) assert_int_equal(child_status(start_child(search, &(Search){__VA_ARGS__})), 0)

TEST(places_are_tried_in_the_documented_order) {
    install("toolkit/lib64", 12);
    point("CUDA_HOME", "toolkit");
    // Wheels that are installed for the whole machine come before these two.
    glob_t wheels = {0};
    const bool machine_has_wheels =
        glob("/usr/local/lib/python3*/*-packages/nvidia/cu*/lib/libnvrtc.so.*", 0, NULL, &wheels) == 0;
    globfree(&wheels);
    assert_search(NULL, 13000, machine_has_wheels ? "-packages/nvidia" : "toolkit/");
    install("conda/lib", 12);
    point("CONDA_PREFIX", "conda");
    assert_search(NULL, 13000, machine_has_wheels ? "-packages/nvidia" : "conda/");
    install(WHEEL_12, 12);
    point("VIRTUAL_ENV", "venv");
    assert_search(NULL, 13000, WHEEL_12);
    install("odd [name]*", 13);
    point("SGB_NVRTC", "odd [name]*");
    assert_search(NULL, 13000, "odd [name]*");
    const Path file = path_of("toolkit/lib64", "libnvrtc.so.%d", 12);
    assert_search(file.text, 13000, "toolkit/lib64");
}

static int search_twice(void *argument) {
    SgbNvrtc first;
    const Path folder = path_of("elsewhere", "", 0);
    return sgb_nvrtc_open(&first, folder.text, 0) != SGB_OK || search(argument);
}

TEST(a_copy_that_is_already_in_the_process_comes_first) {
    install("elsewhere", 12);
    install(WHEEL_13, 13);
    point("VIRTUAL_ENV", "venv");
    assert_int_equal(child_status(start_child(search_twice, &(Search){NULL, 13000, "elsewhere"})), 0);
}

TEST(a_version_too_new_for_the_driver_is_passed_over_or_named) {
    install(WHEEL_13, 13);
    install(WHEEL_12, 12);
    point("VIRTUAL_ENV", "venv");
    assert_search(NULL, 13000, WHEEL_13);
    assert_search(NULL, 12020, WHEEL_12);
    const Path folder = path_of(WHEEL_13, "", 0);
    assert_search(folder.text, 12020, NULL, {"13.4 is too new for this driver", "12.2"});
    assert_search(NULL, 11080, NULL,
                  {"venv/lib/python3*/site-packages/nvidia", "/usr/local/cuda*/lib64", "the loader's path"});
}

TEST(what_is_missing_is_named_with_where_it_was_sought) {
    const Path folder = path_of(WHEEL_12, "", 0),
               builtins = path_of(WHEEL_12, "libnvrtc-builtins.so.%d.4", 12),
               library = path_of(WHEEL_12, "libnvrtc.so.%d", 12);
    install(WHEEL_12, 12);
    assert_search(folder.text, 0, WHEEL_12);
    assert_int_equal(unlink(builtins.text), 0);
    assert_search(folder.text, 0, NULL, {"libnvrtc-builtins.so.12.4", WHEEL_12});
    assert_int_equal(truncate(library.text, 10), 0);
    assert_search(folder.text, 0, NULL, {"Passed over", "libnvrtc.so.12"});
    assert_int_equal(unlink(library.text), 0);
    assert_search(folder.text, 0, NULL, {"libnvrtc.so.13 or libnvrtc.so.12", WHEEL_12, "SGB_NVRTC"});
}

#define ISOLATED(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        ISOLATED(places_are_tried_in_the_documented_order),
        ISOLATED(a_copy_that_is_already_in_the_process_comes_first),
        ISOLATED(a_version_too_new_for_the_driver_is_passed_over_or_named),
        ISOLATED(what_is_missing_is_named_with_where_it_was_sought),
    };
    if (argc != 3)
        die("give the paths of the two stand-ins");
    stubs = argv + 1;
    return cmocka_run_group_tests(tests, NULL, NULL);
}
