// A QR operation that has passed validation, and its stages, which the planner and the CPU engine share.
#ifndef SGB_BASE_QR_H
#define SGB_BASE_QR_H

#include "base/sizes.h"
#include "qr/args.h"

// It factors if there is neither a C nor an R. From the right, C is seen transposed.
typedef struct {
    SgbQrArgs whole; // `triangular` makes its C the Q to be formed
    SgbView r;
    int32_t width; // of the packed form
    bool doubles;
} SgbQrProblem;

typedef void SgbQrVisit(void *context, SgbQrStage stage, const SgbQrArgs *args);

void sgb_qr_stages(const SgbQrProblem *problem, SgbQrVisit *visit, void *context);

#endif
