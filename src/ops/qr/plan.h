// The planner of the QR operations.
#ifndef SGB_PLAN_QR_H
#define SGB_PLAN_QR_H

#include "ops/qr/qr.h"
#include "runtime/steps.h"

extern const SgbFamily sgb_qr_family;

// It takes an SgbQrProblem.
void sgb_plan_qr(SgbSink *sink, const void *problem);

#endif
