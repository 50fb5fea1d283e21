// The digests that users pin. Each comes from a fixed list of problems, which must never change:
// a new operation family adds a digest of its own.
#ifndef SGB_HARNESS_DIGESTS_H
#define SGB_HARNESS_DIGESTS_H

#include "harness/trial.h"

// With a `reference`, every result is also compared with it, and *failures counts those that differ.
SgbDigest dense_digest(const SgbEngine *engine, const SgbEngine *reference, int tier, int *failures);

#endif
