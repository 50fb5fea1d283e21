// QR's order of operations as plain loops, for the type that SGB_DOUBLE selects.
#include "ops/qr/qr.h"

#include "base/interrupt.h"
#include "qr/reflector.h"

enum { PANEL = SGB_QR_PANEL, COLUMNS = SGB_QR_BLOCK_COLUMNS };

// Rows `first` to `rows` - 1 of (left scale) (right scale). Row `one` of `left` counts as 1.
typedef struct {
    const Real *left, *right;
    int64_t right_step;
    Real scale;
    int first, rows, one;
} Terms;

static Real column_sum(Terms t) {
    Real total = 0;
    for (int top = 0; top < t.rows; top += SGB_QR_CHUNK) {
        Real lanes[SGB_QR_LANES] = {0};
        for (int row = (int)sgb_max(top, t.first); row < sgb_min(t.rows, top + SGB_QR_CHUNK); row++)
            lanes[row % SGB_QR_LANES] =
                sgb_fma(row == t.one ? 1 : t.left[row] * t.scale, t.right[row * t.right_step] * t.scale,
                        lanes[row % SGB_QR_LANES]);
        for (int half = SGB_QR_LANES / 2; half > 0; half /= 2)
            for (int i = 0; i < half; i++)
                lanes[i] += lanes[i + half];
        total += lanes[0];
    }
    return total;
}

// Gives tau.
static Real make_reflector(Real *column, int j, int rows) {
    RealBits largest = 0;
    for (int row = j + 1; row < rows; row++)
        largest = sgb_size_bits(column[row]) > largest ? sgb_size_bits(column[row]) : largest;
    if (largest == 0)
        return 0;
    const Real scale =
        sgb_column_scale(sgb_size_bits(column[j]) > largest ? sgb_size_bits(column[j]) : largest);
    const SgbReflector made =
        sgb_reflector(column[j], scale, column_sum((Terms){column, column, 1, scale, j + 1, rows, -1}));
    for (int row = j + 1; row < rows; row++)
        column[row] = sgb_settled(column[row] * scale * made.factor);
    column[j] = made.beta;
    return made.tau;
}

static void reflect(const SgbQrArgs *args, int64_t matrix, int j, const SgbView *target, int column) {
    const Real *v = sgb_real_at(&args->v, matrix, 0, j);
    Real *c = sgb_real_at(target, matrix, 0, column);
    const int64_t step = target->row / (int64_t)sizeof(Real);
    const Real weight =
        *sgb_real_at(&args->tau, matrix, j, 0) * column_sum((Terms){v, c, step, 1, j, args->rows, j});
    for (int row = j; row < args->rows; row++)
        c[row * step] = sgb_settled(sgb_fma(-sgb_reflector_row(v, j, row), weight, c[row * step]));
}

// A tall matrix's tasks are long. A short one's would be slowed by the question.
static bool interrupted(const SgbQrArgs *args) {
    return args->rows > SGB_QR_CHUNK && sgb_interrupted();
}

static void factor_panel(const void *problem, int64_t matrix) {
    const SgbQrArgs *args = problem;
    for (int j = 0; j < args->reflectors && !interrupted(args); j++) {
        *sgb_real_at(&args->tau, matrix, j, 0) =
            make_reflector(sgb_real_at(&args->v, matrix, 0, j), j, args->rows);
        for (int later = j + 1; later < args->reflectors; later++)
            reflect(args, matrix, j, &args->v, later);
    }
}

// The reflector that applies at this step.
static int reflector_at(const SgbQrArgs *args, int step) {
    return args->backwards ? args->reflectors - 1 - step : step;
}

static void reflect_column(const void *problem, int64_t task) {
    const SgbQrArgs *args = problem;
    const int column = (int)(task % args->columns);
    for (int step = 0; step < args->reflectors; step++)
        if (!args->triangular || reflector_at(args, step) <= column)
            reflect(args, task / args->columns, reflector_at(args, step), &args->c, column);
}

// Some columns of one C, beside the panel.
typedef struct {
    const SgbQrArgs *args;
    int64_t matrix;
    int first, width;                      // the panel included
    Real products[PANEL][PANEL + COLUMNS]; // V^T [V C]
} Tile;

