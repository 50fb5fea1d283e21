#include "cli.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "runtime/registry.h"

void usage_error(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("sgb: ", stderr);
    vfprintf(stderr, format, arguments);
    fputs("\nTry 'sgb --help'.\n", stderr);
    va_end(arguments);
    exit(EXIT_USAGE);
}

void clear_progress(void) {
    if (isatty(STDERR_FILENO))
        fputs("\r\033[K", stderr);
}

void show_progress(const char *activity, const char *item, int done, int total) {
    clear_progress();
    if (isatty(STDERR_FILENO) && done < total)
        fprintf(stderr, "%s %d/%d %.48s", activity, done, total, item);
}

void show_log(void *user, const char *message, int32_t done, int32_t total) {
    (void)user;
    show_progress("compiling", message, done, total);
    if (total == 0)
        fprintf(stderr, "sgb: note: %s\n", message);
}

SgbEngine *open_engine(const SgbEngineOptions *options) {
    SgbEngine *engine = NULL;
    SgbEngineOptions every = *options;
    every.flags |= SGB_ENGINE_EVERY_VARIANT;
    const int32_t status = sgb_engine_create_with(&every, &engine);
    clear_progress();
    if (status == SGB_ERR_INVALID_ARG || status == SGB_ERR_UNCOVERED)
        usage_error("%s", sgb_last_error());
    if (status != SGB_OK && options->device >= 0) {
        fprintf(stderr, "sgb: the GPU cannot be used: %s\n", sgb_last_error());
        exit(EXIT_NO_GPU);
    }
    must(status);
    if (options->device >= 0)
        cuda_attach(engine);
    return engine;
}

SgbEngine *open_reference(const SgbEngine *engine, const char *path) {
    return open_engine(&(SgbEngineOptions){.size = sizeof(SgbEngineOptions),
                                           .device = sgb_cpu_device(engine_info(engine).fp8_arithmetic),
                                           .families = SGB_ALL_FAMILIES,
                                           .force = path});
}

uint32_t family_bits(const char *name) {
    for (int i = 0; i < SGB_OP_COUNT; i++)
        if (strcmp(name, sgb_ops[i]->name) == 0)
            return sgb_ops[i]->family;
    if (strcmp(name, "all") != 0)
        usage_error("there is no op '%s'", name);
    return SGB_ALL_FAMILIES;
}
