// The order of the delta op's backward pass, as a team runs it. It leaves the scale to the last step.
#ifndef SGB_KERNELS_DELTA_BACKWARD_H
#define SGB_KERNELS_DELTA_BACKWARD_H

#include "delta/forward.h"

// The scan's `state` is the gradient of the state at the chunk's end, and becomes that at its start.
SGB_INLINE void sgb_scan_chunk_back(SgbTeam team, const SgbScan *s, SgbChunk chunk) {
    const SgbDeltaArgs *args = team.args;
    const int dim = args->key_dim, type = args->type, width = s->width, first = s->slice * SGB_SIDE;
    const SgbFactors *f = sgb_enter_chunk(args, s, chunk);
    float *dout = s->v, *du = s->out, *dr = args->is_delta ? s->u : du;
    sgb_load_rows(dout, SGB_SIDE, sgb_chunk_rows(&args->dout, chunk, s->head, 0), type, SGB_SIDE, first,
                  width);
    sgb_multiply(team, du, SGB_SIDE, sgb_as_it_lies(s->k, dim), sgb_flipped(s->rounded, dim), SGB_SIDE, width,
                 dim, SGB_AFRESH);
    SGB_EACH_CELL(i, j, SGB_SIDE, width) du[i * SGB_SIDE + j] *= f->tails[i];
    sgb_multiply(team, du, SGB_SIDE, sgb_flipped(s->p, SGB_SIDE), sgb_as_it_lies(dout, SGB_SIDE), SGB_SIDE,
                 width, SGB_SIDE, SGB_CONTINUED);
    if (args->is_delta) {
        SGB_EACH_CELL(i, j, SGB_SIDE, width)
        du[i * SGB_SIDE + j] = sgb_rounded_to(type, du[i * SGB_SIDE + j]);
        sgb_multiply(team, dr, SGB_SIDE, sgb_flipped(s->t, SGB_SIDE), sgb_as_it_lies(du, SGB_SIDE), SGB_SIDE,
                     width, SGB_SIDE, SGB_AFRESH);
    }
    SGB_EACH_CELL(i, j, SGB_SIDE, width) {
        const int at = i * SGB_SIDE + j;
        const float whole = dr[at], dv = whole * f->betas[i];
        s->u[at] = whole;
        s->out[at] = sgb_scaled_result(dv, args->scale);
        s->t[at] = sgb_rounded_to(type, dv * -f->decays[i]);
        dout[at] = sgb_rounded_to(type, dout[at] * f->decays[i]);
    }
    sgb_save_chunk(args, s, chunk, 1);
    sgb_store_rows(s->out, SGB_SIDE, sgb_chunk_rows(&args->out, chunk, s->head, 0), type, SGB_SIDE, first,
                   width);
    for (int which = 0; which <= args->is_delta; which++)
        sgb_multiply(team, s->state, dim, sgb_flipped(which ? s->t : dout, SGB_SIDE),
                     sgb_as_it_lies(which ? s->k : s->q, dim), width, dim, SGB_SIDE, SGB_CONTINUED);
}

SGB_INLINE void sgb_scan_backward(SgbTeam team, int sequence, int head, int slice) {
    const SgbDeltaArgs *args = team.args;
    const SgbSpan span = sgb_span(&args->sequences, sequence);
    const SgbScan s = sgb_start_scan(team, head, slice);
    SGB_EACH_CELL(v, c, s.width, args->key_dim) s.state[v * args->key_dim + c] = 0.0F;
    for (int index = sgb_count_chunks(args, span) - 1; index >= 0; index--)
        sgb_scan_chunk_back(team, &s, sgb_chunk(span, sgb_first_tile(args, sequence), index));
}

