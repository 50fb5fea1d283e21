// wgmma at every width, TMA at every rank, and the stage ring, outside any operation. The kernels are
// compiled with or without a GPU, and run on Hopper. Usage: test_primitives PRIMITIVES.CU
#include <stdio.h>
#include <stdlib.h>

#include "base/parallel.h"
#include "runtime/launch.h"
#include "support/test.h"

typedef struct {
    SgbTensorMap first, second;
    uint64_t a, out;
    int32_t steps;
} Args;

enum {
    WIDTHS = 32,
    GEMMS = 2 * WIDTHS,
    KERNELS = GEMMS + SGB_MAX_MAP_RANK,
    STEPS = 5,
    SHARED_BYTES = 96 << 10
};
enum {
    SIDE = 3,
    ROW = 64,
    BOX_ROW = 32
}; // a tensor has rows of ROW elements, and each other dimension is SIDE

static SgbKernelSpec specs[KERNELS];
static SgbImage *images;
static SgbEngine *engine; // NULL without a Hopper GPU

// Each width has both sources of A. The types and B's layouts take turns.
static Gemm gemm_for(int i) {
    Gemm gemm = gemm_of_kind(SCALAR_KINDS + i / 4 % 2, 64, 8 * (i / 2 + 1), 64 * STEPS,
                             i / 2 % 2 ? SGB_TRANSPOSE_B : 0);
    gemm.product.out_dtype = SGB_F32;
    return gemm;
}

static int element_bytes(int rank) {
    return 1 << rank % 3;
}

static void describe(SgbKernelSpec *spec, int i, const char *file) {
    const SgbProduct p = gemm_for(i).product;
    const int rank = i - GEMMS + 1;
    sgb_start_spec(spec, 0, i, "primitive", file);
    if (rank > 0) {
        sgb_define(spec, "RANK", rank);
        sgb_define(spec, "BOX_BYTES", BOX_ROW * element_bytes(rank) << (rank - 1));
        return;
    }
    sgb_define(spec, "N", (int)p.n);
    sgb_define(spec, "TYPE", p.dtype);
    sgb_define(spec, "LAYOUT_B", p.flags ? SGB_K_MAJOR : SGB_MN_MAJOR);
    sgb_define(spec, "REGISTERS", i % 2);
}

static void launch(int i, const Args *args, const SgbMapSpec maps[2]) {
    CuHandle module = 0, function = 0;
    SgbStep step;
    sgb_start_step(&step, i, args, sizeof *args);
    step.block[0] = 160;
    step.shared_bytes = SHARED_BYTES;
    step.map_count = 2;
    memcpy(step.maps, maps, 2 * sizeof *maps);
    step.maps[1].offset = offsetof(Args, second);
    CUDA(cuModuleLoadData, &module, images[i].code);
    CUDA(cuModuleGetFunction, &function, module, "primitive");
    CUDA(cuFuncSetAttribute, function, CU_FUNCTION_MAX_DYNAMIC_SHARED_BYTES, SHARED_BYTES);
    assert_ok(sgb_launch_step(&engine->context, function, sgb_engine_stream(engine), &step));
    assert_ok(sgb_engine_synchronize(engine));
    CUDA(cuModuleUnload, module);
}

static SgbMapSpec atoms_of(uint64_t base, int64_t rows, int64_t length) {
    return (SgbMapSpec){0, base, 2, 2, {(uint64_t)length, (uint64_t)rows}, {2 * (uint64_t)length}, {64, 64}};
}

TEST(each_compiles_without_spills) {
    for (int i = 0; i < KERNELS; i++)
        assert_true(specs[i].info.registers > 0 && specs[i].info.spill_bytes == 0);
}

