#include "harness/workload.h"

#include <stdlib.h>

enum { ROTATING_BYTES = 400000000, MOST_COPIES = 2000, PAGE = 4096, BAND = 32 };

// Up to this much arithmetic every result is checked. Past it for one result, bands are one wide.
static const double CHEAP_FLOPS = 2e8, COSTLY_FLOPS = 1e8;

// Band i of the first, a middle and the last, or all at once if those would meet. Gives its length.
static int64_t band(int64_t size, int64_t width, int i, int64_t *first) {
    *first = size <= 3 * width ? 0 : (size - width) * i / 2;
    return size > 3 * width ? width : i == 0 ? size : 0;
}

static void expect(Case *c, const SgbEngine *reference) {
    if (!c->narrow || c->label.flops <= CHEAP_FLOPS) {
        case_expect(c, reference, NULL);
        return;
    }
    const int64_t width = c->label.flops / (double)(c->rows * c->columns) < COSTLY_FLOPS ? BAND : 1;
    for (int i = 0; i < 9; i++) {
        Window window;
        window.rows = band(c->rows, width, i / 3, &window.row);
        window.columns = band(c->columns, width, i % 3, &window.column);
        if (window.rows && window.columns)
            case_expect(c, reference, &window);
    }
}

static size_t page_bytes(const Buffer *b, size_t page) {
    return (size_t)sgb_min(PAGE, (int64_t)(b->bytes - page * PAGE));
}

static size_t pages_of(const Buffer *b) {
    return (size_t)sgb_ceil_div((int64_t)b->bytes, PAGE);
}

static uint64_t stride_of(const Buffer *b) {
    return (uint64_t)sgb_round_up((int64_t)b->length, 256);
}

static void copy(const Case *c, uint64_t to, uint64_t from, size_t bytes) {
    CUDA(cuMemcpyDtoDAsync, to, from, bytes, sgb_engine_stream(c->engine));
}

Workload *workload_create(const Case *given, const SgbEngine *engine, const SgbEngine *reference) {
    Workload *w = must_allocate(1, sizeof *w);
    Case *c = &w->c;
    int64_t rotating_bytes = 0;
    *c = *given;
    case_stage(c, engine, NULL);
    expect(c, reference);
    for (const Buffer *b = c->buffers; b < c->buffers + c->count; b++)
        rotating_bytes += b->rotates ? (int64_t)stride_of(b) : 0;
    w->copies = rotating_bytes ? sgb_min(sgb_ceil_div(ROTATING_BYTES, rotating_bytes), MOST_COPIES) : 1;
    for (int i = 0; i < c->count; i++) {
        const Buffer *b = &c->buffers[i];
        if (b->rotates)
            must(sgb_alloc(engine, (uint64_t)(w->copies - 1) * stride_of(b), &w->rotating[i]));
        for (int64_t j = 0; b->rotates && j + 1 < w->copies; j++)
            copy(c, w->rotating[i] + (uint64_t)j * stride_of(b), b->device + b->start, b->length);
        if (!b->written)
            continue;
        must(sgb_alloc(engine, b->length, &w->pristine[i]));
        copy(c, w->pristine[i], b->device + b->start, b->length);
        w->checked[i] = must_allocate(pages_of(b), sizeof(bool));
        for (size_t page = 0; page < pages_of(b); page++)
            w->checked[i][page] =
                memcmp(b->expected + page * PAGE, b->first + page * PAGE, page_bytes(b, page)) != 0;
    }
    return w;
}

void workload_free(Workload *w) {
    for (int i = 0; i < w->c.count; i++) {
        must(sgb_free(w->c.engine, w->rotating[i]));
        must(sgb_free(w->c.engine, w->pristine[i]));
        free(w->checked[i]);
    }
    case_free(&w->c);
    free(w);
}

static void restore(const Workload *w, int i) {
    const Buffer *b = &w->c.buffers[i];
    copy(&w->c, b->device + b->start, w->pristine[i], b->length);
}

Descriptor workload_call(const Workload *w, int64_t call) {
    uint64_t firsts[SGB_MOST_REGIONS];
    const uint64_t turn = (uint64_t)(call % w->copies);
    for (int i = 0; i < w->c.count; i++) {
        const Buffer *b = &w->c.buffers[i];
        firsts[i] = b->rotates && turn ? w->rotating[i] + (turn - 1) * stride_of(b) : b->device + b->start;
        if (b->consumed)
            restore(w, i);
    }
    return case_at(&w->c, firsts);
}

void workload_reset(const Workload *w) {
    for (int i = 0; i < w->c.count; i++)
        if (w->c.buffers[i].written)
            restore(w, i);
}

static void fetch_checked(const Workload *w, int i) {
    const Buffer *b = &w->c.buffers[i];
    for (size_t page = 0, end; page < pages_of(b); page = end + 1) {
        for (end = page; end < pages_of(b) && w->checked[i][end];)
            end++;
        if (end > page)
            must(sgb_download(w->c.engine, b->got + page * PAGE, b->device + page * PAGE,
                              (end - 1 - page) * PAGE + page_bytes(b, end - 1)));
    }
}

static double value_at(const unsigned char *element, Tolerance tolerance) {
    const double value =
        tolerance.type == SGB_F64 ? *(const double *)element : sgb_load(tolerance.type, (uintptr_t)element);
    return tolerance.any_sign ? fabs(value) : value;
}

// What the reference left as it was lies outside the sample.
static bool output_is_right(const Workload *w, int i, Tolerance tolerance) {
    const Buffer *b = &w->c.buffers[i];
    const size_t size = tolerance.relative == 0     ? 1
                        : tolerance.type == SGB_F64 ? 8
                                                    : (size_t)sgb_type_size(tolerance.type);
    double error = 0, norm = 0;
    fetch_checked(w, i);
    for (size_t page = 0; page < pages_of(b); page++)
        for (size_t at = page * PAGE; w->checked[i][page] && at < page * PAGE + page_bytes(b, page);
             at += size) {
            if (size == 1) {
                error += b->expected[at] != b->first[at] && b->got[at] != b->expected[at];
            } else if (memcmp(b->expected + at, b->first + at, size) != 0) {
                const double right = value_at(b->expected + at, tolerance),
                             off = value_at(b->got + at, tolerance) - right;
                error += off * off;
                norm += right * right;
            }
        }
    return error <= tolerance.relative * tolerance.relative * norm;
}

bool workload_is_right(const Workload *w, Tolerance tolerance) {
    for (int i = 0; i < w->c.count; i++) {
        if (!w->c.buffers[i].written)
            continue;
        if (!output_is_right(w, i, tolerance))
            return false;
        if (tolerance.relative > 0)
            break;
    }
    return true;
}
