// Finds NVRTC, in the order that docs/deployment.md gives.
#include "cuda/nvrtc.h"

#include <dlfcn.h>
#include <glob.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/sizes.h"

static const char *const NAMES[] = {"libnvrtc.so.13", "libnvrtc.so.12"};

typedef struct {
    SgbNvrtc *nvrtc;
    int driver_version;
    char passed_over[SGB_MESSAGE_BYTES / 4], places[SGB_MESSAGE_BYTES / 2];
} Search;

__attribute__((format(printf, 3, 4))) static void append(char *text, size_t size, const char *format, ...) {
    const size_t used = strlen(text);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text + used, size - used, format, arguments);
    va_end(arguments);
}

// The length of the folder part of a path, with its slash.
static int folder_length(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? (int)(slash - path) + 1 : 0;
}

// NVRTC opens its builtins by bare name, which fails for NVIDIA's wheels unless they are already loaded.
static int32_t open_builtins(const SgbNvrtc *nvrtc) {
    char path[PATH_MAX];
    const int folder = folder_length(nvrtc->path);
    snprintf(path, sizeof path, "%.*slibnvrtc-builtins.so.%d.%d", folder, nvrtc->path, nvrtc->version / 1000,
             nvrtc->version % 1000 / 10);
    void *library = dlopen(path, RTLD_NOW | RTLD_NODELETE);
    if (!library)
        library = dlopen(path + folder, RTLD_NOW | RTLD_NODELETE);
    if (!library)
        return sgb_fail(SGB_ERR_CUDA, "it needs %s, which is neither there nor on the loader's path", path);
    dlclose(library);
    return SGB_OK;
}

static int32_t find(void *library, const char *name, void *to) {
    void *function = dlsym(library, name);
    memcpy(to, &function, sizeof function);
    return function ? SGB_OK : sgb_fail(SGB_ERR_CUDA, "it has no %s", name);
}

static int32_t adopt(const Search *search, void *library) {
    SgbNvrtc *nvrtc = search->nvrtc;
    int32_t status = SGB_OK;
#define FIND(name, parameters) status = status ? status : find(library, #name, &nvrtc->name);
    SGB_NVRTC_FUNCTIONS(FIND)
#undef FIND
    SGB_TRY(status);
    SGB_TRY(sgb_nvrtc_check_version(nvrtc, search->driver_version));
    void *optional = dlsym(library, "nvrtcSetFlowCallback");
    memcpy(&nvrtc->nvrtcSetFlowCallback, &optional, sizeof optional);
    Dl_info where;
    if (dladdr(dlsym(library, "nvrtcVersion"), &where) && where.dli_fname)
        snprintf(nvrtc->path, sizeof nvrtc->path, "%s", where.dli_fname);
    return open_builtins(nvrtc);
}

static bool try_library(Search *search, const char *path, int flags) {
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL | flags);
    if (!library) {
        const char *why = dlerror();
        if (strchr(path, '/') && access(path, F_OK) == 0)
            append(search->passed_over, sizeof search->passed_over, " Passed over %s.", why);
        return false;
    }
    if (adopt(search, library) == SGB_OK)
        return true;
    append(search->passed_over, sizeof search->passed_over, " Passed over %s: %s.", path, sgb_last_error());
    dlclose(library);
    return false;
}

// `folder` is empty for the loader's own search, and otherwise ends with a slash.
static bool try_names(Search *search, const char *folder, int flags) {
    for (size_t i = 0; i < SGB_COUNT(NAMES); i++) {
        char path[PATH_MAX] = "";
        append(path, sizeof path, "%s%s", folder, NAMES[i]);
        if (try_library(search, path, flags))
            return true;
    }
    return false;
}