TEST(wgmma_has_the_contracts_bits_at_every_width) {
    if (!engine)
        skip();
    SgbEngine *reference = make_engine(SGB_DEVICE_CPU, NULL, 0);
    for (int i = 0; i < GEMMS; i++) {
        const Gemm gemm = gemm_for(i);
        Case c = stage_gemm(&gemm, engine, reference);
        const SgbProduct *p = product_in(&c);
        const SgbMapSpec maps[] = {atoms_of(p->a, p->m, p->k),
                                   p->flags ? atoms_of(p->b, p->n, p->k) : atoms_of(p->b, p->k, p->n)};
        launch(i, &(Args){.a = p->a, p->out, STEPS}, maps);
        assert_true(case_matches(&c, i % 2 ? "A in registers" : "A in shared memory"));
        case_free(&c);
    }
    sgb_engine_destroy(reference);
}

static void copy_box(int rank) {
    const int size = element_bytes(rank);
    SgbMapSpec maps[2] = {{0, 0, rank, size, {ROW}, {0}, {BOX_ROW}},
                          {0, 0, rank, size, {BOX_ROW}, {0}, {BOX_ROW}}};
    uint64_t bytes[2] = {ROW * size, BOX_ROW * size}, random = 1;
    for (int j = 0; j < 2; j++) {
        for (int d = 1; d < rank; d++) {
            maps[j].strides[d - 1] = bytes[j];
            maps[j].sizes[d] = j ? 2 : SIDE;
            maps[j].box[d] = 2;
            bytes[j] *= maps[j].sizes[d];
        }
        assert_ok(sgb_alloc(engine, bytes[j], &maps[j].base));
    }
    unsigned char *whole = must_allocate(bytes[0], 1), *box = must_allocate(bytes[1], 1);
    for (uint64_t at = 0; at < bytes[0]; at++)
        whole[at] = (unsigned char)random_bits(&random);
    assert_ok(sgb_upload(engine, maps[0].base, whole, bytes[0]));
    launch(GEMMS + rank - 1, &(Args){0}, maps);
    assert_ok(sgb_download(engine, box, maps[1].base, bytes[1]));
    for (int row = 0; row < 1 << (rank - 1); row++) {
        uint64_t at = 16 * (uint64_t)size;
        for (int d = 1; d < rank; d++)
            at += (1 + (uint64_t)(row >> (d - 1) & 1)) * maps[0].strides[d - 1];
        assert_memory_equal(box + row * BOX_ROW * size, whole + at, BOX_ROW * (size_t)size);
    }
    for (int j = 0; j < 2; j++)
        assert_ok(sgb_free(engine, maps[j].base));
    free(whole);
    free(box);
}

TEST(tma_moves_a_box_of_every_rank) {
    if (!engine)
        skip();
    for (int rank = 1; rank <= SGB_MAX_MAP_RANK; rank++)
        copy_box(rank);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(each_compiles_without_spills),
                                       cmocka_unit_test(wgmma_has_the_contracts_bits_at_every_width),
                                       cmocka_unit_test(tma_moves_a_box_of_every_rank)};
    const SgbDevice hopper = sgb_typical_device(90);
    SgbCompiler compiler = {.cache_dir = "",
                            .threads = sgb_thread_count(0)}; // a key would not cover the file
    if (argc != 2)
        die("name primitives.cu");
    if (sgb_nvrtc_open(&compiler.nvrtc, NULL, 0) != SGB_OK) {
        printf("skipped: %s\n", sgb_last_error());
        return EXIT_SKIPPED;
    }
    for (int i = 0; i < KERNELS; i++)
        describe(&specs[i], i, argv[1]);
    images = must_allocate(KERNELS, sizeof *images);
    must(sgb_compile_kernels(&compiler, &hopper, specs, KERNELS, images));
    if (cuda_open() == SGB_OK) {
        must(sgb_engine_create_with(
            &(SgbEngineOptions){sizeof(SgbEngineOptions), .families = SGB_FAMILY_NONE}, &engine));
        cuda_attach(engine);
    }
    SgbEngine *opened = engine;
    engine = engine && sgb_has_wgmma(&engine->context.device) ? engine : NULL;
    const int failures = cmocka_run_group_tests(tests, NULL, NULL);
    sgb_free_images(images, KERNELS);
    sgb_engine_destroy(opened);
    return failures != 0;
}
