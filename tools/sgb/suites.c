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
// K is the batch.
static const Shape QR[] = {
    {32, 1024, 32}, {64, 256, 64}, {128, 64, 128}, {512, 16, 512}, {1024, 64, 32}, {512, 640, 512}, {0}};
static const Shape QUANTIZED[] = {{0, 4096, 14336}, {0, 14336, 4096}, {0, 8192, 8192}, {0}};
static const Shape BINARY[] = {{32, 1024, 1024},   {32, 2048, 2048},   {128, 5120, 13824}, {128, 13824, 5120},
                               {128, 8192, 22016}, {128, 22016, 8192}, {8192, 8192, 8192}, {0}};

static const struct {
    Case like;
    const Shape *shapes;
    // For shapes without an M. Dense ones then run the forward product in both layouts, and otherwise all
    // three.
    int64_t rows[5];
} SUITES[] = {
    {{"train", .dtype = SGB_BF16, .tier = SGB_TIER_TENSOR}, TRAIN},
    {{"train", .dtype = SGB_F16, .tier = SGB_TIER_TENSOR}, TRAIN},
    {{"decode", .dtype = SGB_BF16, .tier = SGB_TIER_TENSOR}, DECODE, {1, 16, 64, 128}},
    {{"f32", .dtype = SGB_F32}, F32},
    {{"f32-decode", .dtype = SGB_F32}, F32_DECODE, {1, 16, 64}},
    {{"typed", .dtype = SGB_BF16}, F32},
    {{"ragged", .dtype = SGB_BF16, .tier = SGB_TIER_TENSOR}, RAGGED},
    {{"portable", .dtype = SGB_BF16, .tier = SGB_TIER_TENSOR, .force = "mma"}, TRAIN},
    {{"host", .dtype = SGB_F32, .host_time = true}, HOST},
    {{"host", .dtype = SGB_BF16, .tier = SGB_TIER_TENSOR, .host_time = true}, HOST},
    {{"fp8", .dtype = SGB_BF16, .tier = SGB_TIER_TENSOR, .family = SGB_FAMILY_QUANTIZED,
      .format = SGB_FORMAT_FP8},
     QUANTIZED,
     {1, 16, 64, 2048}},
    {{"fp4", .dtype = SGB_BF16, .tier = SGB_TIER_TENSOR, .family = SGB_FAMILY_QUANTIZED,
      .format = SGB_FORMAT_FP4},
     QUANTIZED,
     {1, 16, 64, 2048}},
    {{"binary", .dtype = SGB_F16, .tier = SGB_TIER_TENSOR, .family = SGB_FAMILY_BINARY}, BINARY},
    {{"qr", .dtype = SGB_F32, .family = SGB_FAMILY_QR}, QR},
    {{"qr", .dtype = SGB_F64, .family = SGB_FAMILY_QR}, QR},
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

const char *op_name(const Case *of) {
    return of->family == SGB_FAMILY_QR ? "factor" : OPS[of->op];
}

static void add(Cases *cases, Case like, int op, Shape shape, bool nk) {
    if (cases->count % 64 == 0) {
        cases->at = realloc(cases->at, (size_t)(cases->count + 64) * sizeof *cases->at);
        if (!cases->at)
            die("out of host memory");
    }
    like.op = op;
    like.m = shape.m;
    like.k = shape.k;
    like.n = shape.n;
    like.nk = nk;
    cases->at[cases->count++] = like;
}

static void add_shape(Cases *cases, Case like, Shape shape, const int64_t *rows) {
    static const int ORDER[] = {SGB_FORWARD, SGB_BACKWARD_DX, SGB_BACKWARD_DW};
    for (; *rows; rows++)
        for (int nk = like.family != 0; nk < 2; nk++)
            add(cases, like, SGB_FORWARD, (Shape){*rows, shape.k, shape.n}, nk);
    for (size_t i = 0; shape.m && i < (like.family ? 1 : SGB_COUNT(ORDER)); i++)
        add(cases, like, ORDER[i], shape,
            like.family == SGB_FAMILY_QUANTIZED || like.family == SGB_FAMILY_BINARY);
}

// With an `own` shape, the suite only says what to run on it.
static void add_suites(Cases *cases, const char *name, const Shape *own) {
    for (size_t i = 0; i < SGB_COUNT(SUITES); i++) {
        if (name && strcmp(name, SUITES[i].like.suite) != 0)
            continue;
        if (own)
            add_shape(cases, SUITES[i].like, *own, (const int64_t[]){0});
        for (const Shape *shape = SUITES[i].shapes; !own && shape->k; shape++)
            add_shape(cases, SUITES[i].like, *shape, SUITES[i].rows);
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
    if (arguments->suite) {
        add_suites(cases, arguments->suite, &(Shape){sizes[0], sizes[1], sizes[2]});
        return;
    }
    const int op = pick("op", arguments->op, OPS, SGB_FORWARD);
    const bool nk = pick("layout", arguments->layout, (const char *const[]){"kn", "nk", NULL}, 0);
    if (nk && op != SGB_FORWARD)
        usage_error("--layout nk goes with the forward product");
    add(cases, typed_case(arguments, "shape"), op, (Shape){sizes[0], sizes[1], sizes[2]}, nk);
}

Cases list_cases(const Arguments *arguments) {
    const bool sweeps = arguments->suite && strcmp(arguments->suite, "sweep") == 0;
    const bool own = arguments->shape && !arguments->suite;
    if (arguments->shape && sweeps)
        usage_error("the sweep draws its own shapes");
    if (!own && (arguments->op || arguments->layout || (!sweeps && (arguments->dtype || arguments->tier))))
        usage_error("--op and --layout go with --shape alone, and --dtype and --tier with that or the sweep");
    Cases cases = {0};
    uint64_t random = arguments->seed;
    if (arguments->shape)
        add_own(&cases, arguments);
    else if (!sweeps)
        add_suites(&cases, arguments->suite, NULL);
    while (sweeps && cases.count < arguments->count)
        add_drawn(&cases, typed_case(arguments, "sweep"), &random);
    if (cases.count == 0)
        usage_error("there is no suite '%s'", arguments->suite);
    return cases;
}
