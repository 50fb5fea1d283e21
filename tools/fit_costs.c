// Fits the costs in src/ops/dense/variants.c to measured times, through the planner's own model.
//
// Usage: fit_costs CLOCK_MHZ MEMORY_GB_PER_S FILE [CLOCK_MHZ MEMORY_GB_PER_S FILE]...
// Each file is the output of `sgb bench --variants --json` on a Hopper GPU with those peak figures.
#include <stdio.h>
#include <stdlib.h>

#include "harness/must.h"
#include "ops/dense/check.h"
#include "ops/dense/plan.h"

enum { MOST_SAMPLES = 4096, MOST_VARIANTS = 64, COSTS = sizeof(SgbVariantCost) / sizeof(float) };

typedef struct {
    SgbDevice device;
    SgbGemmProblem problem;
    double measured[MOST_VARIANTS], estimated[MOST_VARIANTS]; // log cycles; 0 where a variant did not run
    double best;
} Sample;

static Sample samples[MOST_SAMPLES];
static int sample_count;
static SgbVariant variants[MOST_VARIANTS];

static const char *value_of(const char *line, const char *key) {
    char pattern[96];
    snprintf(pattern, sizeof pattern, "\"%s\": ", key);
    const char *at = strstr(line, pattern);
    return at ? at + strlen(pattern) : "0";
}

static bool is(const char *line, const char *key, const char *text) {
    return strncmp(value_of(line, key) + 1, text, strlen(text)) == 0;
}

static int64_t integer(const char *line, const char *key) {
    return strtoll(value_of(line, key), NULL, 10);
}

static void add_sample(const char *line, double megahertz, double gigabytes) {
    if (sample_count == MOST_SAMPLES)
        die("there is room for only %d cases", MOST_SAMPLES);
    Sample *sample = &samples[sample_count];
    const int op = is(line, "op", "dw")   ? SGB_BACKWARD_DW
                   : is(line, "op", "dx") ? SGB_BACKWARD_DX
                                          : SGB_FORWARD;
    const uint64_t apart = UINT64_C(1) << 40; // addresses that are never read
    const SgbGemm gemm = {apart,
                          2 * apart,
                          3 * apart,
                          0,
                          integer(line, "m"),
                          integer(line, "k"),
                          integer(line, "n"),
                          is(line, "dtype", "f32") ? SGB_F32 : SGB_BF16,
                          0};
    SgbDenseRequest request = {.product.size = sizeof request.product};
    must(sgb_layer_product(op, is(line, "tier", "tensor"), &gemm, &request.product));
    request.product.flags |= is(line, "layout", "nk") ? SGB_TRANSPOSE_B : 0;
    must(sgb_dense_check(&request, &sample->problem, &(SgbOutline){0}));
    sample->device = sgb_typical_device(90);
    sample->device.multiprocessors = (int)integer(line, "multiprocessors");
    sample->device.bytes_per_cycle = 1000 * gigabytes / megahertz;
    sample->best = INFINITY;
    for (int i = 0; i < sgb_variant_count; i++) {
        const double microseconds = strtod(value_of(line, variants[i].name), NULL);
        const bool ran =
            microseconds > 0 && sgb_dense_estimate(&sample->device, &sample->problem, &variants[i]) > 0;
        sample->measured[i] = ran ? log(microseconds * megahertz) : 0;
        sample->best = ran ? fmin(sample->best, sample->measured[i]) : sample->best;
    }
    sample_count += isfinite(sample->best) != 0;
}

static void estimate(int variant) {
    for (Sample *s = samples; s < samples + sample_count; s++)
        if (s->measured[variant] > 0)
            s->estimated[variant] = log(sgb_dense_estimate(&s->device, &s->problem, &variants[variant]));
}