// Of up to SGB_SIDE terms. Pairs of terms go to four chains in turn, as the lanes of a row of mma hold them.
SGB_SHARED_STEP float sgb_dot(const float *x, const float *y, int count) {
    float chains[4] = {0.0F, 0.0F, 0.0F, 0.0F};
    for (int first = 0; first < count; first += 8) {
        SGB_UNROLL
        for (int j = 0; j < 8; j++)
            if (first + j < count)
                chains[j / 2] = fmaf(x[first + j], y[first + j], chains[j / 2]);
    }
    return (chains[0] + chains[1]) + (chains[2] + chains[3]);
}

// Of row i's atom, in matrices of [SGB_SIDE][dim].
SGB_INLINE float sgb_atom_dot(const float *x, const float *y, int dim, int i, int atom) {
    return sgb_dot(x + i * dim + atom * SGB_SIDE, y + i * dim + atom * SGB_SIDE, sgb_width_of(dim, atom));
}

// A chunk's chains over the values' columns.
typedef struct {
    float *dq, *by_row, *by_state; // [SGB_SIDE][key_dim]: dout S, dr S and u dS
    float *dp, *da;                // squares: dout u and dr u
    SgbGateSums *sums;
} SgbChunkChains;

SGB_INLINE void sgb_add_slice(SgbTeam team, const SgbChunkChains *c, SgbChunk chunk, int head, int slice) {
    const SgbDeltaArgs *args = team.args;
    const int dim = args->key_dim, type = args->type, size = sgb_type_size(type),
              width = sgb_width_of(args->value_dim, slice);
    const int start = slice ? SGB_CONTINUED : SGB_AFRESH;
    float *state = sgb_take(&team, SGB_SIDE * dim), *dstate = sgb_take(&team, SGB_SIDE * dim);
    float *u = sgb_take(&team, SGB_SQUARE), *dr = sgb_take(&team, SGB_SQUARE);
    float *dout = sgb_take(&team, SGB_SQUARE), *v = sgb_take(&team, SGB_SQUARE);
    for (int reverse = 0; reverse < 2; reverse++) {
        const uint64_t saved = sgb_saved_at(args, chunk.tile, head, slice, reverse);
        sgb_load_rows(reverse ? dr : u, SGB_SIDE, sgb_dense_rows(saved, SGB_SIDE * size), type, SGB_SIDE, 0,
                      width);
        sgb_load_rows(reverse ? dstate : state, dim,
                      sgb_dense_rows(saved + (uint64_t)sgb_square_bytes(args), dim * size), type, width, 0,
                      dim);
        sgb_load_rows(reverse ? dout : v, SGB_SIDE,
                      sgb_chunk_rows(reverse ? &args->dout : &args->v, chunk, head, 0), type, SGB_SIDE,
                      slice * SGB_SIDE, width);
    }
    SGB_SYNC();
    SGB_EACH(i, SGB_SIDE) {
        c->sums->values[i] =
            (slice ? c->sums->values[i] : 0.0F) + sgb_dot(dr + i * SGB_SIDE, v + i * SGB_SIDE, width);
        for (int atom = 0; atom < sgb_atoms_in(dim); atom++)
            c->sums->states[atom][i] = (slice ? c->sums->states[atom][i] : 0.0F) +
                                       (i < width ? sgb_atom_dot(state, dstate, dim, i, atom) : 0.0F);
    }
    for (int which = 0; which <= args->is_delta; which++) {
        const SgbOperand rows = sgb_as_it_lies(which ? dr : dout, SGB_SIDE);
        sgb_multiply(team, which ? c->by_row : c->dq, dim, rows, sgb_as_it_lies(state, dim), SGB_SIDE, dim,
                     width, start);
        sgb_multiply(team, which ? c->da : c->dp, SGB_SIDE, rows, sgb_flipped(u, SGB_SIDE), SGB_SIDE,
                     SGB_SIDE, width, start);
    }
    sgb_multiply(team, c->by_state, dim, sgb_as_it_lies(u, SGB_SIDE), sgb_as_it_lies(dstate, dim), SGB_SIDE,
                 dim, width, start);
}

