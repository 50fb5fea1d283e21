// A language model in C alone. It trains a small Llama on the bytes of a text with AdamW, saves it, and
// generates from it with a paged cache. The weights and the text are the same on a GPU and on the CPU engine
// of that GPU's arithmetic, and a sample does not depend on the batch that it is drawn in.
//
// Weights, gradients and the residual stream are f32. GEMMs and attention take bf16, as under autocast.
// Build it with -ffp-contract=off, so that the compiler leaves the learning rate's arithmetic alone.
#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include <sgemm_bi.h>

enum {
    VOCABULARY = 256,
    HEAD_DIM = 64,
    PAGE = 16,
    MOST_LAYERS = 64,
    MOST_WIDTH = 8192,
    MOST_CONTEXT = 65536
};
enum { F32_BYTES = 4, BF16_BYTES = 2, TOKEN_BYTES = 8 };

static const char USAGE[] =
    "Usage: lm [OPTION VALUE]... [TEXT_FILE]\n"
    "  --device        a GPU's number (0), cpu, or cpu-ampere for the bits of sm_80 to sm_89\n"
    "  --layers, --width, --context   of the model (2, 128, 64); the width is a multiple of 64\n"
    "  --steps, --batch               of training (200, 16 sequences) on TEXT_FILE (LICENSE)\n"
    "  --save          where the trained model goes (lm.bin)\n"
    "  --load          a saved model to start from, with its own sizes; --steps 0 only generates\n"
    "  --prompt, --tokens, --samples  to generate (\"The \", 100, 4)\n"
    "  --sample-batch  how many samples are drawn together (4), which does not change them\n"
    "  --seed          of the weights, the batches and the samples (1)\n";

static const char *device = "0", *text_path = "LICENSE", *save_path = "lm.bin", *load_path, *prompt = "The ";
static int64_t layers = 2, width = 128, context = 64, steps = 200, batch = 16, new_tokens = 100, samples = 4,
               sample_batch = 4, seed = 1;

// ---- Errors and memory

static SgbEngine *engine;

static _Noreturn void fail(int exit_status, const char *what, const char *why) {
    fprintf(stderr, "lm: %s: %s\n", what, why);
    exit(exit_status);
}

static void check(int32_t status) {
    if (status != SGB_OK)
        fail(1, "sgemm-bi failed", sgb_last_error());
}

// Runs an operation on a descriptor with these fields.
#define RUN(call, Descriptor, ...) check(call(engine, &(Descriptor){sizeof(Descriptor), __VA_ARGS__}, NULL))

static void *host_array(int64_t count, size_t size) {
    void *memory = calloc((size_t)count + 1, size);
    if (!memory)
        fail(1, "calloc", "out of memory");
    return memory;
}

static uint64_t allocations[16 * MOST_LAYERS + 32];
static int allocation_count;

static uint64_t device_array(int64_t count, int size) {
    check(sgb_alloc(engine, (uint64_t)(count * size), &allocations[allocation_count]));
    return allocations[allocation_count++];
}

static int64_t larger(int64_t a, int64_t b) {
    return a > b ? a : b;
}

static void fill(uint64_t out, int64_t count, float value) {
    RUN(sgb_copy, SgbCopy, .out = out, .rows = 1, .length = count, .value = value);
}

// ---- The model

// Each layer has its weights, as offsets among all parameters, and what its backward pass needs.
typedef struct {
    int64_t qkv_weight, out_weight, gate_up_weight, down_weight, attention_norm, mlp_norm;
    uint64_t input, middle, input_rstd, middle_rstd, statistics;                      // f32
    uint64_t normed_input, qkv, rotated, attended, normed_middle, gate_up, activated; // bf16
    uint64_t cached_k, cached_v; // bf16 [pages, PAGE, width]
} Layer;

static Layer layer[MOST_LAYERS + 1]; // the one after the last has the final norm's arrays
static int64_t inner, embedding, head, matrix_count, parameter_count;
static uint64_t weights, rounded_weights, gradients, means, squares, cosines, sines, logits;

// Matrices are [outputs, inputs]. They come first, since only they are decayed and rounded.
static void lay_out_parameters(void) {
    int64_t count = 0;
    inner = (8 * width / 3 + 63) / 64 * 64;
    embedding = count, count += VOCABULARY * width;
    head = count, count += VOCABULARY * width;
    for (Layer *l = layer; l < layer + layers; l++) {
        l->qkv_weight = count, count += 3 * width * width;
        l->out_weight = count, count += width * width;
        l->gate_up_weight = count, count += 2 * inner * width;
        l->down_weight = count, count += width * inner;
    }
    matrix_count = count;
    for (Layer *l = layer; l < layer + layers; l++) {
        l->attention_norm = count, count += width;
        l->mlp_norm = count, count += width;
    }
    layer[layers].attention_norm = count;
    parameter_count = count + width;
    weights = device_array(parameter_count, F32_BYTES);
    rounded_weights = device_array(matrix_count, BF16_BYTES);
}