// Only differences between variants decide a choice, and most of all among the fast ones. So this is
// mostly the spread of the errors, plus the time lost by a choice that is slightly unsure of itself.
static double loss_of(const Sample *s) {
    double weights = 0, errors = 0, squares = 0, odds = 0, lost = 0, least = INFINITY;
    for (int i = 0; i < sgb_variant_count; i++)
        least = s->measured[i] > 0 ? fmin(least, s->estimated[i]) : least;
    for (int i = 0; i < sgb_variant_count; i++) {
        if (s->measured[i] == 0)
            continue;
        const double behind = s->measured[i] - s->best, error = s->estimated[i] - s->measured[i];
        const double weight = exp(-3 * behind), chance = exp(-50 * (s->estimated[i] - least));
        weights += weight;
        errors += weight * error;
        squares += weight * error * error;
        odds += chance;
        lost += chance * behind * (1 + 10 * behind);
    }
    const double mean = errors / weights;
    return squares / weights - 0.85 * mean * mean + 0.2 * lost / odds;
}

// The last term holds a cost where it was when nothing speaks against that.
static double loss(int variant) {
    float now[COSTS], before[COSTS];
    double sum = 0;
    memcpy(now, &variants[variant].cost, sizeof now);
    memcpy(before, &sgb_variants[variant].cost, sizeof before);
    estimate(variant);
    for (int i = 0; i < sample_count; i++)
        sum += samples[i].measured[variant] > 0 ? loss_of(&samples[i]) : 0;
    for (int i = 0; i < COSTS; i++)
        sum += 0.02 * pow(log((double)now[i] / before[i]), 2);
    return sum;
}

static void improve(int variant, float step) {
    double best = loss(variant);
    for (int attempt = 0; attempt < 2 * COSTS; attempt++) {
        const SgbVariantCost kept = variants[variant].cost;
        float costs[COSTS];
        memcpy(costs, &kept, sizeof costs);
        costs[attempt / 2] *= attempt % 2 ? step : 1 / step;
        memcpy(&variants[variant].cost, costs, sizeof costs);
        const double tried = loss(variant);
        if (tried < best)
            best = tried;
        else
            variants[variant].cost = kept;
    }
    estimate(variant);
}

static double mean_time_lost(void) {
    double sum = 0;
    for (const Sample *s = samples; s < samples + sample_count; s++) {
        int chosen = -1;
        for (int i = 0; i < sgb_variant_count; i++)
            if (s->measured[i] > 0 && (chosen < 0 || s->estimated[i] < s->estimated[chosen]))
                chosen = i;
        sum += chosen < 0 ? 0 : exp(s->measured[chosen] - s->best) - 1;
    }
    return 100 * sum / sample_count;
}

static void read_samples(char **arguments) {
    static char line[16384];
    const double megahertz = strtod(arguments[0], NULL), gigabytes = strtod(arguments[1], NULL);
    FILE *file = fopen(arguments[2], "r");
    if (!file || !(megahertz > 0) || !(gigabytes > 0))
        die("cannot use %s MHz, %s GB/s and the file %s", arguments[0], arguments[1], arguments[2]);
    while (fgets(line, sizeof line, file))
        if (strstr(line, "\"variants\""))
            add_sample(line, megahertz, gigabytes);
    fclose(file);
}

int main(int argc, char **argv) {
    static const float STEPS[] = {1.2F, 1.05F, 1.015F, 1.005F};
    if (argc < 4 || argc % 3 != 1 || sgb_variant_count > MOST_VARIANTS)
        die("usage: fit_costs CLOCK_MHZ MEMORY_GB_PER_S FILE..., for at most %d variants", MOST_VARIANTS);
    memcpy(variants, sgb_variants, (size_t)sgb_variant_count * sizeof *variants);
    for (int i = 1; i < argc; i += 3)
        read_samples(argv + i);
    if (sample_count == 0)
        die("no line has times of variants: run sgb bench with --variants --json");
    for (int i = 0; i < sgb_variant_count; i++)
        estimate(i);
    const double before = mean_time_lost();
    for (int round = 0; round < 80; round++)
        for (int i = 0; i < sgb_variant_count; i++)
            improve(i, STEPS[round % 4]);
    for (const SgbVariant *v = variants; v < variants + sgb_variant_count; v++)
        printf("%-24s {%.2fF, %.2fF, %.0f, %.0f, %.2fF, %.2fF, %.2fF}\n", v->name, v->cost.term,
               v->cost.lone_term, v->cost.output, v->cost.start, v->cost.memory_k, v->cost.memory_n,
               v->cost.term_n);
    printf("%d cases: the choice took %.1f%% longer than the best variant, and now takes %.1f%%\n",
           sample_count, before, mean_time_lost());
    return 0;
}
