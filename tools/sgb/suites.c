#include "suites.h"

#include <stdlib.h>

#include "base/sizes.h"
#include "harness/values.h"

typedef struct {
    int64_t m, k, n;
} Shape;

// Each list ends with zeros.
static const Shape TRAIN[] = {{2048, 768, 3072},   {4096, 1536, 3072}, {2048, 768, 512},  {4096, 4096, 4096},
                              {8192, 4096, 14336}, {16384, 768, 768},  {512, 4096, 4096}, {0}};
static const Shape F32[] = {{2048, 768, 3072},  {4096, 1536, 3072}, {2048, 768, 512},
                            {4096, 4096, 4096}, {16384, 256, 256},  {0}};
static const Shape RAGGED[] = {{4096, 768, 50257}, {1000, 1001, 1003}, {8192, 4096, 16}, {0}};
static const Shape DECODE[] = {{0, 4096, 4096}, {0, 14336, 4096}, {0, 4096, 14336},
                               {0, 4096, 1024}, {0, 768, 3072},   {0}};
static const Shape F32_DECODE[] = {{0, 4096, 4096}, {0, 14336, 4096}, {0, 768, 3072}, {0}};
static const Shape HOST[] = {{128, 256, 256}, {0}};
static const int64_t DECODE_ROWS[] = {1, 16, 64, 128};

static const struct {
    Case like;
    const Shape *shapes;
    int decode_rows; // forward only, in both layouts, with this many of DECODE_ROWS; or 0 for all three
                     // products
} SUITES[] = {
    {{"train", .dtype = SGB_BF16, .tier = SGB_TIER_TENSOR}, TRAIN, 0},
    {{"train", .dtype = SGB_F16, .tier = SGB_TIER_TENSOR}, TRAIN, 0},
    {{"decode", .dtype = SGB_BF16, .tier = SGB_TIER_TENSOR}, DECODE, 4},
    {{"f32", .dtype = SGB_F32}, F32, 0},
    {{"f32-decode", .dtype = SGB_F32}, F32_DECODE, 3},
    {{"typed", .dtype = SGB_BF16}, F32, 0},
    {{"ragged", .dtype = SGB_BF16, .tier = SGB_TIER_TENSOR}, RAGGED, 0},
    {{"portable", .dtype = SGB_BF16, .tier = SGB_TIER_TENSOR, .force = "mma"}, TRAIN, 0},
    {{"host", .dtype = SGB_F32, .host_time = true}, HOST, 0},
    {{"host", .dtype = SGB_BF16, .tier = SGB_TIER_TENSOR, .host_time = true}, HOST, 0},
};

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

static const char *const OPS[] = {
    [SGB_FORWARD] = "forward", [SGB_BACKWARD_DW] = "dw", [SGB_BACKWARD_DX] = "dx", NULL};

const char *op_name(int op) {
    return OPS[op];
}

static void add(Cases *cases, Case like, int op, Shape shape, bool nk) {
    if (cases->count % 64 == 0) {
        cases->at = realloc(cases->at, (size_t)(cases->count + 64) * sizeof *cases->at);
        if (!cases->at)
            die("out of host memory");
    }
    cases->at[cases->count++] = (Case){like.suite, op,      like.dtype, like.tier,  shape.m,
                                       shape.k,    shape.n, nk,         like.force, like.host_time};
}

static void add_suites(Cases *cases, const char *name) {
    static const int ORDER[] = {SGB_FORWARD, SGB_BACKWARD_DX, SGB_BACKWARD_DW};
    for (size_t i = 0; i < SGB_COUNT(SUITES); i++) {
        if (name && strcmp(name, SUITES[i].like.suite) != 0)
            continue;
        for (const Shape *shape = SUITES[i].shapes; shape->k; shape++) {
            for (int j = 0; j < 2 * SUITES[i].decode_rows; j++)
                add(cases, SUITES[i].like, SGB_FORWARD, (Shape){DECODE_ROWS[j / 2], shape->k, shape->n},
                    j % 2);
            for (size_t j = 0; j < SGB_COUNT(ORDER) && !SUITES[i].decode_rows; j++)
                add(cases, SUITES[i].like, ORDER[j], *shape, false);
        }
    }
}

// One of a model's linear layers, with M spread evenly over the octaves from 1 to 8192.
// Below 256 rows it is being served, so only its forward product runs.
static void add_drawn(Cases *cases, Case like, uint64_t *random) {
    const int64_t *model = MODELS[random_between(random, 0, SGB_COUNT(MODELS) - 1)];
    const int64_t width = model[0], layers[][2] = {{width, width},
                                                   {width, model[2]},
                                                   {width, width + 2 * model[2]},
                                                   {width, model[1]},
                                                   {model[1], width}};
    const int64_t *layer = layers[random_between(random, 0, SGB_COUNT(layers) - 1)];
    const int64_t most = INT64_C(1) << random_between(random, 0, 13);
    const int64_t m = random_one_in(random, 2) ? most : random_between(random, most / 2 + 1, most);
    const int op = m < 256 ? SGB_FORWARD : (int)random_between(random, 0, 2);
    add(cases, like, op, (Shape){m, layer[0], layer[1]}, op == SGB_FORWARD && random_one_in(random, 2));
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

static Case typed_case(const Arguments *arguments, const char *suite) {
    Case like = {.suite = suite,
                 .dtype = pick("dtype", arguments->dtype, (const char *const[]){"f32", "bf16", "f16", NULL},
                               SGB_BF16)};
    like.tier =
        pick("tier", arguments->tier, (const char *const[]){"scalar", "tensor", NULL}, like.dtype != SGB_F32);
    if (like.tier == SGB_TIER_TENSOR && like.dtype == SGB_F32)
        usage_error("tensor cores take bf16 or f16, not f32");
    return like;
}

static void add_own(Cases *cases, const Arguments *arguments) {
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
    const int op = pick("op", arguments->op, OPS, SGB_FORWARD);
    const bool nk = pick("layout", arguments->layout, (const char *const[]){"kn", "nk", NULL}, 0);
    if (nk && op != SGB_FORWARD)
        usage_error("--layout nk goes with the forward product");
    add(cases, typed_case(arguments, "shape"), op, (Shape){sizes[0], sizes[1], sizes[2]}, nk);
}

Cases list_cases(const Arguments *arguments) {
    const bool sweeps = arguments->suite && strcmp(arguments->suite, "sweep") == 0;
    if (arguments->shape && arguments->suite)
        usage_error("give --shape or --suite, not both");
    if (!arguments->shape &&
        (arguments->op || arguments->layout || (!sweeps && (arguments->dtype || arguments->tier))))
        usage_error("--op and --layout go with --shape, and --dtype and --tier with that or the sweep");
    Cases cases = {0};
    uint64_t random = arguments->seed;
    if (arguments->shape)
        add_own(&cases, arguments);
    else if (!sweeps)
        add_suites(&cases, arguments->suite);
    while (sweeps && cases.count < arguments->count)
        add_drawn(&cases, typed_case(arguments, "sweep"), &random);
    if (cases.count == 0)
        usage_error("there is no suite '%s'", arguments->suite);
    return cases;
}
