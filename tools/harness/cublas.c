#include "harness/cublas.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/sizes.h"

enum {
    WORKSPACE_BYTES = 32 << 20,
    CANDIDATES = 16,
    // From cublasLt.h.
    COMPUTE_32F = 68,
    DESC_TRANSPOSE_A = 3,
    DESC_TRANSPOSE_B = 4,
    PREFER_WORKSPACE_BYTES = 1,
    PREFER_REDUCTION_SCHEMES = 3,
    CONFIG_SPLITS = 2
};
static const int DATA_TYPES[] = {[SGB_F32] = 0, [SGB_BF16] = 14, [SGB_F16] = 2};

typedef struct {
    uint64_t algorithm[8];
    size_t workspace_bytes;
    int state;
    float waves;
    int reserved[4];
} Heuristic;

// clang-format off
#define FUNCTIONS(X) \
    X(cublasLtCreate, (void **handle)) \
    X(cublasLtDestroy, (void *handle)) \
    X(cublasLtGetProperty, (int property, int *value)) \
    X(cublasLtMatmulDescCreate, (void **operation, int compute_type, int scale_type)) \
    X(cublasLtMatmulDescSetAttribute, (void *operation, int attribute, const void *value, size_t size)) \
    X(cublasLtMatmulDescDestroy, (void *operation)) \
    X(cublasLtMatrixLayoutCreate, (void **layout, int type, int64_t rows, int64_t columns, int64_t ld)) \
    X(cublasLtMatrixLayoutDestroy, (void *layout)) \
    X(cublasLtMatmulPreferenceCreate, (void **preference)) \
    X(cublasLtMatmulPreferenceSetAttribute, (void *preference, int attribute, const void *value, size_t size)) \
    X(cublasLtMatmulPreferenceDestroy, (void *preference)) \
    X(cublasLtMatmulAlgoGetHeuristic, (void *handle, void *operation, void *a, void *b, void *c, void *d, \
                                       void *preference, int wanted, Heuristic *found, int *count)) \
    X(cublasLtMatmulAlgoConfigGetAttribute, (const void *algorithm, int attribute, void *value, size_t size, \
                                             size_t *written)) \
    X(cublasLtMatmul, (void *handle, void *operation, const float *alpha, uint64_t a, void *a_layout, \
                       uint64_t b, void *b_layout, const float *beta, uint64_t c, void *c_layout, uint64_t d, \
                       void *d_layout, const void *algorithm, uint64_t workspace, size_t workspace_bytes, \
                       CuHandle stream))
// clang-format on

static struct {
    FUNCTIONS(SGB_FUNCTION_FIELD)
    void *handle;
    uint64_t workspace;
} lt;

static void lt_must(const char *call, int result) {
    if (result != 0)
        die("%s failed with status %d", call, result);
}
#define LT(name, ...) lt_must(#name, lt.name(__VA_ARGS__))

static void find(void *library, const char *name, void *to) {
    void *function = dlsym(library, name);
    if (!function)
        die("cuBLAS has no %s", name);
    memcpy(to, &function, sizeof function);
}

static void *open_library(const char *name) {
    static const char *const PLACES[][2] = {{"", ".13"}, {"", ".12"}, {"/usr/local/cuda/lib64/", ""}};
    void *library = NULL;
    for (size_t i = 0; i < SGB_COUNT(PLACES) && !library; i++) {
        char path[64];
        snprintf(path, sizeof path, "%slib%s.so%s", PLACES[i][0], name, PLACES[i][1]);
        library = dlopen(path, RTLD_NOW);
    }
    return library;
}

bool cublas_open(const SgbEngine *engine) {
    void *library = open_library("cublasLt");
    if (!library)
        return false;
#define FIND(name, parameters) find(library, #name, &lt.name);
    FUNCTIONS(FIND)
#undef FIND
    LT(cublasLtCreate, &lt.handle);
    must(sgb_alloc(engine, WORKSPACE_BYTES, &lt.workspace));
    return true;
}

static struct {
    void *handle;
    int (*create)(void **handle), (*destroy)(void *handle), (*set_stream)(void *handle, CuHandle stream);
    int (*factor[2])(void *handle, int m, int n, uint64_t matrices, int lda, uint64_t taus, int *info,
                     int batch);
} classic;

bool cublas_can_factor(void) {
    void *library = classic.handle ? NULL : open_library("cublas");
    if (library) {
        find(library, "cublasCreate_v2", &classic.create);
        find(library, "cublasDestroy_v2", &classic.destroy);
        find(library, "cublasSetStream_v2", &classic.set_stream);
        find(library, "cublasSgeqrfBatched", &classic.factor[0]);
        find(library, "cublasDgeqrfBatched", &classic.factor[1]);
        lt_must("cublasCreate", classic.create(&classic.handle));
    }
    return classic.handle != NULL;
}

