// The tensor-core tier's convolution on the CPU, as dense GEMMs on copies of some positions' operands.
#include <stdlib.h>

#include "ops/convolution/convolution.h"
#include "ops/dense/cpu.h"

enum { POSITIONS = 512 }; // at a time, or for the weight a segment

// Of one group. Both operands are K-major.
typedef struct {
    const SgbCpu *cpu;
    const SgbConvolutionArgs *args;
    int64_t group, channels, filters, taps;
    SgbArray arrays[3];
    uint16_t *a, *b;
    float *chains, *totals;
} Job;

static uint16_t *element(const Job *job, int array, int64_t entry, int64_t channel, int64_t cell) {
    const SgbArray *at = &job->arrays[array];
    return (uint16_t *)sgb_pointer(at->base) + job->group * at->group + entry * at->entry +
           channel * at->channel + cell * at->cell;
}

// The image's cell that a map's sees through a tap, or `backwards` the reverse. It is -1 if there is none.
static int64_t met_cell(const SgbConvolutionArgs *args, bool backwards, uint32_t cell, uint32_t tap) {
    int64_t met = 0, scale = 1;
    for (const SgbAxis *axis = args->axes + 2;; axis--) {
        const int own = sgb_take_digit(&cell, backwards ? &axis->image : &axis->map),
                  step = sgb_take_digit(&tap, &axis->taps);
        const int other = backwards ? sgb_seer(axis, own, step) : sgb_seen(axis, own, step);
        if (other < 0 || (!backwards && !sgb_is_inside(axis, other)))
            return -1;
        met += other * scale;
        scale *= (backwards ? axis->map : axis->image).value;
        if (axis == args->axes)
            return met;
    }
}

// Its elements go `step` apart.
static void copy_window(const Job *job, int64_t position, uint16_t *to, int64_t step) {
    const int64_t cells = job->args->map_cells;
    for (int64_t tap = 0; tap < job->taps; tap++) {
        const int64_t cell = met_cell(job->args, false, (uint32_t)(position % cells), (uint32_t)tap);
        for (int64_t c = 0; c < job->channels; c++)
            to[(c * job->taps + tap) * step] =
                cell < 0 ? 0 : *element(job, SGB_TO_IMAGES, position / cells, c, cell);
    }
}

// chains[m, n] = a[m, k] b[n, k]^T.
static int32_t multiply(const Job *job, int64_t m, int64_t n, int64_t k) {
    const int type = job->args->type;
    const SgbGemmProblem gemm = {{(uintptr_t)job->chains, 4 * n, 4, 0, SGB_TYPE_F32},
                                 {(uintptr_t)job->a, 2 * k, 2, 0, type},
                                 {(uintptr_t)job->b, 2, 2 * k, 0, type},
                                 .a_layout = SGB_K_MAJOR,
                                 SGB_K_MAJOR,
                                 1,
                                 m,
                                 n,
                                 k,
                                 k,
                                 1.0F,
                                 1.0F,
                                 SGB_TIER_TENSOR};
    return sgb_cpu_gemm(job->cpu, &gemm);
}

static void store_positions(const Job *job, const float *sums, int64_t first, int64_t count) {
    const SgbConvolutionArgs *args = job->args;
    const bool maps = args->result == SGB_TO_MAPS;
    const int64_t width = maps ? job->filters : job->channels,
                  cells = maps ? args->map_cells : args->image_cells;
    for (int64_t p = first; p < first + count; p++)
        for (int64_t j = 0; j < width; j++)
            sgb_store(args->type, (uintptr_t)element(job, args->result, p / cells, j, p % cells),
                      *sums++ + (args->bias ? sgb_load(args->type,
                                                       args->bias + (uint64_t)(2 * (job->group * width + j)))
                                            : 0.0F));
}

static int32_t write_maps(const Job *job, int64_t first, int64_t count) {
    const int64_t terms = job->channels * job->taps;
    for (int64_t i = 0; !first && i < job->filters * terms; i++)
        job->b[i] = *element(job, SGB_TO_WEIGHT, i / terms, i % terms / job->taps, i % job->taps);
    for (int64_t p = 0; p < count; p++)
        copy_window(job, first + p, job->a + p * terms, 1);
    SGB_TRY(multiply(job, count, job->filters, terms));
    store_positions(job, job->chains, first, count);
    return SGB_OK;
}

