// Prints each file of kernels with the macros of its first kernel on Hopper, as compiler options, for
// linters.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "harness/must.h"
#include "runtime/registry.h"

int main(void) {
    const SgbDevice hopper = sgb_typical_device(90);
    SgbKernelSpec *specs = NULL;
    int count = 0;
    must(sgb_list_kernels(SGB_ALL_FAMILIES, &hopper, &specs, &count));
    for (int i = 0; i < count; i++) {
        int first = 0;
        while (strcmp(specs[first].file, specs[i].file) != 0)
            first++;
        if (first < i)
            continue;
        printf("%s -DSGB_KERNEL=kernel", specs[i].file);
        char name[64], value[16];
        for (const char *line = specs[i].defines; sscanf(line, "#define %63s %15s", name, value) == 2;
             line = strchr(line, '\n') + 1)
            printf(*value == '-' ? " -D%s=(%s)" : " -D%s=%s", name, value);
        printf("\n");
    }
    free(specs);
    return EXIT_SUCCESS;
}
