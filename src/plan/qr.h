// The planner of the QR operations.
#ifndef SGB_PLAN_QR_H
#define SGB_PLAN_QR_H

#include "base/qr.h"
#include "plan/steps.h"

extern const SgbFamily sgb_qr_family;

// It takes an SgbQrProblem.
void sgb_plan_qr(SgbSink *sink, const void *problem);

#endif
