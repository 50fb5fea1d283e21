// The order of the delta op's forward pass, as a team runs it. docs/ops/delta.md has the same in formulas.
#ifndef SGB_KERNELS_DELTA_FORWARD_H
#define SGB_KERNELS_DELTA_FORWARD_H

#include "delta/team.h"

// A forward pass leaves out the rows past the end, which are zeros.
SGB_INLINE int sgb_rows_in(const SgbDeltaArgs *args, SgbChunk chunk) {
    return args->dout.base ? SGB_SIDE : chunk.end;
}

// T, the inverse of I + A, by forward substitution.
SGB_INLINE void sgb_invert(float *t, const float *a, int rows) {
    SGB_SYNC();
    for (int i = 0; i < rows; i++) {
        float *own = t + i * SGB_SIDE;
#ifdef __CUDACC_RTC__
        SGB_EACH(c, SGB_SIDE) {
            float sum = i == c ? 1.0F : 0.0F;
            for (int j = sgb_first_term(c); j < i; j++)
                sum = fmaf(-a[i * SGB_SIDE + j], t[j * SGB_SIDE + c], sum);
            own[c] = c <= i ? sum : 0.0F;
        }
#else // the same, with the loop over the columns inside, where it can be vectorised
        SGB_EACH(c, SGB_SIDE) own[c] = i == c ? 1.0F : 0.0F;
        for (int j = 0; j < i; j++)
            SGB_EACH(c, sgb_first_term(j) + 32)
        own[c] = fmaf(-a[i * SGB_SIDE + j], t[j * SGB_SIDE + c], own[c]);
        SGB_EACH(c, SGB_SIDE) own[c] = c <= i ? own[c] : 0.0F;
#endif
    }
    SGB_SYNC();
}

// What a chunk needs that does not depend on the state. When leaving, it writes that to the state instead.
SGB_INLINE void sgb_prepare_chunk(SgbTeam team, SgbChunk chunk, int head) {
    const SgbDeltaArgs *args = team.args;
    const int dim = args->key_dim, type = args->type, size = sgb_type_size(type),
              rows = sgb_rows_in(args, chunk);
    float *k = sgb_take(&team, SGB_SIDE * dim), *q = sgb_take(&team, SGB_SIDE * dim);
    float *a = sgb_take(&team, SGB_SQUARE), *p = sgb_take(&team, SGB_SQUARE),
          *t = sgb_take(&team, SGB_SQUARE);
    float *steps = sgb_take(&team, SGB_SIDE), *logs = sgb_take(&team, SGB_SIDE),
          *betas = sgb_take(&team, SGB_SIDE);
    SGB_EACH(i, SGB_SIDE) {
        const SgbGates gates = sgb_row_gates(args, chunk, head, i);
        steps[i] = gates.step, betas[i] = gates.beta;
    }
    sgb_load_rows(k, dim, sgb_key_rows(args, chunk, head), type, rows, 0, dim);
    SGB_SYNC();
    SGB_EACH(i, SGB_SIDE) logs[i] = sgb_running_log(steps, chunk.first, i);
    SGB_SYNC();
    if (args->is_delta) {
        sgb_multiply(team, a, SGB_SIDE, sgb_as_it_lies(k, dim), sgb_flipped(k, dim), rows, rows, dim,
                     SGB_AFRESH);
        SGB_EACH_CELL(i, j, rows, i)
        a[i * SGB_SIDE + j] = a[i * SGB_SIDE + j] * sgb_exp2(logs[i] - logs[j]) * betas[i];
        sgb_invert(t, a, rows);
    }
    if (args->phase == SGB_LEAVING) {
        const SgbStateLayout *at = &args->layout;
        sgb_store_rows(k, dim, sgb_open_rows(args, chunk, head, at->k, dim * size), type, rows, 0, dim);
        sgb_store_rows(logs, 1, sgb_open_rows(args, chunk, head, at->logs, 4), SGB_TYPE_F32, rows, 0, 1);
        sgb_store_rows(betas, 1, sgb_open_rows(args, chunk, head, at->betas, 4), SGB_TYPE_F32, rows, 0, 1);
        if (args->is_delta)
            sgb_store_rows(t, SGB_SIDE, sgb_open_rows(args, chunk, head, at->t, 4 * SGB_SIDE), SGB_TYPE_F32,
                           rows, 0, SGB_SIDE);
        return;
    }
    const uint64_t factors = sgb_prepared_at(args, chunk.tile, head), squares = factors + sizeof(SgbFactors);
    SGB_EACH(i, SGB_SIDE) sgb_set_factors((SgbFactors *)sgb_pointer(factors), chunk, i, logs, betas[i]);
    sgb_load_rows(q, dim, sgb_chunk_rows(&args->q, chunk, head / args->group, 0), type, rows, 0, dim);
    sgb_multiply(team, p, SGB_SIDE, sgb_as_it_lies(q, dim), sgb_flipped(k, dim), rows, rows, dim, SGB_AFRESH);
    SGB_EACH_CELL(i, j, rows, rows)
    p[i * SGB_SIDE + j] = j <= i ? p[i * SGB_SIDE + j] * sgb_exp2(logs[i] - logs[j]) : 0.0F;
    for (int which = 0; which <= args->is_delta; which++)
        sgb_store_rows(which ? t : p, SGB_SIDE,
                       sgb_dense_rows(squares + (uint64_t)(which * sgb_square_bytes(args)), SGB_SIDE * size),
                       type, rows, 0, rows);
}

