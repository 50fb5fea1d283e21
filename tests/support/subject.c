#include "support/subject.h"

#include <stdio.h>
#include <stdlib.h>

Subject subject;

void subject_open(int argc, char **argv) {
    if (argc < 2)
        die("name the engine: cpu, gpu or gpu-mma");
    subject.on_gpu = strncmp(argv[1], "gpu", 3) == 0;
    subject.force = strcmp(argv[1], "gpu-mma") == 0 ? "mma" : NULL;
    if (subject.on_gpu && cuda_open() != SGB_OK) {
        printf("skipped: %s\n", sgb_last_error());
        exit(EXIT_SKIPPED);
    }
    if (argc > 2)
        cmocka_set_skip_filter(argv[2]);
    subject.engine = make_engine(subject.on_gpu ? 0 : SGB_DEVICE_CPU, subject.force, 0);
    subject.reference = make_engine(sgb_cpu_device(engine_info(subject.engine).fp8_arithmetic),
                                    subject.on_gpu ? NULL : "plain", 0);
    if (subject.on_gpu)
        cuda_attach(subject.engine);
}

int subject_close(int failures) {
    sgb_engine_destroy(subject.reference);
    sgb_engine_destroy(subject.engine);
    return failures != 0;
}

static uint64_t bytes_of(const Array *array) {
    return (uint64_t)(array->count * sgb_type_size(array->type));
}

Array array_filled(int type, int64_t count, float value) {
    Array array = {type, count, 0, must_allocate((size_t)count, (size_t)sgb_type_size(type))};
    assert_ok(sgb_alloc(subject.engine, bytes_of(&array), &array.device));
    for (int64_t i = 0; i < count; i++)
        array_set(&array, i, value);
    array_push(&array);
    return array;
}

void array_set(const Array *array, int64_t index, float value) {
    sgb_store(array->type, (uintptr_t)(array->host + index * sgb_type_size(array->type)), value);
}

void array_push(const Array *array) {
    assert_ok(sgb_upload(subject.engine, array->device, array->host, bytes_of(array)));
}

void array_pull(const Array *array) {
    assert_ok(sgb_download(subject.engine, array->host, array->device, bytes_of(array)));
}

float array_get(const Array *array, int64_t index) {
    return sgb_load(array->type, (uintptr_t)(array->host + index * sgb_type_size(array->type)));
}

void assert_all_equal(const Array *array, float value) {
    array_pull(array);
    for (int64_t i = 0; i < array->count; i++)
        assert_int_equal(sgb_round_f32(array_get(array, i)), sgb_round_f32(value));
}

void array_free(const Array *array) {
    assert_ok(sgb_free(subject.engine, array->device));
    free(array->host);
}

int32_t run_layer(int operation, int tier, SgbGemm gemm) {
    return layer_entry(operation, tier)(subject.engine, &gemm);
}
