// Spoils the descriptors of the tables' cases, as some bytes direct. The fuzzer and a seeded test share it.
#ifndef SGB_TESTS_MUTATION_H
#define SGB_TESTS_MUTATION_H

#include "support/step_rules.h"

// Picks a GPU, a case, changes to its fields, a variant to force and a workspace, and examines the plan.
Verdict examine_mutation(const uint8_t *data, size_t size);

#endif