void cublas_factor(const SgbQrFactor *f, uint64_t matrices, uint64_t taus, CuHandle stream) {
    int info = 0;
    lt_must("cublasSetStream", classic.set_stream(classic.handle, stream));
    lt_must("geqrfBatched",
            classic.factor[f->dtype == SGB_F64](classic.handle, (int)f->m, (int)f->n, matrices, (int)f->m,
                                                taus, &info, (int)f->batch));
    lt_must("geqrfBatched's check of its arguments", info);
}

void cublas_close(const SgbEngine *engine) {
    if (classic.handle)
        lt_must("cublasDestroy", classic.destroy(classic.handle));
    if (lt.handle)
        LT(cublasLtDestroy, lt.handle);
    must(sgb_free(engine, lt.workspace));
}

int cublas_version(void) {
    int version = 0;
    for (int property = 0, part = 0; lt.handle && property < 3; property++) {
        LT(cublasLtGetProperty, property, &part);
        version = 100 * version + part;
    }
    return version;
}

// cuBLAS is column-major, so it computes out^T = B^T A^T: its first operand is our B.
typedef struct {
    void *operation, *first, *second, *out;
    Heuristic choice;
    size_t workspace_bytes;
} Matmul;

static void *layout(int type, int64_t rows, int64_t columns, bool transposed) {
    void *made = NULL;
    const int64_t length = transposed ? rows : columns;
    LT(cublasLtMatrixLayoutCreate, &made, DATA_TYPES[type], length, transposed ? columns : rows, length);
    return made;
}

static bool choose(Matmul *matmul, MatmulChoice choice) {
    const bool unsplit = choice == MATMUL_FIRST_UNSPLIT;
    const uint64_t workspace_bytes = matmul->workspace_bytes =
        choice == MATMUL_STARVED ? 1024 : WORKSPACE_BYTES;
    const uint32_t no_schemes = 0;
    Heuristic found[CANDIDATES];
    void *preference = NULL;
    int count = 0;
    LT(cublasLtMatmulPreferenceCreate, &preference);
    LT(cublasLtMatmulPreferenceSetAttribute, preference, PREFER_WORKSPACE_BYTES, &workspace_bytes,
       sizeof workspace_bytes);
    if (unsplit)
        LT(cublasLtMatmulPreferenceSetAttribute, preference, PREFER_REDUCTION_SCHEMES, &no_schemes,
           sizeof no_schemes);
    if (lt.cublasLtMatmulAlgoGetHeuristic(lt.handle, matmul->operation, matmul->first, matmul->second,
                                          matmul->out, matmul->out, preference, unsplit ? CANDIDATES : 1,
                                          found, &count) != 0)
        count = 0;
    LT(cublasLtMatmulPreferenceDestroy, preference);
    for (int i = 0; i < count; i++) {
        int32_t splits = 0;
        size_t written = 0;
        LT(cublasLtMatmulAlgoConfigGetAttribute, found[i].algorithm, CONFIG_SPLITS, &splits, sizeof splits,
           &written);
        if (!unsplit || splits == 0 || splits == 1) {
            matmul->choice = found[i];
            return true;
        }
    }
    return false;
}

void *matmul_create(const SgbProduct *p, MatmulChoice choice) {
    if (!lt.handle)
        return NULL;
    const int32_t transposes_a = (p->flags & SGB_TRANSPOSE_A) != 0,
                  transposes_b = (p->flags & SGB_TRANSPOSE_B) != 0;
    Matmul *matmul = must_allocate(1, sizeof *matmul);
    LT(cublasLtMatmulDescCreate, &matmul->operation, COMPUTE_32F, DATA_TYPES[SGB_F32]);
    LT(cublasLtMatmulDescSetAttribute, matmul->operation, DESC_TRANSPOSE_A, &transposes_b,
       sizeof transposes_b);
    LT(cublasLtMatmulDescSetAttribute, matmul->operation, DESC_TRANSPOSE_B, &transposes_a,
       sizeof transposes_a);
    matmul->first = layout(p->dtype, p->k, p->n, transposes_b);
    matmul->second = layout(p->dtype, p->m, p->k, transposes_a);
    matmul->out = layout(p->out_dtype, p->m, p->n, false);
    if (choose(matmul, choice))
        return matmul;
    matmul_destroy(matmul);
    return NULL;
}

void matmul_enqueue(void *made, const void *product, CuHandle stream) {
    const Matmul *matmul = made;
    const SgbProduct *p = product;
    const float alpha = 1, beta = p->c ? 1 : 0;
    LT(cublasLtMatmul, lt.handle, matmul->operation, &alpha, p->b, matmul->first, p->a, matmul->second, &beta,
       p->out, matmul->out, p->out, matmul->out, matmul->choice.algorithm, lt.workspace,
       matmul->workspace_bytes, stream);
}

void matmul_destroy(void *made) {
    Matmul *matmul = made;
    LT(cublasLtMatrixLayoutDestroy, matmul->first);
    LT(cublasLtMatrixLayoutDestroy, matmul->second);
    LT(cublasLtMatrixLayoutDestroy, matmul->out);
    LT(cublasLtMatmulDescDestroy, matmul->operation);
    free(matmul);
}
