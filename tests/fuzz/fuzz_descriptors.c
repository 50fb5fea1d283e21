// Any descriptor is either refused with a message, or planned within the planner's rules.
#include <stdio.h>
#include <stdlib.h>

#include "ops/dense/check.h"
#include "support/step_rules.h"

typedef struct {
    const uint8_t *data;
    size_t left;
} Input;

static uint8_t next_byte(Input *input) {
    if (input->left == 0)
        return 0;
    input->left--;
    return *input->data++;
}

// Small numbers, powers of two and their neighbours take few bytes, so the fuzzer finds them.
static int64_t next_number(Input *input) {
    const uint8_t form = next_byte(input);
    uint64_t number = next_byte(input);
    if (form & 0x80)
        number = (number << (form & 63)) - (form & 0x40 ? next_byte(input) : 0);
    return (int64_t)number;
}

static float next_scale(Input *input) {
    static const float SCALES[] = {1, 0, -2.5F, NAN};
    return SCALES[next_byte(input) % SGB_COUNT(SCALES)];
}

static SgbProduct next_product(Input *input) {
    SgbProduct p = {.size = sizeof p};
    uint64_t *const addresses[] = {&p.out, &p.a, &p.b, &p.c};
    int64_t *const sizes[] = {&p.m,        &p.n,        &p.k,      &p.ldout,      &p.lda,
                              &p.ldb,      &p.ldc,      &p.batch,  &p.out_stride, &p.a_stride,
                              &p.b_stride, &p.c_stride, &p.segment};
    int32_t *const codes[] = {&p.dtype, &p.out_dtype, &p.c_dtype, &p.c_shape, &p.tier};
    for (size_t i = 0; i < SGB_COUNT(addresses); i++)
        *addresses[i] = ((uint64_t)(i + 1) << 58) ^ (uint64_t)next_number(input);
    for (size_t i = 0; i < SGB_COUNT(sizes); i++)
        *sizes[i] = next_number(input);
    for (size_t i = 0; i < SGB_COUNT(codes); i++)
        *codes[i] = next_byte(input) % 4;
    p.flags = next_byte(input) % 9;
    p.alpha = next_scale(input);
    p.beta = next_scale(input);
    const uint8_t addend = next_byte(input) % 3;
    p.c = addend == 0 ? 0 : addend == 1 ? p.out : p.c;
    return p;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const int ARCHS[] = {90, 80, 86, 120};
    Input input = {data, size};
    const SgbDevice device = sgb_typical_device(ARCHS[next_byte(&input) % SGB_COUNT(ARCHS)]);
    const SgbProduct product = next_product(&input);
    const char *broken = examine_plan(&device, sgb_find_operation("product"), &product, (SgbForce){0},
                                      (int64_t)((uint64_t)next_number(&input) >> 8))
                             .broken;
    if (broken) {
        fprintf(stderr, "%s\n", broken);
        abort();
    }
    return 0;
}
