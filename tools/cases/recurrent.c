// The cases of the recurrent cells.
#include "harness/table.h"

enum { SORTS = 2 * 2 * 3 }; // passes, cells and types

// When it is timed, it is on M rows of K units.
static bool make(Case *c, Draw *draw) {
    const bool timed = draw->row->use == TIMED, backward = draw->index % 2;
    uint64_t fixed = (uint64_t)draw->index, *random = draw->row->use == DIGESTED ? &fixed : &draw->random;
    SgbCell *s = case_start(c, backward ? "cell_backward" : "cell",
                            &(SgbCell){.cell = draw->index / 2 % 2, .dtype = draw->index / 4 % 3});
    s->rows = timed ? draw->shape.m : random_size(random, 4);
    s->width = timed ? draw->shape.k : random_size(random, 9);
    const bool lstm = s->cell == SGB_CELL_LSTM;
    const int gates = lstm ? 4 : 3;
    const Values values = timed ? VALUES_ORDINARY : random_values(random);
    const struct {
        const char *name;
        const uint64_t *field;
        int count;
        bool used, written;
    } parts[] = {{"input", &s->input, gates, true},
                 {"hidden", &s->hidden, gates, true},
                 {"state", &s->state, 1, true},
                 {"dout", &s->dout, 1, backward},
                 {"dmemory", &s->dmemory, 1, backward && lstm && !random_one_in(random, 3)},
                 {"out", &s->out, 1, !backward, true},
                 {"memory", &s->memory, 1, !backward && lstm, true},
                 {"dinput", &s->dinput, gates, backward, true},
                 {"dhidden", &s->dhidden, gates, backward && !lstm, true},
                 {"dstate", &s->dstate, 1, backward, true}};
    case_describe(c, "cell %d, %d x %d %s, values %d", s->cell, (int)s->rows, (int)s->width,
                  type_name(s->dtype), values);
    for (size_t i = 0; i < SGB_COUNT(parts); i++) {
        const int64_t count = s->rows * s->width * parts[i].count, bytes = count * sgb_type_size(s->dtype);
        if (parts[i].used && parts[i].written)
            case_output(c, parts[i].name, parts[i].field, bytes, 0);
        else if (parts[i].used)
            fill_wide(c, case_input(c, parts[i].name, parts[i].field, bytes, 0), s->dtype, count, values, i);
    }
    c->label = (Label){backward ? "lstm_bwd" : "lstm", s->dtype, SGB_TIER_SCALAR, s->rows, s->width, 1,
                       .bytes = case_bytes(c)};
    return true;
}

const Row recurrent_rows[] = {{"random shapes", COMPARED, make, 12 * SORTS, 49},
                              {"digest", DIGESTED, make, 4 * SORTS},
                              {"recurrent", TIMED, make, 2, .shapes = (const Shape[]){{1024, 1024, 1}, {0}}},
                              {NULL}};
