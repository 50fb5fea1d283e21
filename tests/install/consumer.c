// A user's program. It is built as C and as C++.
#include <stdio.h>

#include <sgemm_bi.h>

int main(void) {
    const float x[] = {1, 2, 3, 4};
    float y[4] = {0};
    const SgbGemm gemm = {(uintptr_t)y, (uintptr_t)x, (uintptr_t)x, 0, 2, 2, 2, SGB_F32, 0};
    SgbEngine *engine = NULL;
    if (sgb_engine_create(SGB_DEVICE_CPU, &engine) != SGB_OK || sgb_forward(engine, &gemm) != SGB_OK) {
        fprintf(stderr, "%s\n", sgb_last_error());
        return 1;
    }
    sgb_engine_destroy(engine);
    printf("product %g %g %g %g\n", y[0], y[1], y[2], y[3]);
    return 0;
}
