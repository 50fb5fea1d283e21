// The delta op's arithmetic, apart from its products. The host and the device both compile this file.
#ifndef SGB_KERNELS_DELTA_FORMULAS_H
#define SGB_KERNELS_DELTA_FORMULAS_H

#include "delta/args.h"
#include "elementwise/table.h"

#define SGB_LEAST_STEP (-128.0F) // of G. Any decay from there down is 0.

// Of one token and head.
typedef struct {
    float g, beta;
    float step;           // of G
    float rate, dt_slope; // for raw gates: exp(a_log), and the derivative of dt
} SgbGates;

SGB_INLINE SgbGates sgb_gates(const SgbDeltaArgs *args, int token, int head) {
    SgbGates gates = {sgb_load(args->g.type, sgb_address(&args->g, 0, token, head)),
                      args->beta.base ? sgb_load(args->beta.type, sgb_address(&args->beta, 0, token, head))
                                      : 0.0F};
    if (args->a_log) {
        const uint64_t at = (uint64_t)head * (uint64_t)sgb_type_size(args->parameter_type);
        const float a = gates.g + sgb_load(args->parameter_type, args->dt_bias + at), whole = sgb_softplus(a);
        const float dt = whole < args->least_dt  ? args->least_dt
                         : whole > args->most_dt ? args->most_dt
                                                 : whole;
        gates.rate = sgb_full_exp(sgb_load(args->parameter_type, args->a_log + at));
        gates.dt_slope = dt == whole ? sgb_sigmoid(a) : 0.0F;
        gates.g = -gates.rate * dt;
        gates.beta = args->is_delta ? sgb_sigmoid(gates.beta) : dt;
    }
    gates.step = sgb_at_least(gates.g * 0x1.715476p0F, SGB_LEAST_STEP);
    return gates;
}

// Of any row of a chunk. The steps of the old rows add up to the last one's G.
SGB_INLINE SgbGates sgb_row_gates(const SgbDeltaArgs *args, SgbChunk chunk, int head, int i) {
    SgbGates gates = {0.0F};
    if (i >= chunk.first)
        return i < chunk.end ? sgb_gates(args, chunk.token + i, head) : gates;
    const uint64_t own = sgb_head_state(args, chunk.state, head) + 4 * (uint64_t)i;
    gates.step = sgb_load(SGB_TYPE_F32, own + (uint64_t)args->layout.logs);
    gates.beta = sgb_load(SGB_TYPE_F32, own + (uint64_t)args->layout.betas);
    return gates;
}

// G[i], from the `step` of each row's gates.
SGB_INLINE float sgb_running_log(const float *steps, int first, int i) {
    float sum = 0.0F;
    for (int j = i < first ? i : first ? first - 1 : 0; j <= i; j++)
        sum += steps[j];
    return sum;
}

SGB_INLINE void sgb_set_factors(SgbFactors *factors, SgbChunk chunk, int i, const float *logs, float beta) {
    factors->decays[i] = i < chunk.first ? 0.0F : sgb_exp2(logs[i]);
    factors->tails[i] = chunk.end == SGB_SIDE ? sgb_exp2(logs[SGB_SIDE - 1] - logs[i]) : 0.0F;
    factors->betas[i] = i < chunk.first ? 1.0F : beta;
    factors->logs[i] = logs[i];
}

// A chunk that is not full leaves the state as it is.
SGB_INLINE float sgb_state_decay(const SgbFactors *factors) {
    const float whole = factors->decays[SGB_SIDE - 1]; // first, since a branch would stall wgmma
    return factors->tails[SGB_SIDE - 1] == 0.0F ? 1.0F : whole;
}

// T[i][c] leaves out the terms before this one, which are zeros.
SGB_INLINE int sgb_first_term(int column) {
    return column & 32;
}

SGB_INLINE float sgb_residual(float beta, float value, float decay, float recalled) {
    return beta * fmaf(-decay, recalled, value);
}

// A zero is +0 and an infinity is NaN, so that terms of zero cannot show.
SGB_INLINE float sgb_scaled_result(float sum, float scale) {
    return fmaf(sum, scale, sum - sum); // NOLINT(misc-redundant-expression)
}

// A chunk's dot products along its rows, which give the gradients of its gates. Most are by the atoms of a
// key.
typedef struct {
    float logs[SGB_MOST_ATOMS][SGB_SIDE];      // dG, apart from the next two
    float tails[SGB_MOST_ATOMS][SGB_SIDE];     // k (u dS)
    float states[SGB_MOST_ATOMS][SGB_SIDE];    // S dS, by a value's place in its slice
    float recalled[SGB_MOST_ATOMS][SGB_SIDE];  // k (dr S)
    float pairs[SGB_MOST_ATOMS / 2][SGB_SIDE]; // (dA D) (k k), by two atoms
    float values[SGB_SIDE];                    // dr v
    // dout u. It would cancel in dG, and drown a strong decay's terms, so dq and dk get it last.
    float diagonal[SGB_SIDE];
} SgbGateSums;

SGB_INLINE float sgb_total_of(const float *by_atom, int atoms, int i) {
    float total = by_atom[i];
    for (int atom = 1; atom < atoms; atom++)
        total += by_atom[atom * SGB_SIDE + i];
    return total;
}

// Leaves row i's totals in the first atom's place.
SGB_INLINE void sgb_total_row(const SgbDeltaArgs *args, SgbGateSums *sums, const SgbFactors *factors, int i) {
    const int atoms = sgb_atoms_in(args->key_dim);
    sums->logs[0][i] = sgb_total_of((const float *)sums->logs, atoms, i);
    sums->tails[0][i] = sgb_total_of((const float *)sums->tails, atoms, i) * factors->tails[i];
    sums->states[0][i] = sgb_total_of((const float *)sums->states, atoms, i);
    if (args->is_delta)
        sums->values[i] = fmaf(-factors->decays[i], sgb_total_of((const float *)sums->recalled, atoms, i),
                               sums->values[i]) +
                          sgb_total_of((const float *)sums->pairs, (atoms + 1) / 2, i);
}

// Once every row has its totals.
SGB_INLINE void sgb_store_gate_gradients(const SgbDeltaArgs *args, const SgbGateSums *sums,
                                         const SgbFactors *factors, SgbGates gates, int token, int head,
                                         int i) {
    float rows = 0.0F, state = 0.0F;
    SGB_UNROLL
    for (int j = 0; j < SGB_SIDE; j++) {
        const float earlier = sums->tails[0][j], later = sums->logs[0][j];
        rows += j < i ? earlier : later;
        state += sums->states[0][j];
    }
    const int is_total = gates.step == SGB_LEAST_STEP;
    const uint64_t at = 4 * (uint64_t)((int64_t)token * args->heads + head);
    float dg = is_total ? 0.0F : fmaf(sgb_state_decay(factors), state, rows), dbeta = sums->values[i];
    if (args->a_log) {
        sgb_store(SGB_TYPE_F32, args->da_log + at,
                  sgb_scaled_result(is_total ? 0.0F : dg * gates.g, args->scale));
        dg = fmaf(-gates.rate, dg, args->is_delta ? 0.0F : dbeta) * gates.dt_slope;
        dbeta *= gates.beta * (1.0F - gates.beta);
    }
    sgb_store(SGB_TYPE_F32, args->dg + at, sgb_scaled_result(dg, args->scale));
    if (args->beta.base)
        sgb_store(SGB_TYPE_F32, args->dbeta + at, sgb_scaled_result(dbeta, args->scale));
}

#endif