static void allocate_activations(int64_t rows) {
    for (Layer *l = layer; l <= layer + layers; l++) {
        l->input = device_array(rows * width, F32_BYTES);
        l->input_rstd = device_array(rows, F32_BYTES);
        l->normed_input = device_array(rows * width, BF16_BYTES);
    }
    for (Layer *l = layer; l < layer + layers; l++) {
        l->qkv = device_array(rows * 3 * width, BF16_BYTES);
        l->rotated = device_array(rows * 2 * width, BF16_BYTES);
        l->statistics = device_array(rows * 2 * width / HEAD_DIM, F32_BYTES);
        l->attended = device_array(rows * width, BF16_BYTES);
        l->middle = device_array(rows * width, F32_BYTES);
        l->middle_rstd = device_array(rows, F32_BYTES);
        l->normed_middle = device_array(rows * width, BF16_BYTES);
        l->gate_up = device_array(rows * 2 * inner, BF16_BYTES);
        l->activated = device_array(rows * inner, BF16_BYTES);
    }
    logits = device_array(rows * VOCABULARY, BF16_BYTES);
}

// The engine computes them, because the C library's pow and cos differ between machines.
static void make_rotary_tables(int64_t positions) {
    float *numbers = host_array(HEAD_DIM + positions, sizeof(float));
    for (int64_t i = 0; i < HEAD_DIM + positions; i++)
        numbers[i] = i < HEAD_DIM ? -(float)(2 * i % HEAD_DIM) / HEAD_DIM : (float)(i - HEAD_DIM);
    const uint64_t given = device_array(HEAD_DIM + positions, F32_BYTES);
    check(sgb_upload(engine, given, numbers, (HEAD_DIM + positions) * F32_BYTES));
    free(numbers);

    cosines = device_array(positions * HEAD_DIM, F32_BYTES);
    sines = device_array(positions * HEAD_DIM, F32_BYTES);
    const SgbOperand exponents = {given, {0, 1}}, places = {given + 1L * HEAD_DIM * F32_BYTES, {1, 0}},
                     angles = {sines, {HEAD_DIM, 1}};
    const SgbElementwise calls[] = {
        {.function = SGB_FUNCTION_POW, .out = angles, .a = {.value = 10000}, .b = exponents},
        {.function = SGB_FUNCTION_MUL, .out = angles, .a = angles, .b = places},
        {.function = SGB_FUNCTION_COS, .out = {cosines, {HEAD_DIM, 1}}, .a = angles},
        {.function = SGB_FUNCTION_SIN, .out = angles, .a = angles}};
    for (const SgbElementwise *c = calls; c < calls + 4; c++)
        RUN(sgb_elementwise, SgbElementwise, c->out, c->a, c->b, .sizes = {positions, HEAD_DIM}, .rank = 2,
            .function = c->function, .p = 1);
}

static void draw_weights(void) {
    RUN(sgb_random, SgbRandom, .out = weights, .seed = seed, .count = matrix_count,
        .distribution = SGB_RANDOM_NORMAL, .q = 0.02F);
    fill(weights + matrix_count * F32_BYTES, parameter_count - matrix_count, 1);
}

static void round_weights(void) {
    RUN(sgb_copy, SgbCopy, .out = rounded_weights, .x = weights, .rows = 1, .length = matrix_count,
        .out_dtype = SGB_BF16);
}

// ---- The forward pass

// What one pass runs on: `length` tokens of each of `count` sequences, from the same position.
typedef struct {
    uint64_t tokens;
    int64_t count, length, position;
    uint64_t block_table, key_lengths; // with a cache
    int64_t capacity;                  // of a sequence in it
} Pass;

static int64_t rows_of(const Pass *p) {
    return p->count * p->length;
}

// out = residual + x W^T, which is f32 if there is a residual.
static void linear(const Pass *p, uint64_t out, uint64_t x, int64_t weight, int64_t inputs, int64_t outputs,
                   uint64_t residual) {
    RUN(sgb_product, SgbProduct, .out = out, .a = x, .b = rounded_weights + weight * BF16_BYTES,
        .c = residual, .m = rows_of(p), .n = outputs, .k = inputs, .dtype = SGB_BF16,
        .out_dtype = residual ? SGB_F32 : SGB_BF16, .tier = SGB_TIER_TENSOR, .flags = SGB_TRANSPOSE_B);
}

static void rms_norm(const Pass *p, uint64_t out, uint64_t x, int64_t weight, uint64_t rstd) {
    RUN(sgb_rows, SgbRows, .out = out, .x = x, .weight = weights + weight * F32_BYTES, .rstd = rstd,
        .rows = rows_of(p), .length = width, .operation = SGB_ROW_RMS_NORM, .out_dtype = SGB_BF16,
        .epsilon = 1e-5F);
}