// A scan takes one slice of one head through a sequence's chunks. These are its matrices.
typedef struct {
    int head, slice, width;
    float *state, *rounded;     // [width][key_dim]
    float *k, *q;               // [SGB_SIDE][key_dim]
    float *p, *t, *v, *u, *out; // squares
} SgbScan;

SGB_INLINE SgbScan sgb_start_scan(SgbTeam team, int head, int slice) {
    const int keys = SGB_SIDE * team.args->key_dim;
    float *wide = sgb_take(&team, 4 * keys), *squares = team.room;
    const SgbScan scan = {head,
                          slice,
                          sgb_width_of(team.args->value_dim, slice),
                          wide,
                          wide + keys,
                          wide + 2 * keys,
                          wide + 3 * keys,
                          squares,
                          squares + SGB_SQUARE,
                          squares + 2 * SGB_SQUARE,
                          squares + 3 * SGB_SQUARE,
                          squares + 4 * SGB_SQUARE};
    return scan;
}

// Loads what both directions read, and rounds the state before it decays it.
SGB_INLINE const SgbFactors *sgb_enter_chunk(const SgbDeltaArgs *args, const SgbScan *s, SgbChunk chunk) {
    const int dim = args->key_dim, type = args->type, rows = sgb_rows_in(args, chunk);
    const uint64_t prepared = sgb_prepared_at(args, chunk.tile, s->head),
                   squares = prepared + sizeof(SgbFactors);
    const SgbFactors *factors = (const SgbFactors *)sgb_pointer(prepared);
    const float decay = sgb_state_decay(factors);
    sgb_load_rows(s->k, dim, sgb_key_rows(args, chunk, s->head), type, rows, 0, dim);
    sgb_load_rows(s->q, dim, sgb_chunk_rows(&args->q, chunk, s->head / args->group, 0), type, rows, 0, dim);
    for (int which = 0; which <= args->is_delta; which++)
        sgb_load_rows(which ? s->t : s->p, SGB_SIDE,
                      sgb_dense_rows(squares + (uint64_t)(which * sgb_square_bytes(args)),
                                     SGB_SIDE * sgb_type_size(type)),
                      type, rows, 0, rows);
    SGB_EACH_CELL(v, c, s->width, dim) {
        s->rounded[v * dim + c] = sgb_rounded_to(type, s->state[v * dim + c]);
        s->state[v * dim + c] *= decay;
    }
    return factors;
}

// For the gradients of q, k and the gates.
SGB_INLINE void sgb_save_chunk(const SgbDeltaArgs *args, const SgbScan *s, SgbChunk chunk, int reverse) {
    const uint64_t to = sgb_saved_at(args, chunk.tile, s->head, s->slice, reverse);
    const int dim = args->key_dim, size = sgb_type_size(args->type);
    sgb_store_rows(s->u, SGB_SIDE, sgb_dense_rows(to, SGB_SIDE * size), args->type, SGB_SIDE, 0, s->width);
    sgb_store_rows(s->rounded, dim, sgb_dense_rows(to + (uint64_t)sgb_square_bytes(args), dim * size),
                   args->type, s->width, 0, dim);
}

