/* sgemm-bi: matrix products whose bits never change.
 *
 * docs/contract.md states the bits, and docs/c-interface.md shows the calls in use. */
#ifndef SGEMM_BI_H
#define SGEMM_BI_H

#include "sgemm_bi/accumulate.h"
#include "sgemm_bi/adam.h"
#include "sgemm_bi/attention.h"
#include "sgemm_bi/binary.h"
#include "sgemm_bi/checksum.h"
#include "sgemm_bi/convolution.h"
#include "sgemm_bi/copy.h"
#include "sgemm_bi/core.h"
#include "sgemm_bi/decoding.h"
#include "sgemm_bi/delta.h"
#include "sgemm_bi/dense.h"
#include "sgemm_bi/elementwise.h"
#include "sgemm_bi/engine.h"
#include "sgemm_bi/entropy.h"
#include "sgemm_bi/fp8.h"
#include "sgemm_bi/fused_rows.h"
#include "sgemm_bi/gated.h"
#include "sgemm_bi/gated_norm.h"
#include "sgemm_bi/gather.h"
#include "sgemm_bi/grouped.h"
#include "sgemm_bi/kernels.h"
#include "sgemm_bi/plan.h"
#include "sgemm_bi/qr.h"
#include "sgemm_bi/quantized.h"
#include "sgemm_bi/random.h"
#include "sgemm_bi/recurrent.h"
#include "sgemm_bi/rope.h"
#include "sgemm_bi/rows.h"
#include "sgemm_bi/scan.h"
#include "sgemm_bi/scatter.h"
#include "sgemm_bi/short_conv.h"
#include "sgemm_bi/solve.h"
#include "sgemm_bi/tokens.h"
#include "sgemm_bi/wide.h"

#endif
