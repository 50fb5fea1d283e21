// sgb bench: runs the cases and reports them.
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "cases/dense.h"
#include "harness/cublas.h"
#include "harness/race.h"
#include "suites.h"

// For each microsecond.
typedef struct {
    double bytes, flops[2]; // by tier; 0 until it is needed
} Ceilings;

// Of one suite.
typedef struct {
    int cases, compared, swept;
    double log_speed, worst, over_best;
} Summary;

typedef struct {
    Bench bench;
    SgbEngineInfo info;
    Ceilings ceilings;
    Summary summary;
    bool json;
} Report;

// False if the job has no case.
static bool measure(const Report *report, const Job *job, bool every_variant, Measurement *m) {
    Draw draw = {&job->row, job->index, 1, .producer = report->bench.engine, .shape = job->shape};
    Case c = {0};
    if (!job->row.make(&c, &draw))
        return false;
    race_case(&report->bench, &c, &draw, every_variant, m);
    return true;
}

// The faster of ours and cuBLAS's on a large square GEMM.
static double compute_ceiling(Report *report, int tier) {
    double *ceiling = &report->ceilings.flops[tier];
    if (*ceiling == 0) {
        const int64_t side = tier == SGB_TIER_TENSOR ? 8192 : 4096;
        const Row row =
            layer_row("", (Layer){SGB_FORWARD, tier == SGB_TIER_TENSOR ? SGB_BF16 : SGB_F32, tier});
        Measurement m = {0};
        measure(report, &(Job){SGB_FAMILY_DENSE, row, {side, side, side}}, false, &m);
        *ceiling = m.label.flops / (m.baseline_us > 0 ? fmin(m.ours.us, m.baseline_us) : m.ours.us);
    }
    return *ceiling;
}

static const Timing *best_variant(const Measurement *m) {
    const Timing *best = NULL;
    for (int i = 0; i < m->variant_count; i++)
        best = !best || m->variants[i].us < best->us ? &m->variants[i] : best;
    return best;
}

static void print_optional(const char *name, double value) {
    if (value > 0)
        printf(", \"%s\": %.3f", name, value);
    else
        printf(", \"%s\": null", name);
}

// The larger of the case's shares of the two ceilings.
typedef struct {
    double share;
    const char *bound;
} Share;

static void print_json(const Report *report, const Row *row, const Measurement *m, Share share) {
    const Label *of = &m->label;
    printf("{\"suite\": \"%s\", \"op\": \"%s\", \"dtype\": \"%s\", \"tier\": \"%s\", \"layout\": \"%s\", "
           "\"m\": %" PRId64 ", \"k\": %" PRId64 ", \"n\": %" PRId64 ", \"kernel\": \"%s\", \"us\": %.3f",
           row->name, of->op, type_name(of->dtype), of->tier ? "tensor" : "scalar", of->nk ? "nk" : "kn",
           of->m, of->k, of->n, m->ours.name, m->ours.us);
    print_optional("baseline_us", m->baseline_us);
    print_optional("unsplit_us", m->unsplit_us);
    if (!row->host_call)
        printf(", \"tflops\": %.2f, \"gb_per_s\": %.1f, \"ceiling_share\": %.3f, \"ceiling\": \"%s\"",
               of->flops / m->ours.us / 1e6, of->bytes / m->ours.us / 1e3, share.share, share.bound);
    for (const Timing *extra = m->extras; extra < m->extras + m->extra_count; extra++) {
        printf(", \"%s_us\": %.3f", extra->name, extra->us);
        if (extra->bytes > 0)
            printf(", \"%s_copy_share\": %.3f", extra->name,
                   extra->bytes / extra->us / report->ceilings.bytes);
    }
    for (int i = 0; i < m->variant_count; i++)
        printf("%s\"%s\": %.3f%s", i ? ", " : ", \"variants\": {", m->variants[i].name, m->variants[i].us,
               i + 1 == m->variant_count ? "}" : "");
    printf(", \"device\": \"%s\", \"multiprocessors\": %d, \"driver\": %d, \"nvrtc\": %d, \"cublas\": %d}\n",
           report->info.name, report->info.multiprocessors, report->info.driver_version,
           report->info.nvrtc_version, cublas_version());
}

static void print_rival(double theirs, double ours) {
    if (theirs > 0)
        printf(" %9.1f %5.2f", theirs, theirs / ours);
    else
        printf(" %9s %5s", "-", "-");
}

