// The steps that the checks of sgb verify share.
#include <stdio.h>

#include "verify.h"

bool verify_twin(Verifier *verifier, Twin *twin) {
    const int32_t status = twin_run(twin, verifier->engine, TWIN_PLANNED);
    if (status != SGB_ERR_UNCOVERED || verifier->digest) {
        must(status);
        twin_expect(twin, verifier->reference);
        record(verifier, twin_matches(twin));
        if (verifier->digest)
            twin_hash(twin, verifier->digest);
    }
    for (TwinWay way = TWIN_CRAMPED; status == SGB_OK && verifier->info.device >= 0 && way <= TWIN_REPLAYED;
         way++) {
        if (way == TWIN_REPLAYED ? verifier->comparisons % 8 : !twin->info.workspace_bytes)
            continue;
        const int32_t again = twin_run(twin, verifier->engine, way);
        if (again == SGB_OK)
            record(verifier, twin_matches(twin));
        else if (!strstr(sgb_last_error(), "workspace") && !strstr(sgb_last_error(), "being captured"))
            must(again);
    }
    twin_free(twin);
    return status == SGB_OK;
}

void require_reached(Verifier *verifier, const SgbKernelInfo *kernel, bool reached) {
    if (!reached) {
        fprintf(stderr, "\nno problem reached %s\n", kernel->name);
        record(verifier, false);
    }
}

int64_t around(int tile, int which, uint64_t *random) {
    const int64_t sizes[] = {1,        tile - 1,          tile,
                             tile + 1, 2 * (int64_t)tile, random_between(random, 2, 3 * (int64_t)tile)};
    return sizes[which % 6];
}

int64_t random_size(uint64_t *random, int bits) {
    return random_between(random, 0, INT64_C(1) << random_between(random, 2, bits));
}

Values random_values(uint64_t *random) {
    return random_one_in(random, 2) ? VALUES_ORDINARY : (Values)random_between(random, 0, VALUES_KINDS - 1);
}