// Turns `da` into the gradient of k k, and takes `by_row` on to the gradient that a key has through its own
// row.
SGB_INLINE void sgb_differentiate_a(SgbTeam team, const SgbChunkChains *c, const SgbFactors *f,
                                    const float *k) {
    const int dim = team.args->key_dim, type = team.args->type, atoms = sgb_atoms_in(dim);
    float *kk = sgb_take(&team, SGB_SQUARE);
    SGB_EACH_CELL(i, j, SGB_SIDE, SGB_SIDE)
    c->da[i * SGB_SIDE + j] = j < i ? -c->da[i * SGB_SIDE + j] * sgb_exp2(f->logs[i] - f->logs[j]) : 0.0F;
    for (int atom = 0; atom < atoms; atom += 2) {
        const float *part = k + atom * SGB_SIDE;
        sgb_multiply(team, kk, SGB_SIDE, sgb_as_it_lies(part, dim), sgb_flipped(part, dim), SGB_SIDE,
                     SGB_SIDE, sgb_width_of(dim, atom) + sgb_width_of(dim, atom + 1), SGB_AFRESH);
        SGB_EACH(i, SGB_SIDE)
        c->sums->pairs[atom / 2][i] = sgb_dot(c->da + i * SGB_SIDE, kk + i * SGB_SIDE, SGB_SIDE);
    }
    SGB_EACH_CELL(atom, i, atoms, SGB_SIDE)
    c->sums->recalled[atom][i] = sgb_atom_dot(k, c->by_row, dim, i, atom);
    SGB_SYNC();
    SGB_EACH_CELL(i, j, SGB_SIDE, SGB_SIDE)
    c->da[i * SGB_SIDE + j] = sgb_rounded_to(type, c->da[i * SGB_SIDE + j] * f->betas[i]);
    SGB_EACH_CELL(i, j, SGB_SIDE, dim) c->by_row[i * dim + j] *= -f->decays[i] * f->betas[i];
    sgb_multiply(team, c->by_row, dim, sgb_as_it_lies(c->da, SGB_SIDE), sgb_as_it_lies(k, dim), SGB_SIDE, dim,
                 SGB_SIDE, SGB_CONTINUED);
}

