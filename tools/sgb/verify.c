// sgb verify
#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "cli.h"
#include "harness/compare.h"
#include "runtime/engine.h"

typedef struct {
    bool exists;
    SgbHash hash;
} Digest;

enum { TIERS = SGB_TIER_TENSOR + 1 };
static const uint32_t MATRIX_OPS =
    SGB_FAMILY_DENSE | SGB_FAMILY_QUANTIZED | SGB_FAMILY_BINARY | SGB_FAMILY_QR | SGB_FAMILY_GROUPED;

typedef struct {
    Digest digests[SGB_OP_COUNT][TIERS];
    Score total;
    int kernels, reached;
} Results;

static void show_row(const char *name, int done, int total) {
    show_progress("verifying", name, done, total);
}

static void print_score(const char *op, const char *name, const Score *score) {
    clear_progress();
    printf("%-10s %-32s %6d compared, %d differ, %d skipped\n", op, name, score->compared, score->differ,
           all_skipped(score));
    fflush(stdout);
}

// Gives how many of its kernels ran. `digests` are by tier.
static int verify_op(const Comparison *comparison, const Table *table, Digest *digests, Score *total) {
    Score digested = {0};
    int reached = 0;
    for (const Row *row = table->rows; row->name; row++) {
        if (row->use == DIGESTED) {
            Digest *digest = &digests[row->tier];
            *digest = digest->exists ? *digest : (Digest){true, sgb_hash_start()};
            add_score(&digested, compare_row(comparison, table, row, &digest->hash));
        } else if (row->use != TIMED) {
            const Score score = compare_row(comparison, table, row, NULL);
            print_score(table->op->name, row->name, &score);
            add_score(total, score);
        }
    }
    print_score(table->op->name, "the digests' cases", &digested);
    add_score(total, digested);
    add_score(total, count_unreached(comparison, table));
    for (int i = 0; i < table->kernel_count; i++)
        reached += table->reached[i];
    return reached;
}

// Of the ops in `families`, those that have specialised kernels there.
static uint32_t specialized_ops(const SgbEngine *engine, uint32_t families) {
    SgbDevice device = engine->context.device;
    uint32_t found = 0;
    device.specialized = true;
    for (int op = 0; op < SGB_OP_COUNT; op++) {
        Table table = table_open(op, &device, 0);
        found |= table.kernel_count ? 1U << op : 0;
        table_close(&table);
    }
    return found & families;
}

static void verify_ops(const Comparison *comparison, uint32_t families, uint64_t seed, Results *results) {
    for (int op = 0; op < SGB_OP_COUNT; op++) {
        if (!(families >> op & 1))
            continue;
        Table table = comparison_table(comparison, op, seed);
        results->reached += verify_op(comparison, &table, results->digests[op], &results->total);
        results->kernels += table.kernel_count;
        table_close(&table);
    }
}

// Their results equal the CPU's too, so they add no digests.
static void verify_specialized(Comparison comparison, SgbEngineOptions options, uint64_t seed,
                               Results *results) {
    options.families = specialized_ops(comparison.engine, options.families);
    options.flags |= SGB_ENGINE_SPECIALIZED;
    if (!options.families)
        return;
    SgbEngine *engine = open_engine(&options);
    Results own = {.total = results->total};
    comparison.engine = engine;
    printf("The specialised kernels, which Python uses:\n");
    verify_ops(&comparison, options.families, seed, &own);
    results->total = own.total;
    results->kernels += own.kernels;
    results->reached += own.reached;
    sgb_engine_destroy(engine);
}

// Users pin whole lines, so each keeps the first word that it was released with.
static void print_digests(const Results *results, const char *title, uint32_t families,
                          const SgbEngineInfo *info) {
    for (int op = 0; op < SGB_OP_COUNT; op++)
        for (int tier = SGB_TIER_SCALAR; tier < TIERS; tier++) {
            const Digest *digest = &results->digests[op][tier];
            const char *arithmetic =
                sgb_arithmetic_name(1U << op == SGB_FAMILY_FP8 ? info->fp8_arithmetic : info->arithmetic);
            if (digest->exists && families >> op & 1)
                printf("%s %s %s%-6s %s\n", title, sgb_ops[op]->name, tier ? "tensor-" : "scalar ",
                       tier ? arithmetic : "", sgb_hash_finish(digest->hash).text);
        }
}

int run_verify(const Arguments *arguments) {
    const double start = sgb_seconds();
    SgbEngineOptions options = arguments->engine;
    const bool on_gpu = options.device >= 0;
    options.families = options.families ? options.families : SGB_ALL_FAMILIES;
    options.architecture = arguments->arch;
    SgbEngine *engine = open_engine(&options);
    SgbEngine *reference = open_reference(engine, on_gpu ? NULL : "plain");
    const Comparison comparison = {engine, reference, options.force && *options.force ? options.force : NULL,
                                   show_row};
    const SgbEngineInfo info = engine_info(engine);
    printf("%s, %s, %s arithmetic, seed %" PRIu64 "\n", info.name, info.architecture,
           sgb_arithmetic_name(info.arithmetic), arguments->seed);

    Results results = {0};
    const Score *total = &results.total;
    verify_ops(&comparison, options.families, arguments->seed, &results);
    if (on_gpu)
        verify_specialized(comparison, options, arguments->seed, &results);
    if (on_gpu)
        printf("%d of %d kernels ran\n", results.reached, results.kernels);
    for (int i = 0; i < SKIPS; i++)
        if (total->skipped[i])
            printf("%d skipped because %s\n", total->skipped[i], SKIP_REASONS[i]);
    printf("%s in %.1f s\n", total->differ ? "FAILED" : "passed", sgb_seconds() - start);
    print_digests(&results, "digest", MATRIX_OPS, &info);
    print_digests(&results, "contract-2", ~MATRIX_OPS, &info);
    sgb_engine_destroy(reference);
    sgb_engine_destroy(engine);
    return total->differ ? EXIT_FAILURE : EXIT_SUCCESS;
}