static int32_t write_images(const Job *job, int64_t first, int64_t count) {
    const int64_t cells = job->args->image_cells, channels = job->channels, filters = job->filters;
    memset(job->totals, 0, (size_t)(count * channels) * sizeof(float));
    for (int64_t tap = 0; tap < job->taps; tap++) {
        int64_t reached[POSITIONS], rows = 0;
        for (int64_t p = 0; p < count; p++) {
            const int64_t cell = met_cell(job->args, true, (uint32_t)((first + p) % cells), (uint32_t)tap);
            for (int64_t f = 0; cell >= 0 && f < filters; f++)
                job->a[rows * filters + f] = *element(job, SGB_TO_MAPS, (first + p) / cells, f, cell);
            if (cell >= 0)
                reached[rows++] = p;
        }
        for (int64_t i = 0; rows && i < channels * filters; i++)
            job->b[i] = *element(job, SGB_TO_WEIGHT, i % filters, i / filters, tap);
        SGB_TRY(multiply(job, rows, channels, filters));
        for (int64_t row = 0; row < rows; row++)
            for (int64_t c = 0; c < channels; c++)
                job->totals[reached[row] * channels + c] += job->chains[row * channels + c];
    }
    store_positions(job, job->totals, first, count);
    return SGB_OK;
}

static int32_t write_weight(const Job *job) {
    const int64_t width = job->channels * job->taps, all = job->filters * width, cells = job->args->map_cells;
    memset(job->totals, 0, (size_t)all * sizeof(float));
    for (int32_t number = 0; number < sgb_count_weight_segments(job->args); number++) {
        const SgbSegment s = sgb_weight_segment(job->args, number);
        for (int64_t p = 0; p < s.count; p++) {
            copy_window(job, s.first + p, job->b + p, s.count);
            for (int64_t f = 0; f < job->filters; f++)
                job->a[f * s.count + p] =
                    *element(job, SGB_TO_MAPS, (s.first + p) / cells, f, (s.first + p) % cells);
        }
        SGB_TRY(multiply(job, s.count ? job->filters : 0, width, s.count));
        for (int64_t i = 0; s.count && i < all; i++)
            job->totals[i] += job->chains[i];
    }
    for (int64_t i = 0; i < all; i++)
        sgb_store(job->args->type,
                  (uintptr_t)element(job, SGB_TO_WEIGHT, i / width, i % width / job->taps, i % job->taps),
                  job->totals[i]);
    return SGB_OK;
}

int32_t sgb_cpu_convolution_gemms(const SgbCpu *cpu, const SgbConvolutionArgs *args) {
    const int result = args->result;
    Job job = {cpu, args, 0, args->channels.value, args->filters.value, args->tap_cells};
    const int64_t positions = args->batch * (result == SGB_TO_IMAGES ? args->image_cells : args->map_cells),
                  width = job.channels * job.taps;
    const int64_t held =
        sgb_max(sgb_min(positions, result == SGB_TO_WEIGHT ? SGB_IMPLICIT_SEGMENT : POSITIONS), 1);
    const int64_t sizes[][3] = {[SGB_TO_MAPS] = {held, job.filters, width},
                                [SGB_TO_IMAGES] = {held, job.channels, job.filters},
                                [SGB_TO_WEIGHT] = {job.filters, width, held}};
    const int64_t m = sizes[result][0], n = sizes[result][1], k = sizes[result][2];
    job.chains = sgb_allocate((size_t)(4 * m * n + (m + n) * k), 2);
    int32_t status = job.chains ? SGB_OK : SGB_ERR_NO_MEMORY;
    if (!job.chains)
        return status;
    job.totals = job.chains + m * n;
    job.a = (uint16_t *)(job.totals + m * n);
    job.b = job.a + m * k;
    for (int i = 0; i < 3; i++)
        job.arrays[i] = sgb_convolution_array(args, i, args->channels_last >> i & 1);
    for (; job.group < args->groups.value && status == SGB_OK; job.group++) {
        if (result == SGB_TO_WEIGHT)
            status = write_weight(&job);
        for (int64_t first = 0; result != SGB_TO_WEIGHT && first < positions && status == SGB_OK;
             first += held)
            status = (result == SGB_TO_MAPS ? write_maps : write_images)(&job, first,
                                                                         sgb_min(held, positions - first));
    }
    free(job.chains);
    return status;
}
