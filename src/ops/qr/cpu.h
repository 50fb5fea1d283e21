// The CPU engine's QR.
#ifndef SGB_CPU_QR_H
#define SGB_CPU_QR_H

#include "cpu/cpu.h"
#include "ops/qr/qr.h"

// Their context is an SgbCpu. Both are qr.c, compiled for one type.
SgbQrVisit sgb_cpu_qr_f32, sgb_cpu_qr_f64;

#endif
