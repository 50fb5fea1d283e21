#include "ops/binary/binary.h"

#include "sgemm_bi/core.h"

static uint32_t *words_of(const SgbCodes *matrix, int64_t row) {
    return sgb_pointer(matrix->codes + (uint64_t)(row * matrix->pitch));
}

static void pack_row(const void *problem, int64_t row) {
    const SgbCoding *coding = problem;
    uint32_t *words = words_of(&coding->matrix, row);
    memset(words, 0, (size_t)sgb_code_bytes(SGB_CODE_SIGN, coding->matrix.columns));
    for (int64_t column = 0; column < coding->matrix.columns; column++) {
        const void *value = sgb_pointer(sgb_address(&coding->values, 0, row, column));
        const uint32_t sign = coding->values.type == SGB_TYPE_F32 ? *(const uint32_t *)value >> 31
                                                                  : *(const uint16_t *)value >> 15U;
        words[column / 32] |= sign << (31 - column % 32);
    }
}

int32_t sgb_cpu_pack_signs(const SgbCpu *cpu, const void *coding) {
    const SgbCoding *c = coding;
    sgb_cpu_for(cpu, c->matrix.rows, c->matrix.columns, pack_row, c);
    return SGB_OK;
}

// Without the instruction, which a portable build lacks, this vectorises where the builtin would be a call.
static uint32_t set_bits(uint32_t word) {
    word -= word >> 1 & 0x55555555;
    word = (word & 0x33333333) + (word >> 2 & 0x33333333);
    return ((word + (word >> 4)) & 0x0F0F0F0F) * 0x01010101 >> 24;
}

static void multiply_element(const void *problem, int64_t element) {
    const SgbBinaryProblem *p = problem;
    const SgbGemmProblem *o = &p->outputs;
    const int64_t row = element / o->n, column = element % o->n, whole = o->k / 32;
    const uint32_t *x = words_of(&p->x, row), *w = words_of(&p->w, column);
    const bool signs = p->form.signs;
    uint32_t count = 0;
    for (int64_t i = 0; i < whole; i++)
        count += set_bits(signs ? x[i] ^ w[i] : x[i] & w[i]);
    if (o->k % 32)
        count += set_bits((signs ? x[whole] ^ w[whole] : x[whole] & w[whole]) >> (32 - o->k % 32));
    sgb_store_sum(&(SgbEpilogueArgs){o->out, o->c}, &p->form, row, column,
                  (int32_t)(signs ? o->k - 2 * (int64_t)count : count));
}

int32_t sgb_cpu_binary_gemm(const SgbCpu *cpu, const void *problem) {
    const SgbGemmProblem *o = &((const SgbBinaryProblem *)problem)->outputs;
    sgb_cpu_for(cpu, o->m * o->n, 4 + o->k / 64, multiply_element, problem);
    return SGB_OK;
}
