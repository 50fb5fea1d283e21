// The benchmark's cases.
#ifndef SGB_TOOL_SUITES_H
#define SGB_TOOL_SUITES_H

#include "cli.h"

typedef struct {
    const char *suite;
    int op; // SGB_FORWARD and so on
    int dtype, tier;
    int64_t m, k, n;   // the layer's
    bool nk;           // the forward product's weights are stored as [N,K]
    const char *force; // a kernel family
    bool host_time;    // time the call on the host, not its kernels
    uint32_t family;   // its SGB_FAMILY_ bit, or 0 for a dense product
    int format;        // of quantised weights
} Case;

typedef struct {
    Case *at;
    int count;
} Cases;

// Those that the command line asks for. Free cases.at.
Cases list_cases(const Arguments *arguments);

const char *op_name(const Case *of);

#endif