// One of the `parts` that lie side by side in each row, as [sequences, heads, positions, HEAD_DIM].
static SgbHeads heads_of(const Pass *p, uint64_t rows, int part, int parts) {
    return (SgbHeads){rows + part * width * BF16_BYTES, p->length * parts * width, HEAD_DIM, parts * width};
}

// Rotates the first two parts, which are the queries and the keys.
static SgbRope rotation(const Pass *p, uint64_t to, int to_parts, uint64_t from, int from_parts) {
    const int64_t skipped = p->position * HEAD_DIM * F32_BYTES;
    return (SgbRope){sizeof(SgbRope),
                     .q_out = heads_of(p, to, 0, to_parts),
                     .q = heads_of(p, from, 0, from_parts),
                     .k_out = heads_of(p, to, 1, to_parts),
                     .k = heads_of(p, from, 1, from_parts),
                     .cos = {cosines + skipped, .row_stride = HEAD_DIM},
                     .sin = {sines + skipped, .row_stride = HEAD_DIM},
                     .batch = p->count,
                     .heads = width / HEAD_DIM,
                     .num_kv_heads = width / HEAD_DIM,
                     .positions = p->length,
                     .head_dim = HEAD_DIM,
                     .dtype = SGB_BF16,
                     .out_dtype = SGB_BF16};
}

static SgbAttention attention_of(const Pass *p, const Layer *l) {
    SgbAttention a = {sizeof a,
                      .out = heads_of(p, l->attended, 0, 1),
                      .q = heads_of(p, l->rotated, 0, 2),
                      .k = heads_of(p, l->rotated, 1, 2),
                      .v = heads_of(p, l->qkv, 2, 3),
                      .statistics = l->statistics,
                      .batch = p->count,
                      .heads = width / HEAD_DIM,
                      .queries = p->length,
                      .keys = p->length,
                      .depth = HEAD_DIM,
                      .causal = 1,
                      .dtype = SGB_BF16,
                      .tier = SGB_TIER_TENSOR,
                      .scale = 0.125F,
                      .end_aligned = 1};
    if (p->block_table) { // this pass's keys and values are appended to the cache
        a.new_k = a.k, a.new_v = a.v, a.new_keys = p->length;
        a.k = (SgbHeads){l->cached_k, PAGE * width, HEAD_DIM, width};
        a.v = (SgbHeads){l->cached_v, PAGE * width, HEAD_DIM, width};
        a.block_table = p->block_table, a.key_lengths = p->key_lengths;
        a.keys = p->capacity, a.pages = p->count * p->capacity / PAGE, a.page_size = PAGE;
        a.window = context; // it was trained on no longer distances
    }
    return a;
}

// A decoding step keeps nothing for a backward pass, so one call does the work of two, with their bits.
static void activate(const Pass *p, const Layer *l) {
    const uint64_t gate = rounded_weights + l->gate_up_weight * BF16_BYTES;
    if (p->position) {
        RUN(sgb_project, SgbProject, .x = l->normed_middle, .first = {l->activated, gate, .n = inner},
            .second = {.weight = gate + inner * width * BF16_BYTES, .n = inner}, .rows = rows_of(p),
            .k = width, .dtype = SGB_BF16, .gated = 1, .settled = 1);
        return;
    }
    linear(p, l->gate_up, l->normed_middle, l->gate_up_weight, width, 2 * inner, 0);
    RUN(sgb_gated, SgbGated, .out = l->activated, .gate = l->gate_up, .up = l->gate_up + inner * BF16_BYTES,
        .rows = rows_of(p), .length = inner, .ld = 2 * inner, .dtype = SGB_BF16);
}

static void forward(const Pass *p) {
    RUN(sgb_copy, SgbCopy, .out = layer[0].input, .x = weights + embedding * F32_BYTES, .indices = p->tokens,
        .rows = rows_of(p), .length = width, .x_rows = VOCABULARY);
    const Layer *l = layer;
    for (; l < layer + layers; l++) {
        const SgbRope rope = rotation(p, l->rotated, 2, l->qkv, 3);
        const SgbAttention attention = attention_of(p, l);
        rms_norm(p, l->normed_input, l->input, l->attention_norm, l->input_rstd);
        linear(p, l->qkv, l->normed_input, l->qkv_weight, width, 3 * width, 0);
        check(sgb_rope(engine, &rope, NULL));
        check(sgb_attention(engine, &attention, NULL));
        linear(p, l->middle, l->attended, l->out_weight, width, width, l->input);

        rms_norm(p, l->normed_middle, l->middle, l->mlp_norm, l->middle_rstd);
        activate(p, l);
        linear(p, l[1].input, l->activated, l->down_weight, inner, width, l->middle);
    }
    rms_norm(p, l->normed_input, l->input, l->attention_norm, l->input_rstd);
    linear(p, logits, l->normed_input, head, width, VOCABULARY, 0);
}