SGB_INLINE void sgb_scan_chunk(SgbTeam team, const SgbScan *s, SgbChunk chunk, int updates) {
    const SgbDeltaArgs *args = team.args;
    const int dim = args->key_dim, type = args->type, rows = sgb_rows_in(args, chunk), width = s->width,
              first = s->slice * SGB_SIDE;
    const SgbFactors *f = sgb_enter_chunk(args, s, chunk);
    const SgbOperand state = sgb_flipped(s->rounded, dim), u = sgb_as_it_lies(s->u, SGB_SIDE);
    sgb_load_rows(s->v, SGB_SIDE, sgb_value_rows(args, chunk, s->head), type, rows, first, width);
    if (args->is_delta) {
        sgb_multiply(team, s->u, SGB_SIDE, sgb_as_it_lies(s->k, dim), state, rows, width, dim, SGB_AFRESH);
        SGB_EACH_CELL(i, j, rows, width) {
            const int at = i * SGB_SIDE + j;
            s->v[at] = sgb_rounded_to(type, sgb_residual(f->betas[i], s->v[at], f->decays[i], s->u[at]));
        }
        sgb_multiply(team, s->u, SGB_SIDE, sgb_as_it_lies(s->t, SGB_SIDE), sgb_as_it_lies(s->v, SGB_SIDE),
                     rows, width, rows, SGB_AFRESH);
    }
    SGB_EACH_CELL(i, j, rows, width) {
        const int at = i * SGB_SIDE + j;
        s->u[at] = sgb_rounded_to(type, args->is_delta ? s->u[at] : f->betas[i] * s->v[at]);
    }
    if (args->dout.base) {
        sgb_save_chunk(args, s, chunk, 0);
    } else {
        sgb_multiply(team, s->out, SGB_SIDE, sgb_as_it_lies(s->q, dim), state, rows, width, dim, SGB_AFRESH);
        SGB_EACH_CELL(i, j, rows, width) s->out[i * SGB_SIDE + j] *= f->decays[i];
        sgb_multiply(team, s->out, SGB_SIDE, sgb_as_it_lies(s->p, SGB_SIDE), u, rows, width, rows,
                     SGB_CONTINUED);
        SGB_EACH_CELL(i, j, rows, width)
        s->out[i * SGB_SIDE + j] = sgb_scaled_result(s->out[i * SGB_SIDE + j], args->scale);
        sgb_store_rows(s->out, SGB_SIDE, sgb_chunk_rows(&args->out, chunk, s->head, 0), type, rows, first,
                       width);
    }
    for (int which = 0; chunk.state && chunk.end < SGB_SIDE && which <= args->is_delta; which++)
        sgb_store_rows(
            which ? s->v : s->u, SGB_SIDE,
            sgb_open_rows(args, chunk, s->head, which ? args->layout.r : args->layout.u, (int)args->v.column),
            type, rows, first, width);
    if (!updates)
        return;
    SGB_EACH_CELL(i, j, rows, width)
    s->u[i * SGB_SIDE + j] = sgb_rounded_to(type, s->u[i * SGB_SIDE + j] * f->tails[i]);
    sgb_multiply(team, s->state, dim, sgb_flipped(s->u, SGB_SIDE), sgb_as_it_lies(s->k, dim), width, dim,
                 rows, SGB_CONTINUED);
}

SGB_INLINE void sgb_scan_forward(SgbTeam team, int sequence, int head, int slice) {
    const SgbDeltaArgs *args = team.args;
    const SgbSpan span = sgb_span(&args->sequences, sequence);
    const SgbScan s = sgb_start_scan(team, head, slice);
    const int dim = args->key_dim, count = sgb_count_chunks(args, span), atoms = sgb_atoms_in(dim);
    const int stores = count && span.state && sgb_closes_a_chunk(span);
    const uint64_t own = sgb_head_state(args, span.state, head);
    const SgbChunkRows stored = sgb_dense_rows(own + (uint64_t)(4 * slice * SGB_SIDE * dim), 4 * dim);
    SgbChunkRows given = stored;
    given.end = span.position < SGB_SIDE ? 0 : SGB_SIDE;
    sgb_load_rows(s.state, dim, given, SGB_TYPE_F32, s.width, 0, dim);
    for (int index = 0; index < count; index++)
        sgb_scan_chunk(team, &s, sgb_chunk(span, sgb_first_tile(args, sequence), index),
                       index + 1 < count || stores);
    if (!stores)
        return;
    sgb_store_rows(s.state, dim, stored, SGB_TYPE_F32, s.width, 0, dim);
    SGB_EACH_CELL(v, c, args->type == SGB_TYPE_F32 ? 0 : SGB_SIDE, atoms * SGB_SIDE)
    sgb_store(args->type,
              own + (uint64_t)(args->layout.rounded + sgb_rounded_offset(atoms, slice * SGB_SIDE + v, c)),
              v < s.width && c < dim ? s.state[v * dim + c] : 0.0F);
}

#endif
