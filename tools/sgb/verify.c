// sgb verify
#include "verify.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/parallel.h"
#include "base/sizes.h"
#include "harness/digests.h"

typedef void Check(Verifier *verifier);

static const struct {
    uint32_t family;
    const char *name;
    Check *run;
    bool needs_gpu;
} CHECKS[] = {{SGB_FAMILY_DENSE, "every kernel against the CPU engine", verify_dense_kernels, true},
              {SGB_FAMILY_DENSE, "random shapes and layouts", verify_dense_shapes, false},
              {SGB_FAMILY_DENSE, "repeat runs", verify_dense_repeats, false},
              {SGB_FAMILY_DENSE, "graph replay", verify_dense_graphs, true},
              {SGB_FAMILY_DENSE, "batch invariance", verify_dense_batches, false},
              {SGB_FAMILY_QUANTIZED, "quantisers", verify_quantizers, true},
              {SGB_FAMILY_QUANTIZED, "quantised products", verify_quantized_products, true},
              {SGB_FAMILY_BINARY, "1-bit packing and products", verify_binary, true},
              {SGB_FAMILY_QR, "QR", verify_qr, true},
              {SGB_FAMILY_ROWS, "row operations", verify_rows, true},
              {SGB_FAMILY_ATTENTION, "attention", verify_attention, true},
              {SGB_FAMILY_GROUPED, "grouped products", verify_grouped, false}};

static const struct {
    uint32_t family;
    const char *name;
    int tier;
    Check *run; // NULL for the dense products, whose digests the tests share
} DIGESTS[] = {{SGB_FAMILY_DENSE, "dense", SGB_TIER_SCALAR, NULL},
               {SGB_FAMILY_DENSE, "dense", SGB_TIER_TENSOR, NULL},
               {SGB_FAMILY_QUANTIZED, "quantized", SGB_TIER_SCALAR, digest_quantizers},
               {SGB_FAMILY_QUANTIZED, "quantized", SGB_TIER_TENSOR, digest_quantized_products},
               {SGB_FAMILY_BINARY, "binary", SGB_TIER_SCALAR, digest_binary},
               {SGB_FAMILY_QR, "qr", SGB_TIER_SCALAR, digest_qr},
               {SGB_FAMILY_ROWS, "rows", SGB_TIER_SCALAR, digest_rows},
               {SGB_FAMILY_ATTENTION, "attention", SGB_TIER_SCALAR, digest_scalar_attention},
               {SGB_FAMILY_ATTENTION, "attention", SGB_TIER_TENSOR, digest_tensor_attention}};

static SgbDigest make_digest(Verifier verifier, size_t i, int *failures) {
    if (!DIGESTS[i].run)
        return dense_digest(verifier.engine, verifier.reference, DIGESTS[i].tier, failures);
    SgbHash hash = sgb_hash_start();
    verifier.digest = &hash;
    verifier.failures = 0;
    DIGESTS[i].run(&verifier);
    *failures += verifier.failures;
    return sgb_hash_finish(hash);
}

int run_verify(const Arguments *arguments) {
    const double start = sgb_seconds();
    SgbEngineOptions options = arguments->engine;
    const bool on_gpu = options.device >= 0;
    options.families = options.families ? options.families : family_bits("all");
    SgbEngine *engine = open_engine(&options);
    SgbEngine *reference = open_reference(engine, on_gpu ? NULL : "plain");
    Verifier verifier = {engine, reference, engine_info(engine), options.force, arguments->seed};
    const char *arithmetic = arithmetic_name(verifier.info.arithmetic);
    printf("%s, %s, %s arithmetic, seed %" PRIu64 "\n", verifier.info.name, verifier.info.architecture,
           arithmetic, arguments->seed);

    int failures = 0;
    for (size_t i = 0; i < SGB_COUNT(CHECKS); i++) {
        if ((CHECKS[i].needs_gpu && !on_gpu) || !(CHECKS[i].family & options.families))
            continue;
        fflush(stdout);
        verifier.comparisons = verifier.failures = 0;
        CHECKS[i].run(&verifier);
        clear_progress();
        printf("%-38s %5d compared, %d differ\n", CHECKS[i].name, verifier.comparisons, verifier.failures);
        failures += verifier.failures;
    }
    SgbDigest digests[SGB_COUNT(DIGESTS)];
    for (size_t i = 0; i < SGB_COUNT(DIGESTS); i++)
        if (DIGESTS[i].family & options.families)
            digests[i] = make_digest(verifier, i, &failures);
    printf("%s in %.1f s\n", failures ? "FAILED" : "passed", sgb_seconds() - start);
    for (size_t i = 0; i < SGB_COUNT(DIGESTS); i++)
        if (DIGESTS[i].family & options.families)
            printf("digest %s %s%-6s %s\n", DIGESTS[i].name, DIGESTS[i].tier ? "tensor-" : "scalar ",
                   DIGESTS[i].tier ? arithmetic : "", digests[i].text);
    sgb_engine_destroy(reference);
    sgb_engine_destroy(engine);
    return failures ? EXIT_FAILURE : EXIT_SUCCESS;
}
