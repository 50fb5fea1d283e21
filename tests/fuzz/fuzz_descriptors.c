// Any descriptor of any operation is either refused with a message, or planned within the planner's rules.
#include <stdio.h>
#include <stdlib.h>

#include "support/mutation.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const Verdict verdict = examine_mutation(data, size);
    if (verdict.broken) {
        fprintf(stderr, "%s\n", verdict.broken);
        abort();
    }
    return 0;
}