// ---- The backward pass

// The gradients of activations, which all layers share.
static struct {
    uint64_t stream, normed, input;                                              // f32
    uint64_t rounded_stream, activated, gate_up, attended, rotated, qkv, logits; // bf16
} d;

static void allocate_gradients(int64_t rows) {
    gradients = device_array(parameter_count, F32_BYTES);
    d.stream = device_array(rows * width, F32_BYTES);
    d.normed = device_array(rows * width, F32_BYTES);
    d.input = device_array(rows * width, F32_BYTES);
    d.rounded_stream = device_array(rows * width, BF16_BYTES);
    d.activated = device_array(rows * inner, BF16_BYTES);
    d.gate_up = device_array(rows * 2 * inner, BF16_BYTES);
    d.attended = device_array(rows * width, BF16_BYTES);
    d.rotated = device_array(rows * 2 * width, BF16_BYTES);
    d.qkv = device_array(rows * 3 * width, BF16_BYTES);
    d.logits = device_array(rows * VOCABULARY, BF16_BYTES);
}

// dW = dy^T x, and dx = dy W.
static void linear_backward(const Pass *p, uint64_t dx, int dx_dtype, uint64_t dy, uint64_t x, int64_t weight,
                            int64_t inputs, int64_t outputs) {
    RUN(sgb_product, SgbProduct, .out = gradients + weight * F32_BYTES, .a = dy, .b = x, .m = outputs,
        .n = inputs, .k = rows_of(p), .segment = SGB_GRADIENT_SEGMENT, .dtype = SGB_BF16,
        .tier = SGB_TIER_TENSOR, .flags = SGB_TRANSPOSE_A);
    RUN(sgb_product, SgbProduct, .out = dx, .a = dy, .b = rounded_weights + weight * BF16_BYTES,
        .m = rows_of(p), .n = inputs, .k = outputs, .dtype = SGB_BF16, .out_dtype = dx_dtype,
        .tier = SGB_TIER_TENSOR);
}

// Takes d.normed through a norm, and adds it to the residual stream's gradient.
static void rms_norm_backward(const Pass *p, uint64_t x, int64_t weight, uint64_t rstd) {
    RUN(sgb_rows_backward, SgbRows, .out = d.input, .x = x, .weight = weights + weight * F32_BYTES,
        .rstd = rstd, .grad = d.normed, .dweight = gradients + weight * F32_BYTES, .rows = rows_of(p),
        .length = width, .operation = SGB_ROW_RMS_NORM);
    RUN(sgb_elementwise, SgbElementwise, .out = {d.stream, {1}}, .a = {d.stream, {1}}, .b = {d.input, {1}},
        .sizes = {rows_of(p) * width}, .rank = 1, .function = SGB_FUNCTION_ADD, .p = 1);
    RUN(sgb_copy, SgbCopy, .out = d.rounded_stream, .x = d.stream, .rows = 1, .length = rows_of(p) * width,
        .out_dtype = SGB_BF16);
}

// From d.logits. `order` has the rows that a stable sort by token gives, and `sorted` their tokens.
static void backward(const Pass *p, uint64_t sorted, uint64_t order) {
    const Layer *l = layer + layers;
    fill(d.stream, rows_of(p) * width, 0);
    linear_backward(p, d.normed, SGB_F32, d.logits, l->normed_input, head, width, VOCABULARY);
    rms_norm_backward(p, l->input, l->attention_norm, l->input_rstd);
    while (l > layer) {
        l--;
        linear_backward(p, d.activated, SGB_BF16, d.rounded_stream, l->activated, l->down_weight, inner,
                        width);
        RUN(sgb_gated_backward, SgbGated, .gate = l->gate_up, .up = l->gate_up + inner * BF16_BYTES,
            .grad = d.activated, .dgate = d.gate_up, .dup = d.gate_up + inner * BF16_BYTES,
            .rows = rows_of(p), .length = inner, .ld = 2 * inner, .dtype = SGB_BF16);
        linear_backward(p, d.normed, SGB_F32, d.gate_up, l->normed_middle, l->gate_up_weight, width,
                        2 * inner);
        rms_norm_backward(p, l->middle, l->mlp_norm, l->middle_rstd);

        const SgbRope rope = rotation(p, d.qkv, 3, d.rotated, 2);
        SgbAttention attention = attention_of(p, l);
        attention.dout = heads_of(p, d.attended, 0, 1);
        attention.dq = heads_of(p, d.rotated, 0, 2);
        attention.dk = heads_of(p, d.rotated, 1, 2);
        attention.dv = heads_of(p, d.qkv, 2, 3);
        linear_backward(p, d.attended, SGB_BF16, d.rounded_stream, l->attended, l->out_weight, width, width);
        check(sgb_attention_backward(engine, &attention, NULL));
        check(sgb_rope_backward(engine, &rope, NULL));
        linear_backward(p, d.normed, SGB_F32, d.qkv, l->normed_input, l->qkv_weight, width, 3 * width);
        rms_norm_backward(p, l->input, l->attention_norm, l->input_rstd);
    }
    fill(gradients + embedding * F32_BYTES, VOCABULARY * width, 0);
    RUN(sgb_scatter_add, SgbScatter, .out = gradients + embedding * F32_BYTES, .x = d.stream,
        .targets = sorted, .sources = order, .out_rows = VOCABULARY, .count = rows_of(p), .width = width,
        .alpha = 1);
}