// The gradients of a chunk's gates, and one head's share of those of q and k.
SGB_INLINE void sgb_differentiate_chunk(SgbTeam team, SgbChunk chunk, int head) {
    const SgbDeltaArgs *args = team.args;
    const int dim = args->key_dim, type = args->type, keys = SGB_SIDE * dim;
    const SgbFactors *f = (const SgbFactors *)sgb_pointer(sgb_prepared_at(args, chunk.tile, head));
    float *wide = sgb_take(&team, 5 * keys), *squares = sgb_take(&team, 3 * SGB_SQUARE);
    float *q = wide + 3 * keys, *k = wide + 4 * keys, *by_column = team.room;
    const SgbChunkChains c = {wide,    wide + keys,          wide + 2 * keys,
                              squares, squares + SGB_SQUARE, (SgbGateSums *)(squares + 2 * SGB_SQUARE)};
    for (int slice = 0; slice < args->slices; slice++)
        sgb_add_slice(team, &c, chunk, head, slice);
    sgb_load_rows(k, dim, sgb_key_rows(args, chunk, head), type, SGB_SIDE, 0, dim);
    sgb_load_rows(q, dim, sgb_chunk_rows(&args->q, chunk, head / args->group, 0), type, SGB_SIDE, 0, dim);
    if (args->is_delta)
        sgb_differentiate_a(team, &c, f, k);
    SGB_EACH(i, SGB_SIDE) c.sums->diagonal[i] = c.dp[i * SGB_SIDE + i];
    SGB_SYNC();
    SGB_EACH_CELL(i, j, SGB_SIDE, SGB_SIDE)
    c.dp[i * SGB_SIDE + j] =
        j < i ? sgb_rounded_to(type, c.dp[i * SGB_SIDE + j] * sgb_exp2(f->logs[i] - f->logs[j])) : 0.0F;
    SGB_EACH_CELL(i, j, SGB_SIDE, dim) c.dq[i * dim + j] *= f->decays[i];
    sgb_multiply(team, c.dq, dim, sgb_as_it_lies(c.dp, SGB_SIDE), sgb_as_it_lies(k, dim), SGB_SIDE, dim,
                 SGB_SIDE, SGB_CONTINUED);
    for (int which = 0; which <= args->is_delta; which++)
        sgb_multiply(team, by_column, dim, sgb_flipped(which ? c.da : c.dp, SGB_SIDE),
                     sgb_as_it_lies(which ? k : q, dim), SGB_SIDE, dim, SGB_SIDE,
                     which ? SGB_CONTINUED : SGB_AFRESH);
    SGB_EACH_CELL(atom, i, sgb_atoms_in(dim), SGB_SIDE) {
        const float own_row = args->is_delta ? sgb_atom_dot(k, c.by_row, dim, i, atom) : 0.0F;
        c.sums->logs[atom][i] =
            (sgb_atom_dot(q, c.dq, dim, i, atom) + own_row) - sgb_atom_dot(k, by_column, dim, i, atom);
        c.sums->tails[atom][i] = sgb_atom_dot(k, c.by_state, dim, i, atom);
    }
    SGB_SYNC();
    SGB_EACH(i, SGB_SIDE) sgb_total_row(args, c.sums, f, i);
    SGB_EACH_CELL(i, j, SGB_SIDE, dim) {
        const int at = i * dim + j;
        const float dk =
            fmaf(f->tails[i], c.by_state[at], (args->is_delta ? c.by_row[at] : 0.0F) + by_column[at]);
        const float own = c.sums->diagonal[i], query = q[at];
        q[at] = sgb_scaled_result(fmaf(own, k[at], c.dq[at]), args->scale);
        k[at] = sgb_scaled_result(fmaf(own, query, dk), args->scale);
    }
    for (int of_k = 0; of_k < 2; of_k++) {
        const SgbView partials = sgb_partials(args, of_k);
        sgb_store_rows(of_k ? k : q, dim, sgb_chunk_rows(&partials, chunk, head, 0), type, SGB_SIDE, 0, dim);
    }
    SGB_SYNC();
    SGB_EACH(i, chunk.end)
    sgb_store_gate_gradients(args, c.sums, f, sgb_gates(args, chunk.token + i, head), chunk.token + i, head,
                             i);
}

// How many tasks a phase has, and one of them. A backward pass scans in both directions at once.
SGB_INLINE int64_t sgb_count_delta_tasks(const SgbDeltaArgs *args) {
    const int64_t sequences = args->sequences.count;
    return args->heads * (args->phase == SGB_SCANNING  ? sequences * args->slices * (args->dout.base ? 2 : 1)
                          : args->phase == SGB_LEAVING ? sequences
                                                       : args->tiles);
}

SGB_INLINE void sgb_run_delta_task(SgbTeam team, int phase, int64_t task) {
    const SgbDeltaArgs *args = team.args;
    const int head = (int)(task % args->heads), number = (int)(task / args->heads);
    if (phase == SGB_SCANNING) {
        const int sequence = number / args->slices, count = args->sequences.count;
        if (sequence < count)
            sgb_scan_forward(team, sequence, head, number % args->slices);
        else
            sgb_scan_backward(team, sequence - count, head, number % args->slices);
        return;
    }
    const SgbChunk chunk = sgb_find_chunk(args, number);
    if (chunk.end && phase == SGB_DIFFERENTIATING)
        sgb_differentiate_chunk(team, chunk, head);
    else if (chunk.end)
        sgb_prepare_chunk(team, chunk, head);
}

#endif