// Tries every folder that matches `pattern` under the first `length` characters of `root`.
static bool try_under(Search *search, const char *root, int length, const char *pattern) {
    char folders[PATH_MAX] = "";
    for (int i = 0; i < length; i++)
        append(folders, sizeof folders, "%s%c", strchr("*?[\\", root[i]) ? "\\" : "", root[i]);
    append(folders, sizeof folders, "%s/", pattern);
    append(search->places, sizeof search->places, "%s%.*s%s", *search->places ? ", " : "", length, root,
           pattern);
    glob_t matches = {0};
    bool found = false;
    if (glob(folders, 0, NULL, &matches) == 0)
        for (size_t i = 0; i < matches.gl_pathc && !found; i++)
            found = try_names(search, matches.gl_pathv[i], 0);
    globfree(&matches);
    return found;
}

// Tries under each folder of a colon-separated variable.
static bool try_variable(Search *search, const char *variable, const char *pattern) {
    for (const char *root = secure_getenv(variable); root && *root;) {
        const size_t length = strcspn(root, ":");
        if (length > 0 && try_under(search, root, (int)length, pattern))
            return true;
        root += length + (root[length] == ':');
    }
    return false;
}

static bool try_wheels(Search *search) {
    static const char *const environment = "/lib/python3*/site-packages/nvidia/cu*/lib";
    Dl_info self;
    // A Python extension lies in its package, beside NVIDIA's.
    if (dladdr(NAMES, &self) && self.dli_fname && strstr(self.dli_fname, "-packages/") &&
        try_under(search, self.dli_fname, folder_length(self.dli_fname), "../nvidia/cu*/lib"))
        return true;
    return try_variable(search, "PYTHONPATH", "/nvidia/cu*/lib") ||
           try_variable(search, "VIRTUAL_ENV", environment) ||
           try_variable(search, "CONDA_PREFIX", environment) ||
           try_variable(search, "HOME", "/.local/lib/python3*/site-packages/nvidia/cu*/lib") ||
           try_under(search, "", 0, "/usr/local/lib/python3*/*-packages/nvidia/cu*/lib");
}

static bool try_everywhere(Search *search) {
    append(search->places, sizeof search->places, "this process");
    if (try_names(search, "", RTLD_NOLOAD) || try_wheels(search) ||
        try_variable(search, "CONDA_PREFIX", "/lib") || try_variable(search, "CUDA_HOME", "/lib64") ||
        try_variable(search, "CUDA_PATH", "/lib64") || try_under(search, "", 0, "/usr/local/cuda*/lib64"))
        return true;
    append(search->places, sizeof search->places, ", the loader's path");
    return try_names(search, "", 0);
}

static bool try_given(Search *search, const char *path) {
    struct stat status;
    if (stat(path, &status) == 0 && S_ISDIR(status.st_mode))
        return try_under(search, path, (int)strlen(path), "");
    append(search->places, sizeof search->places, "%s", path);
    return try_library(search, path, 0);
}

int32_t sgb_nvrtc_open(SgbNvrtc *nvrtc, const char *path, int driver_version) {
    Search search = {.nvrtc = nvrtc, .driver_version = driver_version};
    if (!path)
        path = secure_getenv("SGB_NVRTC");
    if (!(path && *path) && sgb_nvrtc_linked(nvrtc)) {
        if (sgb_nvrtc_check_version(nvrtc, driver_version) == SGB_OK)
            return SGB_OK;
        return sgb_fail(
            SGB_ERR_CUDA,
            "the built-in NVRTC cannot be used: %s. Update the driver, or set SGB_NVRTC to another NVRTC",
            sgb_last_error());
    }
    if (path && *path ? try_given(&search, path) : try_everywhere(&search))
        return SGB_OK;
    *nvrtc = (SgbNvrtc){0};
    return sgb_fail(SGB_ERR_CUDA,
                    "found no usable NVRTC (%s or %s).%s Looked in: %s. Install the CUDA toolkit or the "
                    "nvidia-cuda-nvrtc-cu12 wheel, or set SGB_NVRTC to the library or its folder",
                    NAMES[0], NAMES[1], search.passed_over, search.places);
}