static void read_row(const Tile *tile, int row, Real *values) {
    const SgbQrArgs *args = tile->args;
    for (int j = 0; j < PANEL; j++)
        values[j] =
            j < args->reflectors ? sgb_reflector_row(sgb_real_at(&args->v, tile->matrix, 0, j), j, row) : 0;
    for (int c = PANEL; c < tile->width; c++)
        values[c] = *sgb_real_at(&args->c, tile->matrix, row, tile->first + c - PANEL);
}

static void add_chunk(Tile *tile, int top) {
    Real chains[PANEL][PANEL + COLUMNS] = {{0}}, values[PANEL + COLUMNS] = {0};
    for (int row = top; row < sgb_min(tile->args->rows, top + SGB_QR_CHUNK); row++) {
        read_row(tile, row, values);
        for (int j = 0; j < tile->args->reflectors; j++)
            for (int c = 0; c < tile->width; c++)
                chains[j][c] = sgb_fma(values[j], values[c], chains[j][c]);
    }
    for (int j = 0; j < PANEL; j++)
        for (int c = 0; c < tile->width; c++)
            tile->products[j][c] += chains[j][c];
}

static void solve(Tile *tile) {
    const SgbQrArgs *args = tile->args;
    for (int step = 0; step < args->reflectors; step++) {
        Real *y = tile->products[reflector_at(args, step)];
        for (int earlier = 0; earlier < step; earlier++)
            for (int c = PANEL, i = reflector_at(args, earlier); c < tile->width; c++)
                y[c] = sgb_fma(-y[i], tile->products[i][c], y[c]);
        for (int c = PANEL; c < tile->width; c++)
            y[c] *= *sgb_real_at(&args->tau, tile->matrix, reflector_at(args, step), 0);
    }
}

static void update_tile(const void *problem, int64_t task) {
    const SgbQrArgs *args = problem;
    const int64_t tiles = sgb_ceil_div(args->columns, COLUMNS);
    const int first = (int)(task % tiles) * COLUMNS;
    Tile tile = {args, task / tiles, first, PANEL + (int)sgb_min(args->columns - first, COLUMNS)};
    for (int top = 0; top < args->rows && !interrupted(args); top += SGB_QR_CHUNK)
        add_chunk(&tile, top);
    solve(&tile);
    for (int row = 0; row < args->rows; row++) {
        if (row % SGB_QR_CHUNK == 0 && interrupted(args))
            return;
        Real values[PANEL + COLUMNS] = {0};
        read_row(&tile, row, values);
        for (int j = 0; j < args->reflectors; j++) {
            const Real factor = -values[j];
            for (int c = PANEL; c < tile.width; c++)
                values[c] = sgb_fma(factor, tile.products[j][c], values[c]);
        }
        for (int c = PANEL; c < tile.width; c++)
            *sgb_real_at(&args->c, tile.matrix, row, first + c - PANEL) = sgb_settled(values[c]);
    }
}

static void start_column(const void *problem, int64_t task) {
    const SgbQrArgs *args = problem;
    const int64_t matrix = task / args->columns, column = task % args->columns;
    for (int row = 0; row < args->rows; row++)
        *sgb_real_at(&args->c, matrix, row, column) = sgb_start_element(args, matrix, row, column);
}

SGB_FUSED_TASK(factor_panel)
SGB_FUSED_TASK(reflect_column)
SGB_FUSED_TASK(update_tile)

#if SGB_DOUBLE
#define SGB_CPU_QR sgb_cpu_qr_f64
#else
#define SGB_CPU_QR sgb_cpu_qr_f32
#endif

bool SGB_CPU_QR(void *context, SgbQrStage stage, const SgbQrArgs *args) {
    const SgbCpu *cpu = context;
    const int64_t terms = (int64_t)args->rows * args->reflectors;
    if (stage == SGB_QR_FACTOR)
        sgb_cpu_for(cpu, args->batch, terms * args->reflectors, factor_panel_for(cpu), args);
    else if (stage == SGB_QR_REFLECT)
        sgb_cpu_for(cpu, args->batch * args->columns, terms, reflect_column_for(cpu), args);
    else if (stage == SGB_QR_UPDATE)
        sgb_cpu_for(cpu, args->batch * sgb_ceil_div(args->columns, COLUMNS), terms * PANEL,
                    update_tile_for(cpu), args);
    else
        sgb_cpu_for(cpu, args->batch * args->columns, args->rows, start_column, args);
    return true;
}
