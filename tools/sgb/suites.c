#include "suites.h"

#include <stdio.h>
#include <stdlib.h>

#include "cases/dense.h"

// Width, feed-forward width and key width of published transformers.
static const int64_t MODELS[][3] = {
    {512, 2048, 512},    // T5 small
    {768, 3072, 768},    // GPT-2
    {1024, 4096, 1024},  // BERT large
    {1280, 5120, 1280},  // GPT-2 large
    {1600, 6400, 1600},  // GPT-2 XL
    {2048, 8192, 512},   // Llama 3.2 1B
    {2304, 9216, 1024},  // Gemma 2 2B
    {2560, 10240, 2560}, // Phi-2
    {3072, 8192, 1024},  // Llama 3.2 3B
    {3584, 14336, 2048}, // Gemma 2 9B
    {4096, 11008, 4096}, // Llama 2 7B
    {4096, 14336, 1024}, // Llama 3 8B
    {4096, 16384, 4096}, // GPT-J
    {5120, 13824, 5120}, // Llama 2 13B
};

void print_suites(void) {
    const char *last = "";
    for (int op = 0; op < SGB_OP_COUNT; op++)
        for (const Row *row = op_rows(op); row->name; row++)
            if (row->use == TIMED && strcmp(row->name, last) != 0)
                printf(" %s", last = row->name);
}

static void add(Jobs *jobs, uint32_t family, Row row, Shape shape) {
    jobs->at = realloc(jobs->at, (size_t)(jobs->count + row.count) * sizeof *jobs->at);
    if (!jobs->at)
        die("out of host memory");
    for (int i = 0; i < row.count; i++)
        jobs->at[jobs->count++] = (Job){family, row, shape, i};
}

// With an `own` shape, the suite only says what to run on it.
static void add_suites(Jobs *jobs, const char *name, const Shape *own) {
    for (int op = 0; op < SGB_OP_COUNT; op++)
        for (const Row *row = op_rows(op); row->name; row++) {
            if (row->use != TIMED || (name && strcmp(name, row->name) != 0))
                continue;
            if (own)
                add(jobs, sgb_ops[op]->family, *row, *own);
            for (const Shape *shape = row->shapes; !own && shape->k; shape++)
                add(jobs, sgb_ops[op]->family, *row, *shape);
        }
}

// One of a model's linear layers, with M spread evenly over the octaves from 1 to 8192.
// Below 256 rows it is being served, so only its forward GEMM runs.
static void add_drawn(Jobs *jobs, Layer layer, uint64_t *random) {
    const int64_t *model = MODELS[random_between(random, 0, SGB_COUNT(MODELS) - 1)];
    const int64_t width = model[0], layers[][2] = {{width, width},
                                                   {width, model[2]},
                                                   {width, width + 2 * model[2]},
                                                   {width, model[1]},
                                                   {model[1], width}};
    const int64_t *sides = layers[random_between(random, 0, SGB_COUNT(layers) - 1)];
    const int64_t most = INT64_C(1) << random_between(random, 0, 13);
    const int64_t m = random_one_in(random, 2) ? most : random_between(random, most / 2 + 1, most);
    layer.operation = m < 256 ? SGB_FORWARD : (int)random_between(random, 0, 2);
    layer.nk = layer.operation == SGB_FORWARD && random_one_in(random, 2);
    add(jobs, SGB_FAMILY_DENSE, layer_row("sweep", layer), (Shape){m, sides[0], sides[1]});
}

// The index of `value` among the names, which end with NULL.
static int pick(const char *option, const char *value, const char *const *names, int otherwise) {
    for (int i = 0; value && names[i]; i++)
        if (strcmp(value, names[i]) == 0)
            return i;
    if (value)
        usage_error("--%s cannot be '%s'", option, value);
    return otherwise;
}

static Layer typed_layer(const Arguments *arguments) {
    Layer like = {.dtype = pick("dtype", arguments->dtype, (const char *const[]){"f32", "bf16", "f16", NULL},
                                SGB_BF16)};
    like.tier =
        pick("tier", arguments->tier, (const char *const[]){"scalar", "tensor", NULL}, like.dtype != SGB_F32);
    if (like.tier == SGB_TIER_TENSOR && like.dtype == SGB_F32)
        usage_error("tensor cores take bf16 or f16, not f32");
    return like;
}

static void add_own(Jobs *jobs, const Arguments *arguments) {
    int64_t sizes[3];
    const char *text = arguments->shape;
    for (int i = 0; i < 3; i++) {
        char *end = NULL;
        sizes[i] = strtoll(text, &end, 10);
        if (sizes[i] < 1 || sizes[i] > 1 << 28 || *end != (i < 2 ? ',' : '\0'))
            usage_error("--shape is '%s', not three sizes from 1 to 2^28 such as 512,4096,4096",
                        arguments->shape);
        text = end + 1;
    }
    if (arguments->suite) {
        add_suites(jobs, arguments->suite, &(Shape){sizes[0], sizes[1], sizes[2]});
        return;
    }
    Layer layer = typed_layer(arguments);
    layer.operation = pick("op", arguments->op, LAYER_OPERATIONS, SGB_FORWARD);
    layer.nk = pick("layout", arguments->layout, (const char *const[]){"kn", "nk", NULL}, 0);
    if (layer.nk && layer.operation != SGB_FORWARD)
        usage_error("--layout nk goes with the forward GEMM");
    add(jobs, SGB_FAMILY_DENSE, layer_row("shape", layer), (Shape){sizes[0], sizes[1], sizes[2]});
}

Jobs list_jobs(const Arguments *arguments) {
    const bool sweeps = arguments->suite && strcmp(arguments->suite, "sweep") == 0;
    const bool own = arguments->shape && !arguments->suite;
    if (arguments->shape && sweeps)
        usage_error("the sweep draws its own shapes");
    if (!own && (arguments->op || arguments->layout || (!sweeps && (arguments->dtype || arguments->tier))))
        usage_error("--op and --layout go with --shape alone, and --dtype and --tier with that or the sweep");
    Jobs jobs = {0};
    uint64_t random = arguments->seed;
    if (arguments->shape)
        add_own(&jobs, arguments);
    else if (!sweeps)
        add_suites(&jobs, arguments->suite, NULL);
    while (sweeps && jobs.count < arguments->count)
        add_drawn(&jobs, typed_layer(arguments), &random);
    if (jobs.count == 0)
        usage_error("there is no suite '%s'", arguments->suite);
    return jobs;
}