static void print_row(const Report *report, const Row *row, const Measurement *m, Share share) {
    const Label *of = &m->label;
    if (report->summary.cases == 0)
        printf("\n%-23s %6s %6s %6s %9s %9s %5s %9s %5s %7s %6s %12s  kernel\n", row->name, "M", "K", "N",
               "us", "cuBLAS", "speed", "unsplit", "speed", "TFLOP/s", "GB/s", "of ceiling");
    printf("%-15s %-4s %-2s %6" PRId64 " %6" PRId64 " %6" PRId64 " %9.1f", of->op, type_name(of->dtype),
           of->nk ? "nk" : "", of->m, of->k, of->n, m->ours.us);
    print_rival(m->baseline_us, m->ours.us);
    print_rival(m->unsplit_us, m->ours.us);
    if (row->host_call)
        printf(" %27s", "host time");
    else
        printf(" %7.1f %6.0f %3.0f%% %-7s", of->flops / m->ours.us / 1e6, of->bytes / m->ours.us / 1e3,
               100 * share.share, share.bound);
    const Timing *best = best_variant(m);
    printf("  %s", m->ours.name);
    if (best)
        printf("  (best: %s, %.1f us)", best->name, best->us);
    for (const Timing *extra = m->extras; extra < m->extras + m->extra_count; extra++) {
        printf("  %s: %.1f us", extra->name, extra->us);
        if (extra->bytes > 0)
            printf(", %.0f%% of a copy's rate", 100 * extra->bytes / extra->us / report->ceilings.bytes);
    }
    printf("\n");
}

static void add_to_summary(Summary *summary, const Measurement *m) {
    const Timing *best = best_variant(m);
    summary->cases++;
    if (m->baseline_us > 0) {
        const double speed = m->baseline_us / m->ours.us;
        summary->log_speed += log(speed);
        summary->worst = summary->compared++ ? fmin(summary->worst, speed) : speed;
    }
    if (best) {
        summary->swept++;
        summary->over_best += m->ours.us / best->us - 1;
    }
}

// With --json this goes to stderr, so that every line of the output is a case.
static void close_suite(Report *report, const char *suite) {
    const Summary *s = &report->summary;
    FILE *to = report->json ? stderr : stdout;
    if (s->compared)
        fprintf(to, "%s: %.3f of cuBLAS's speed (geometric mean of %d), worst %.3f\n", suite,
                exp(s->log_speed / s->compared), s->compared, s->worst);
    if (s->swept)
        fprintf(to, "%s: the planner's choice takes %.1f%% longer than the best variant, on average\n", suite,
                100 * s->over_best / s->swept);
    report->summary = (Summary){0};
}

static void report_case(Report *report, const Job *job, bool every_variant) {
    Measurement m;
    if (!measure(report, job, every_variant, &m))
        return;
    // The 1-bit instruction and f64 have ceilings of their own, which are not measured.
    const double ceiling = job->family == SGB_FAMILY_BINARY || m.label.dtype == SGB_F64
                               ? INFINITY
                               : compute_ceiling(report, m.label.tier);
    const double compute = m.label.flops / m.ours.us / ceiling,
                 memory = m.label.bytes / m.ours.us / report->ceilings.bytes;
    const Share share = {fmax(compute, memory), compute > memory ? "compute" : "memory"};
    clear_progress();
    (report->json ? print_json : print_row)(report, &job->row, &m, share);
    fflush(stdout);
    add_to_summary(&report->summary, &m);
}

int run_bench(const Arguments *arguments) {
    const Jobs jobs = list_jobs(arguments);
    if (arguments->engine.device < 0)
        usage_error("bench needs a GPU");
    SgbEngineOptions options = arguments->engine;
    options.families = SGB_FAMILY_DENSE;
    for (int i = 0; i < jobs.count; i++)
        options.families |= jobs.at[i].family;
    SgbEngine *engine = open_engine(&options), *reference = open_reference(engine, NULL);
    Report report = {
        {engine, reference, arguments->engine.force}, engine_info(engine), .json = arguments->json};
    if (!cublas_open(engine))
        fprintf(stderr, "sgb: note: libcublasLt was not found, so there is no baseline\n");
    report.ceilings.bytes = measure_copy_rate(&report.bench);
    if (!report.json)
        printf("%s, driver %d.%d. Speed is cuBLAS's time over ours. A copy moves %.0f GB/s.\n",
               report.info.name, report.info.driver_version / 1000, report.info.driver_version % 1000 / 10,
               report.ceilings.bytes / 1e3);
    for (int i = 0; i < jobs.count; i++) {
        const Job *job = &jobs.at[i];
        const Row *row = &job->row;
        show_progress("timing", row->name, i, jobs.count);
        report_case(&report, job, arguments->variants || strcmp(row->name, "sweep") == 0);
        if (i + 1 == jobs.count || strcmp(row->name, job[1].row.name) != 0)
            close_suite(&report, row->name);
    }
    free(jobs.at);
    cublas_close(engine);
    sgb_engine_destroy(reference);
    sgb_engine_destroy(engine);
    return EXIT_SUCCESS;
}
