// What the files of the qr op share. A problem has passed validation, and both the planner and the CPU take
// it.
#ifndef SGB_OPS_QR_QR_H
#define SGB_OPS_QR_QR_H

#include "qr/args.h"
#include "runtime/operation.h"

// It factors if there is neither a C nor an R. From the right, C is seen transposed.
typedef struct {
    SgbQrArgs whole; // `triangular` makes its C the Q to be formed
    SgbView r;
    int32_t width; // of the packed form
    bool doubles;
} SgbQrProblem;

// False stops the walk.
typedef bool SgbQrVisit(void *context, SgbQrStage stage, const SgbQrArgs *args);

void sgb_qr_stages(const SgbQrProblem *problem, SgbQrVisit *visit, void *context);

// Their context is an SgbCpu. Both are cpu.c, compiled for one type.
SgbQrVisit sgb_cpu_qr_f32, sgb_cpu_qr_f64;

extern const SgbKernelTable sgb_qr_kernels;

int32_t sgb_choose_qr(SgbPlanner *planner, const void *problem, void *choice);
void sgb_emit_qr(SgbSink *sink, const void *problem, const void *choice);

#endif