// ---- Training

static uint32_t next_random(uint64_t *state) {
    *state = *state * 6364136223846793005U + 1442695040888963407U;
    return (uint32_t)(*state >> 32);
}

enum { INPUTS, TARGETS, SORTED, ORDER, LISTS };

// Fills the LISTS, each of batch * context numbers, from windows of the text.
static void draw_batch(const unsigned char *text, int64_t length, uint64_t *random, int64_t *lists) {
    const int64_t rows = batch * context;
    int64_t starts[VOCABULARY + 1] = {0};
    for (int64_t row = 0; row < rows;) {
        const unsigned char *window = text + next_random(random) % (length - context);
        for (int64_t i = 0; i < context; i++, row++) {
            lists[INPUTS * rows + row] = window[i];
            lists[TARGETS * rows + row] = window[i + 1];
            starts[window[i] + 1]++;
        }
    }
    for (int token = 1; token < VOCABULARY; token++)
        starts[token] += starts[token - 1];
    for (int64_t row = 0; row < rows; row++) {
        const int64_t token = lists[INPUTS * rows + row], place = starts[token]++;
        lists[SORTED * rows + place] = token;
        lists[ORDER * rows + place] = row;
    }
}

// The rate rises for a tenth of the steps, and falls to a tenth.
static void adamw(int64_t step) {
    static double beta1_power = 1, beta2_power = 1;
    const double beta1 = 0.9, beta2 = 0.95, done = (double)step / (double)steps,
                 rate = 0.4 / (double)width * (done < 0.1 ? 10 * done : 1.1 - done);
    beta1_power *= beta1, beta2_power *= beta2;
    for (int norms = 0; norms < 2; norms++) {
        const int64_t first = norms * matrix_count * F32_BYTES;
        RUN(sgb_adam, SgbAdam, .parameter = weights + first, .grad = gradients + first, .mean = means + first,
            .square = squares + first, .count = norms ? parameter_count - matrix_count : matrix_count,
            .grad_factor = 1, .shrink = (float)(norms ? 1 : 1 - 0.1 * rate),
            .mean_weight = (float)(1 - beta1), .beta2 = (float)beta2, .square_weight = (float)(1 - beta2),
            .correction = (float)sqrt(1 - beta2_power), .epsilon = 1e-8F,
            .step_size = (float)(rate / (1 - beta1_power)));
    }
    round_weights();
}

