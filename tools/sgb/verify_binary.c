// sgb verify's checks of the 1-bit operations.
#include <stdio.h>

#include "base/sizes.h"
#include "verify.h"

PLANNER(pack_signs)
PLANNER(unpack_signs)
PLANNER(binary_product)

// `skew` moves buffers and rows off their alignment by that many elements.
static void check_packing(Verifier *verifier, int64_t rows, int64_t columns, int type, int skew,
                          uint64_t seed) {
    const int64_t words = sgb_ceil_div(columns, 32);
    const int size = sgb_type_size(type);
    for (int packs = 0; packs < 2; packs++) {
        SgbSigns s = {sizeof s, 0, 0, rows, columns, words + skew, columns + skew, type};
        Twin twin = {packs ? plan_pack_signs : plan_unpack_signs, &s};
        const int64_t bits = span_bytes(rows, words, s.ldbits, 4),
                      values = span_bytes(rows, columns, s.ldvalues, size);
        snprintf(twin.about, sizeof twin.about, "%d x %d %s, skew %d", (int)rows, (int)columns,
                 type_name(type), skew);
        fill_bytes((packs ? twin_output : twin_input)(&twin, "bits", &s.bits, bits, 4 * skew), bits, seed);
        fill_bytes((packs ? twin_input : twin_output)(&twin, "values", &s.values, values, size * skew),
                   values, seed + 1);
        verify_twin(verifier, &twin);
    }
}

// The seed also picks the mode, the output type and the vectors. Padding bits are random.
// With a `skew` of 0, rows are on 16 bytes.
static bool check_product(Verifier *verifier, int64_t m, int64_t n, int64_t k, int skew, uint64_t seed,
                          const char *force) {
    static const int TYPES[] = {SGB_I32, SGB_F32, SGB_BF16, SGB_F16};
    const int64_t words = sgb_ceil_div(k, 32), pitch = skew ? words + skew - 1 : sgb_round_up(words, 4);
    SgbBinaryProduct b = {sizeof b,
                          .m = m,
                          .n = n,
                          .k = k,
                          .ldout = n + skew,
                          .ldx = pitch,
                          .ldw = pitch,
                          .mode = seed / 4 % 3 == 0,
                          .out_dtype = TYPES[seed % 4],
                          .force = force};
    const int size = seed % 4 < 2 ? 4 : 2;
    Twin twin = {plan_binary_product, &b};
    snprintf(twin.about, sizeof twin.about, "m %d n %d k %d, mode %d, type %d, skew %d", (int)m, (int)n,
             (int)k, b.mode, b.out_dtype, skew);
    fill_bytes(twin_input(&twin, "x", &b.x, span_bytes(m, words, pitch, 4), 4 * skew),
               span_bytes(m, words, pitch, 4), seed);
    fill_bytes(twin_input(&twin, "w", &b.w, span_bytes(n, words, pitch, 4), 4 * skew),
               span_bytes(n, words, pitch, 4), seed + 1);
    uint64_t *const vectors[] = {&b.row_scales, &b.column_scales, &b.bias};
    for (int i = 0; i < 3 && b.out_dtype != SGB_I32; i++)
        if (seed / 12 >> i & 1)
            fill_matrix(twin_input(&twin, "a vector", vectors[i], 4 * (i ? n : m), 4 * skew), SGB_F32, 1,
                        i ? n : m, 0, (Values)(seed / 96 % VALUES_KINDS), seed + 2 + (uint64_t)i);
    twin_output(&twin, "out", &b.out, span_bytes(m, n, b.ldout, size), size * skew);
    return verify_twin(verifier, &twin);
}

static void check_kernel(Verifier *verifier, const SgbKernelInfo *kernel) {
    uint64_t *random = &verifier->random;
    bool reached = false;
    for (int i = 0; i < 60; i++) {
        const bool tidy = i % 5 < 3; // as wgmma needs
        const int64_t m = around(kernel->tile_m, i, random),
                      n = around(kernel->tile_n, i + i / 6 + 2, random);
        const int64_t k = i % 7 == 0 ? 65536 + random_between(random, 1, 5000)
                          : i % 2    ? around(kernel->tile_k, i / 2, random)
                                     : 1 + random_size(random, 15);
        const int skew = tidy ? 0 : (int)random_between(random, 0, 3);
        reached |= check_product(verifier, m, sgb_round_up(n, tidy ? 8 : 1), sgb_round_up(k, tidy ? 32 : 1),
                                 skew, random_bits(random), kernel->variant);
    }
    // More tiles than the GPU has blocks.
    reached &=
        check_product(verifier, 2248, 2952, 2080, 0, random_bits(random) / 12 * 12 + 7, kernel->variant);
    require_reached(verifier, kernel, reached);
}

void verify_binary(Verifier *verifier) {
    uint64_t *random = &verifier->random;
    for (int i = 0; i < verifier->info.kernels; i++) {
        const SgbKernelInfo kernel = kernel_info(verifier->engine, i);
        show_progress("verifying", kernel.name, i, verifier->info.kernels);
        if (kernel.family == SGB_FAMILY_BINARY && kernel.role == SGB_KERNEL_PRODUCT)
            check_kernel(verifier, &kernel);
    }
    for (int i = 0; i < 90; i++) {
        const int64_t m = random_size(random, 8), n = random_size(random, 10),
                      k = i < 34 ? i : random_size(random, 17);
        check_packing(verifier, m, n, i % 3, i / 3 % 3, random_bits(random));
        check_product(verifier, m, n, k, i % 3, random_bits(random), NULL);
    }
}

void digest_binary(Verifier *verifier) {
    for (int type = SGB_F32; type <= SGB_F16; type++)
        check_packing(verifier, 7, 101, type, 0, (uint64_t)type);
    for (uint64_t seed = 0; seed < 96 * VALUES_KINDS; seed += 5)
        check_product(verifier, 5, 24, seed % 2 ? 1120 : 77, 0, seed, NULL);
}
