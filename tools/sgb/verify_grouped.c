// sgb verify's checks of grouped products. Their bits are the dense product's, so they have no digest.
#include <stdio.h>

#include "base/sizes.h"
#include "harness/trial.h"
#include "verify.h"

PLANNER(grouped_product)

// Some groups are empty, rows may be left over, and now and then an offset is nonsense.
static void add_offsets(Twin *twin, SgbGroupedProduct *g, uint64_t *random) {
    int32_t *offsets = twin_input(twin, "offsets", &g->offsets, 4 * g->groups, 4);
    for (int64_t group = 0, end = 0; group < g->groups; group++) {
        end = sgb_min(end + (random_one_in(random, 4) ? 0 : random_between(random, 0, 3 * g->m / g->groups)),
                      g->m);
        offsets[group] = random_one_in(random, 12) ? (int32_t)random_between(random, -9, 2 * g->m)
                         : random_one_in(random, 60)
                             ? (int32_t)(random_bits(random) >> 33) * (group % 2 ? 1 : -1)
                             : (int32_t)end;
    }
}

static void check(Verifier *verifier, SgbGroupedProduct g, int skew) {
    const bool dw = g.operation == SGB_BACKWARD_DW, forward = g.operation == SGB_FORWARD;
    const int64_t down = g.transposed ? g.n : g.k, across = g.transposed ? g.k : g.n;
    const struct {
        const char *name;
        uint64_t *field;
        int64_t *ld, rows, columns;
    } parts[] = {{"a", &g.a, &g.lda, g.m, forward ? g.k : g.n},
                 {"b", &g.b, &g.ldb, dw ? g.m : g.groups * down, dw ? g.k : across},
                 {"out", &g.out, &g.ldout, dw ? g.groups * down : g.m,
                  dw        ? across
                  : forward ? g.n
                            : g.k}};
    const Values values = random_values(&verifier->random);
    Twin twin = {plan_grouped_product, &g};
    snprintf(twin.about, sizeof twin.about, "operation %d, m %d k %d n %d, %d groups, %s, skew %d",
             g.operation, (int)g.m, (int)g.k, (int)g.n, (int)g.groups, type_name(g.dtype), skew);
    add_offsets(&twin, &g, &verifier->random);
    for (size_t i = 0; i < SGB_COUNT(parts); i++) {
        const int size = sgb_type_size(i == 2 ? g.out_dtype : g.dtype);
        *parts[i].ld = skew ? parts[i].columns + skew : sgb_round_up(parts[i].columns, 8);
        void *first = (i == 2 ? twin_output : twin_input)(
            &twin, parts[i].name, parts[i].field,
            span_bytes(parts[i].rows, parts[i].columns, *parts[i].ld, size), size * skew);
        if (i < 2)
            fill_matrix(first, g.dtype, parts[i].rows, parts[i].columns, *parts[i].ld, values,
                        random_bits(&verifier->random));
    }
    verify_twin(verifier, &twin);
}

void verify_grouped(Verifier *verifier) {
    uint64_t *random = &verifier->random;
    const bool on_gpu = verifier->info.device >= 0;
    for (int i = 0; i < KINDS * 6 * (on_gpu ? 12 : 2); i++) {
        const SgbProduct kind = trial_of_kind(i, 0, 0, 0, 0).product;
        SgbGroupedProduct g = {sizeof g, .operation = i / KINDS % 3, .dtype = kind.dtype, .tier = kind.tier,
                               .transposed = i / KINDS / 3 % 2};
        g.m = random_size(random, on_gpu ? 10 : 8);
        g.k = random_size(random, on_gpu ? 9 : 6);
        g.n = random_size(random, on_gpu ? 9 : 6);
        g.groups = random_size(random, 3);
        g.out_dtype = random_one_in(random, 2) ? SGB_F32 : g.dtype;
        g.segment =
            g.operation == SGB_BACKWARD_DW && g.out_dtype == SGB_F32 ? 64 * random_between(random, 0, 2) : 0;
        check(verifier, g, random_one_in(random, 2) ? 0 : (int)random_between(random, 1, 2));
    }
}
