// sgb verify
#include "verify.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/parallel.h"
#include "base/sizes.h"
#include "harness/digests.h"

static const struct {
    const char *name;
    void (*run)(Verifier *verifier);
    bool needs_gpu;
} CHECKS[] = {{"every kernel against the CPU engine", verify_dense_kernels, true},
              {"random shapes and layouts", verify_dense_shapes, false},
              {"repeat runs", verify_dense_repeats, false},
              {"graph replay", verify_dense_graphs, true},
              {"batch invariance", verify_dense_batches, false}};

int run_verify(const Arguments *arguments) {
    const double start = sgb_seconds();
    const bool on_gpu = arguments->engine.device >= 0;
    SgbEngine *engine = open_engine(&arguments->engine);
    SgbEngine *reference = open_reference(engine, on_gpu ? NULL : "plain");
    Verifier verifier = {engine, reference, engine_info(engine), arguments->engine.force, arguments->seed,
                         0,      0};
    printf("%s, %s, %s arithmetic, seed %" PRIu64 "\n", verifier.info.name, verifier.info.architecture,
           arithmetic_name(verifier.info.arithmetic), arguments->seed);

    int failures = 0;
    for (size_t i = 0; i < SGB_COUNT(CHECKS); i++) {
        if (CHECKS[i].needs_gpu && !on_gpu)
            continue;
        fflush(stdout);
        verifier.comparisons = verifier.failures = 0;
        CHECKS[i].run(&verifier);
        clear_progress();
        printf("%-38s %5d compared, %d differ\n", CHECKS[i].name, verifier.comparisons, verifier.failures);
        failures += verifier.failures;
    }
    const SgbDigest scalar = dense_digest(engine, reference, SGB_TIER_SCALAR, &failures);
    const SgbDigest tensor = dense_digest(engine, reference, SGB_TIER_TENSOR, &failures);
    printf("%s in %.1f s\n", failures ? "FAILED" : "passed", sgb_seconds() - start);
    printf("digest dense scalar        %s\n", scalar.text);
    printf("digest dense tensor-%s %s\n", arithmetic_name(verifier.info.arithmetic), tensor.text);
    sgb_engine_destroy(reference);
    sgb_engine_destroy(engine);
    return failures ? EXIT_FAILURE : EXIT_SUCCESS;
}