static double seconds_when_idle(void) {
    struct timespec now;
    check(sgb_engine_synchronize(engine));
    timespec_get(&now, TIME_UTC);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static void train(const unsigned char *text, int64_t length) {
    const int64_t rows = batch * context, list_bytes = rows * TOKEN_BYTES;
    int64_t *host_lists = host_array(LISTS * rows, TOKEN_BYTES);
    const uint64_t lists = device_array(LISTS * rows, TOKEN_BYTES), mean = device_array(1, F32_BYTES);
    const Pass pass = {lists + INPUTS * list_bytes, batch, context};
    const SgbLogProbs scores = {sizeof scores,
                                .out = device_array(rows, F32_BYTES),
                                .logits = logits,
                                .tokens = lists + TARGETS * list_bytes,
                                .statistics = device_array(2 * rows, F32_BYTES),
                                .grad = device_array(rows, F32_BYTES),
                                .dlogits = d.logits,
                                .rows = rows,
                                .vocabulary = VOCABULARY,
                                .dtype = SGB_BF16,
                                .temperature = 1};
    fill(scores.grad, rows, -1.0F / (float)rows); // the loss is the mean of minus the scores
    fill(means = device_array(parameter_count, F32_BYTES), parameter_count, 0);
    fill(squares = device_array(parameter_count, F32_BYTES), parameter_count, 0);

    uint64_t random = seed;
    double start = 0;
    for (int64_t step = 1; step <= steps; step++) {
        draw_batch(text, length, &random, host_lists);
        check(sgb_upload(engine, lists, host_lists, LISTS * list_bytes));
        forward(&pass);
        check(sgb_log_probs(engine, &scores, NULL));
        check(sgb_log_probs_backward(engine, &scores, NULL));
        backward(&pass, lists + SORTED * list_bytes, lists + ORDER * list_bytes);
        adamw(step);
        if (step == 1 || step % 20 == 0 || step == steps) {
            float score = 0;
            RUN(sgb_rows, SgbRows, .out = mean, .x = scores.out, .rows = 1, .length = rows,
                .operation = SGB_ROW_MEAN);
            check(sgb_download(engine, &score, mean, sizeof score));
            if (!isfinite(score))
                fail(1, "training diverged", "the loss is not finite, so nothing is saved");
            printf("step %4" PRId64 "  loss %.4f\n", step, -score);
            fflush(stdout);
        }
        if (step == 1) // which compiles the kernels
            start = seconds_when_idle();
    }
    if (steps > 1)
        fprintf(stderr, "trained at %.0f tokens a second\n",
                (double)((steps - 1) * rows) / (seconds_when_idle() - start));
    free(host_lists);
}

// ---- Generation

// FNV-1a.
static uint64_t digest(const void *bytes, int64_t count) {
    uint64_t hash = 0xCBF29CE484222325U;
    for (int64_t i = 0; i < count; i++)
        hash = (hash ^ ((const unsigned char *)bytes)[i]) * 0x100000001B3U;
    return hash;
}

// Draws the samples from `first` on, into rows of `texts`. `pass` has their number and the cache.
static void sample(Pass pass, int64_t first, const SgbSample *draw, unsigned char *texts) {
    const int64_t pages = pass.capacity / PAGE, prompt_length = (int64_t)strlen(prompt);
    int32_t *numbers = host_array(pass.count * pages, sizeof(int32_t));
    int64_t *longs = host_array(pass.count * prompt_length, sizeof(int64_t));
    // As if pages were handed out in turn while the sequences grow.
    for (int64_t i = 0; i < pass.count * pages; i++)
        numbers[i] = (int32_t)(i % pages * pass.count + i / pages);
    check(sgb_upload(engine, pass.block_table, numbers, pass.count * pages * sizeof(int32_t)));
    for (int64_t i = 0; i < pass.count; i++)
        longs[i] = seed << 32 | (first + i);
    check(sgb_upload(engine, draw->seeds, longs, pass.count * sizeof(int64_t)));
    for (int64_t i = 0; i < pass.count * prompt_length; i++)
        longs[i] = (unsigned char)prompt[i % prompt_length];
    check(sgb_upload(engine, pass.tokens, longs, pass.count * prompt_length * TOKEN_BYTES));

    pass.length = prompt_length;
    for (int64_t made = 0; made < new_tokens; made++, pass.position += pass.length, pass.length = 1) {
        for (int64_t i = 0; i < pass.count; i++)
            numbers[i] = (int32_t)pass.position, longs[i] = made;
        check(sgb_upload(engine, pass.key_lengths, numbers, pass.count * sizeof(int32_t)));
        check(sgb_upload(engine, draw->positions, longs, pass.count * sizeof(int64_t)));
        forward(&pass);
        SgbSample from_last_rows = *draw;
        from_last_rows.logits = logits + (pass.length - 1) * VOCABULARY * BF16_BYTES;
        from_last_rows.rows = pass.count, from_last_rows.row_stride = pass.length * VOCABULARY;
        check(sgb_sample(engine, &from_last_rows, NULL));
        check(sgb_download(engine, longs, pass.tokens, pass.count * TOKEN_BYTES));
        for (int64_t i = 0; i < pass.count; i++) {
            if (longs[i] < 0)
                fail(1, "cannot sample", "the model's logits are not finite");
            texts[(first + i) * new_tokens + made] = (unsigned char)longs[i];
        }
    }
    free(numbers);
    free(longs);
}

static void generate(int64_t capacity) {
    unsigned char *texts = host_array(samples * new_tokens, 1);
    Pass pass = {.tokens = device_array(sample_batch * (int64_t)strlen(prompt), TOKEN_BYTES),
                 .block_table = device_array(sample_batch * capacity / PAGE, sizeof(int32_t)),
                 .key_lengths = device_array(sample_batch, sizeof(int32_t)),
                 .capacity = capacity};
    const SgbSample draw = {sizeof draw,
                            .tokens = pass.tokens,
                            .seeds = device_array(sample_batch, sizeof(int64_t)),
                            .positions = device_array(sample_batch, sizeof(int64_t)),
                            .vocabulary = VOCABULARY,
                            .dtype = SGB_BF16,
                            .temperature = 0.8F,
                            .top_p = 0.95F};
    for (Layer *l = layer; l < layer + layers; l++) {
        l->cached_k = device_array(sample_batch * capacity * width, BF16_BYTES);
        l->cached_v = device_array(sample_batch * capacity * width, BF16_BYTES);
    }
    for (int64_t first = 0; first < samples; first += sample_batch) {
        pass.count = samples - first < sample_batch ? samples - first : sample_batch;
        sample(pass, first, &draw, texts);
    }
    for (int64_t i = 0; i < samples; i++) {
        printf("--- sample %" PRId64 "\n%s", i + 1, prompt);
        for (const unsigned char *c = texts + i * new_tokens; c < texts + (i + 1) * new_tokens; c++)
            putchar(*c >= ' ' || *c == '\n' || *c == '\t' ? *c : '?');
        putchar('\n');
    }
    printf("---\ntext digest %016" PRIx64 "\n", digest(texts, samples * new_tokens));
    free(texts);
}

// ---- Files

// A saved model is this, and then its f32 parameters.
typedef struct {
    char magic[8];
    int64_t layers, width, context;
    uint64_t digest;
} Header;

static const char MAGIC[8] = "sgb-lm1";

static FILE *open_file(const char *path, const char *mode) {
    FILE *file = fopen(path, mode);
    if (!file)
        fail(1, path, strerror(errno));
    return file;
}

// Without a byte order mark or the CR of a CRLF, so that it is the same text however it was saved.
static unsigned char *read_text(int64_t *length) {
    FILE *file = open_file(text_path, "rb");
    unsigned char *text = NULL;
    int64_t count = 0, room = 0;
    for (int c = getc(file); c != EOF; c = getc(file)) {
        if (c == 0 || c == 0xFE || c == 0xFF)
            fail(1, text_path, "is binary or UTF-16; save it as UTF-8");
        if (count == room && (room > UINT32_MAX / 2 || !(text = realloc(text, room = 2 * room + 4096))))
            fail(1, text_path, "is too long to hold in memory");
        count -= c == '\n' && count > 0 && text[count - 1] == '\r';
        text[count++] = (unsigned char)c;
        if (count == 3 && memcmp(text, "\xEF\xBB\xBF", 3) == 0)
            count = 0;
    }
    if (ferror(file))
        fail(1, text_path, strerror(errno));
    fclose(file);
    if (count <= context) {
        char why[100];
        snprintf(why, sizeof why, "is too short: it has %" PRId64 " bytes, and a sequence needs %" PRId64,
                 count, context + 1);
        fail(1, text_path, count ? why : "is empty");
    }
    *length = count;
    return text;
}

static bool read_header(FILE *file, Header *h) {
    return fread(h, sizeof *h, 1, file) == 1 && memcmp(h->magic, MAGIC, sizeof MAGIC) == 0 &&
           h->layers >= 1 && h->layers <= MOST_LAYERS && h->width >= 1 && h->width <= MOST_WIDTH &&
           h->width % HEAD_DIM == 0 && h->context >= 1 && h->context <= MOST_CONTEXT;
}

static void load_weights(FILE *file, const Header *header) {
    float *values = host_array(parameter_count, F32_BYTES);
    if (fread(values, F32_BYTES, parameter_count, file) != (size_t)parameter_count ||
        digest(values, parameter_count * F32_BYTES) != header->digest)
        fail(1, load_path, "is cut short or damaged");
    check(sgb_upload(engine, weights, values, parameter_count * F32_BYTES));
    fclose(file);
    free(values);
}

// A model is written there and then renamed, so that a failure leaves the one before.
static char unfinished_path[4096];

// Before training, whose result would otherwise be lost.
static void check_saving(void) {
    FILE *old = fopen(save_path, "rb");
    if (old && !read_header(old, &(Header){0}))
        fail(1, save_path, "is not a saved model, and will not be overwritten");
    if (old)
        fclose(old);
    if (!*save_path || snprintf(unfinished_path, sizeof unfinished_path, "%s.unfinished", save_path) >=
                           (int)sizeof unfinished_path)
        fail(2, "--save", "is empty or too long");
    fclose(open_file(unfinished_path, "wb"));
    remove(unfinished_path);
}

static void report_weights(bool saves) {
    float *values = host_array(parameter_count, F32_BYTES);
    check(sgb_download(engine, values, weights, parameter_count * F32_BYTES));
    Header header = {{0}, layers, width, context, digest(values, parameter_count * F32_BYTES)};
    memcpy(header.magic, MAGIC, sizeof MAGIC);
    printf("weights digest %016" PRIx64 "\n", header.digest);
    if (saves) {
        FILE *file = open_file(unfinished_path, "wb");
        if (fwrite(&header, sizeof header, 1, file) != 1 ||
            fwrite(values, F32_BYTES, parameter_count, file) != (size_t)parameter_count ||
            fclose(file) != 0 || rename(unfinished_path, save_path) != 0)
            fail(1, save_path, strerror(errno));
        fprintf(stderr, "saved to %s\n", save_path);
    }
    free(values);
}

// ---- The program

static int64_t parse_number(const char *option, const char *text, int64_t least, int64_t most) {
    char *end = NULL, why[100];
    const int64_t value = strtoll(text, &end, 10);
    snprintf(why, sizeof why, "needs a number from %" PRId64 " to %" PRId64, least, most);
    if (end == text || *end || value < least || value > most)
        fail(2, option, why);
    return value;
}

static void parse_options(int argc, char **argv) {
    static const struct Option {
        const char *name, **text;
        int64_t *number, least, most;
    } OPTIONS[] = {{"--device", &device},
                   {"--save", &save_path},
                   {"--load", &load_path},
                   {"--prompt", &prompt},
                   {"--layers", NULL, &layers, 1, MOST_LAYERS},
                   {"--width", NULL, &width, HEAD_DIM, MOST_WIDTH},
                   {"--context", NULL, &context, 1, MOST_CONTEXT},
                   {"--steps", NULL, &steps, 0, INT32_MAX},
                   {"--batch", NULL, &batch, 1, 4096},
                   {"--tokens", NULL, &new_tokens, 1, 1 << 20},
                   {"--samples", NULL, &samples, 0, 4096},
                   {"--sample-batch", NULL, &sample_batch, 1, 4096},
                   {"--seed", NULL, &seed, 0, INT32_MAX},
                   {NULL}};
    for (int i = 1, has_text = 0; i < argc; i++) {
        const struct Option *option = OPTIONS;
        while (option->name && strcmp(option->name, argv[i]) != 0)
            option++;
        if (strcmp(argv[i], "--help") == 0)
            exit(fputs(USAGE, stdout) < 0);
        if (argv[i][0] != '-' && has_text++)
            fail(2, argv[i], "is a second text file, and only one is taken; try --help");
        else if (argv[i][0] != '-')
            text_path = argv[i];
        else if (!option->name || ++i == argc)
            fail(2, option->name ? option->name : argv[i],
                 "is not an option, or lacks its value; try --help");
        else if (option->text)
            *option->text = argv[i];
        else
            *option->number = parse_number(option->name, argv[i], option->least, option->most);
    }
    if (width % HEAD_DIM)
        fail(2, "--width", "needs a multiple of 64");
    if (!*prompt)
        fail(2, "--prompt", "needs at least one byte");
}

static void open_engine(int64_t rows) {
    const SgbEngineOptions options = {
        sizeof options,
        .device = strcmp(device, "cpu") == 0          ? SGB_DEVICE_CPU
                  : strcmp(device, "cpu-ampere") == 0 ? SGB_DEVICE_CPU_AMPERE
                                                      : (int32_t)parse_number("--device", device, 0, 1023),
        .scratch_bytes = (64 << 20) + 2 * rows * width, // attention and the scatter need some for each row
        .flags = SGB_ENGINE_ON_DEMAND | SGB_ENGINE_SPECIALIZED};
    if (sgb_engine_create_with(&options, &engine) != SGB_OK) {
        fprintf(stderr, "lm: no GPU can be used: %s\nTo run on the CPU, add --device cpu.\n",
                sgb_last_error());
        exit(3);
    }
    SgbEngineInfo info = {.size = sizeof info};
    check(sgb_engine_info(engine, &info));
    fprintf(stderr, "%s, %s arithmetic\n", info.name,
            info.arithmetic == SGB_ARITHMETIC_AMPERE ? "ampere" : "hopper");
}

int main(int argc, char **argv) {
    parse_options(argc, argv);
    Header header = {0};
    FILE *saved = load_path ? open_file(load_path, "rb") : NULL;
    if (saved && !read_header(saved, &header))
        fail(1, load_path, "is not a saved model");
    if (saved)
        layers = header.layers, width = header.width, context = header.context;
    int64_t length = 0;
    unsigned char *text = steps ? read_text(&length) : NULL;
    if (steps)
        check_saving();

    const int64_t prompt_length = (int64_t)strlen(prompt),
                  capacity = (prompt_length + new_tokens + PAGE - 1) / PAGE * PAGE,
                  rows = larger(steps ? batch * context : 0, sample_batch * prompt_length);
    open_engine(rows);
    lay_out_parameters();
    allocate_activations(rows);
    make_rotary_tables(larger(context, capacity));
    if (saved)
        load_weights(saved, &header);
    else
        draw_weights();
    round_weights();

    if (steps) {
        allocate_gradients(batch * context);
        train(text, length);
    }
    report_weights(steps > 0);
    generate(capacity);

    while (allocation_count)
        check(sgb_free(engine, allocations[--allocation_count]));
    sgb_engine_destroy(engine);
    free(text);
    return 0;
}
