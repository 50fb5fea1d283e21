// Trains a small MLP to predict the next byte of a text, and prints the loss and a digest of its weights.
//
// Every GEMM runs on the engine, in bf16 on tensor cores. The rest runs here, with nothing but
// +, -, * and /, so the digest is the same on a GPU and on the CPU engine of that GPU's arithmetic.
// Build it with -ffp-contract=off, which keeps the compiler from fusing those operations.
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <sgemm_bi.h>

enum {
    BYTES = 256,
    CONTEXT = 4,
    INPUTS = CONTEXT * BYTES,
    HIDDEN = 256,
    BATCH = 128,
    LONGEST_TEXT = 1 << 24
};
static const float LEARNING_RATE = 0.25F, MOMENTUM = 0.9F, LN2 = 0.69314718F;

static const char USAGE[] = "Usage: train_mlp [--device N|cpu|cpu-ampere] [--steps N] [TEXT_FILE]\n"
                            "The defaults are GPU 0, 400 steps and the file LICENSE.\n";

static SgbEngine *engine;

static _Noreturn void fail(int exit_status, const char *what, const char *why) {
    fprintf(stderr, "train_mlp: %s: %s\n", what, why);
    exit(exit_status);
}

static void check(int32_t status) {
    if (status != SGB_OK)
        fail(1, "sgemm-bi failed", sgb_last_error());
}

static void *zeros(size_t count, size_t size) {
    void *memory = calloc(count, size);
    if (!memory)
        fail(1, "calloc", "out of memory");
    return memory;
}

static uint32_t next_random(void) {
    static uint64_t state = 1;
    state = state * 6364136223846793005U + 1442695040888963407U;
    return (uint32_t)(state >> 32);
}

// e^x for x <= 0, as (e^(x/64))^64.
static float exponential(float x) {
    const float t = (x < -40 ? -40 : x) / 64;
    float y = 1 + t * (1 + t / 2 * (1 + t / 3 * (1 + t / 4 * (1 + t / 5))));
    for (int i = 0; i < 6; i++)
        y *= y;
    return y;
}

// ln x for 0 < x <= 1.
static float logarithm(float x) {
    float halvings = 0;
    while (x < 0.7F) {
        x *= 2;
        halvings += 1;
    }
    const float t = (x - 1) / (x + 1);
    return 2 * t * (1 + t * t * (1.0F / 3 + t * t / 5)) - halvings * LN2;
}

// A matrix that is f32 here, and f32 or bf16 on the device.
typedef struct {
    int dtype;
    size_t count;
    float *host;
    uint16_t *rounded;
    uint64_t device;
} Tensor;

static Tensor make_tensor(int dtype, size_t rows, size_t columns) {
    Tensor t = {dtype, rows * columns, zeros(rows * columns, sizeof(float)),
                zeros(rows * columns, sizeof(uint16_t)), 0};
    check(sgb_alloc(engine, t.count * (dtype == SGB_F32 ? 4 : 2), &t.device));
    return t;
}

static void free_tensor(const Tensor *t) {
    check(sgb_free(engine, t->device));
    free(t->host);
    free(t->rounded);
}

static void upload(const Tensor *t) {
    if (t->dtype == SGB_F32) {
        check(sgb_upload(engine, t->device, t->host, t->count * 4));
        return;
    }
    for (size_t i = 0; i < t->count; i++) {
        uint32_t bits;
        memcpy(&bits, &t->host[i], sizeof bits);
        t->rounded[i] = (uint16_t)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
    }
    check(sgb_upload(engine, t->device, t->rounded, t->count * 2));
}

static void download(const Tensor *t) {
    if (t->dtype == SGB_F32) {
        check(sgb_download(engine, t->host, t->device, t->count * 4));
        return;
    }
    check(sgb_download(engine, t->rounded, t->device, t->count * 2));
    for (size_t i = 0; i < t->count; i++) {
        const uint32_t bits = (uint32_t)t->rounded[i] << 16;
        memcpy(&t->host[i], &bits, sizeof bits);
    }
}

// dw and db hold the momentum, onto which the engine adds each step's gradient.
typedef struct {
    int64_t k, n;
    Tensor x, w, bias, y, dy, dw, db;
} Layer;

static Layer make_layer(int k, int n, float scale) {
    const Layer layer = {k,
                         n,
                         make_tensor(SGB_BF16, BATCH, k),
                         make_tensor(SGB_BF16, k, n),
                         make_tensor(SGB_F32, 1, n),
                         make_tensor(SGB_BF16, BATCH, n),
                         make_tensor(SGB_BF16, BATCH, n),
                         make_tensor(SGB_F32, k, n),
                         make_tensor(SGB_F32, 1, n)};
    for (size_t i = 0; i < layer.w.count; i++)
        layer.w.host[i] = scale * ((float)(next_random() >> 8) / (1 << 23) - 1);
    return layer;
}

static void free_layer(const Layer *layer) {
    const Tensor *all[] = {&layer->x, &layer->w, &layer->bias, &layer->y, &layer->dy, &layer->dw, &layer->db};
    for (size_t i = 0; i < 7; i++)
        free_tensor(all[i]);
}

static SgbGemm gemm(const Layer *layer, const Tensor *out, const Tensor *a, const Tensor *b) {
    return (SgbGemm){out->device, a->device, b->device, layer->bias.device, BATCH, layer->k,
                     layer->n,    SGB_BF16,  0};
}

static void forward(const Layer *layer) {
    const SgbGemm y = gemm(layer, &layer->y, &layer->x, &layer->w);
    upload(&layer->x);
    upload(&layer->w);
    upload(&layer->bias);
    check(sgb_forward_tc(engine, &y));
    download(&layer->y);
}

static void descend(const Tensor *parameter, const Tensor *momentum) {
    download(momentum);
    for (size_t i = 0; i < parameter->count; i++) {
        parameter->host[i] -= LEARNING_RATE * momentum->host[i];
        momentum->host[i] *= MOMENTUM;
    }
}

// Takes one step from layer->dy, and gives the gradient of the input if `dx` asks for it.
static void backward(const Layer *layer, const Tensor *dx) {
    const SgbGemm dw = gemm(layer, &layer->dw, &layer->dy, &layer->x),
                  db = gemm(layer, &layer->db, &layer->dy, &layer->x);
    upload(&layer->dy);
    upload(&layer->dw);
    upload(&layer->db);
    check(sgb_backward_dw_tc(engine, &dw));
    check(sgb_backward_db(engine, &db));
    if (dx) {
        const SgbGemm input = gemm(layer, dx, &layer->dy, &layer->w);
        check(sgb_backward_dx_tc(engine, &input));
        download(dx);
    }
    descend(&layer->w, &layer->dw);
    descend(&layer->bias, &layer->db);
}

// One row's share of the mean cross-entropy, and its gradient.
static float cross_entropy(const float *logits, int target, float *gradient) {
    float largest = logits[0], sum = 0;
    for (int i = 1; i < BYTES; i++)
        largest = logits[i] > largest ? logits[i] : largest;
    for (int i = 0; i < BYTES; i++) {
        gradient[i] = exponential(logits[i] - largest);
        sum += gradient[i];
    }
    const float loss = -logarithm(gradient[target] / sum);
    for (int i = 0; i < BYTES; i++)
        gradient[i] = (gradient[i] / sum - (float)(i == target)) / BATCH;
    return loss / BATCH;
}

static float train_step(const Layer *first, const Layer *second, const unsigned char *text, size_t length) {
    int targets[BATCH];
    memset(first->x.host, 0, first->x.count * sizeof(float));
    for (size_t row = 0; row < BATCH; row++) {
        const unsigned char *window = text + next_random() % (length - CONTEXT);
        for (size_t i = 0; i < CONTEXT; i++)
            first->x.host[row * INPUTS + i * BYTES + window[i]] = 1;
        targets[row] = window[CONTEXT];
    }
    forward(first);
    for (size_t i = 0; i < first->y.count; i++)
        second->x.host[i] = first->y.host[i] > 0 ? first->y.host[i] : 0;
    forward(second);

    float loss = 0;
    for (size_t row = 0; row < BATCH; row++)
        loss += cross_entropy(second->y.host + row * BYTES, targets[row], second->dy.host + row * BYTES);

    backward(second, &first->dy);
    for (size_t i = 0; i < first->y.count; i++)
        first->dy.host[i] = first->y.host[i] > 0 ? first->dy.host[i] : 0;
    backward(first, NULL);
    return loss;
}

// FNV-1a.
static uint64_t digest(const Layer *first, const Layer *second) {
    const Tensor *parameters[] = {&first->w, &first->bias, &second->w, &second->bias};
    uint64_t hash = 0xCBF29CE484222325U;
    for (size_t i = 0; i < 4; i++)
        for (size_t byte = 0; byte < parameters[i]->count * sizeof(float); byte++)
            hash = (hash ^ ((const unsigned char *)parameters[i]->host)[byte]) * 0x100000001B3U;
    return hash;
}

static size_t read_text(const char *path, unsigned char *text) {
    FILE *file = fopen(path, "rb");
    if (!file)
        fail(1, path, "cannot be opened");
    const size_t length = fread(text, 1, LONGEST_TEXT, file);
    if (ferror(file) || length <= CONTEXT)
        fail(1, path, "needs at least five bytes that can be read");
    if (fgetc(file) != EOF)
        printf("Training on the first %d bytes of %s\n", LONGEST_TEXT, path);
    fclose(file);
    return length;
}

static int parse_number(const char *text) {
    char *end = NULL;
    const long value = strtol(text, &end, 10);
    if (end == text || *end || value < 0 || value > 100000000)
        fail(2, text, "is not a number from 0 to 100000000");
    return (int)value;
}

static void open_engine(const char *name) {
    const int device = strcmp(name, "cpu") == 0          ? SGB_DEVICE_CPU
                       : strcmp(name, "cpu-ampere") == 0 ? SGB_DEVICE_CPU_AMPERE
                                                         : parse_number(name);
    if (sgb_engine_create(device, &engine) != SGB_OK) {
        fprintf(stderr, "train_mlp: no GPU can be used: %s\n", sgb_last_error());
        fprintf(stderr, "To train on the CPU, add --device cpu (for the bits of sm_90 and later) or --device "
                        "cpu-ampere.\n");
        exit(3);
    }
    SgbEngineInfo info = {.size = sizeof info};
    check(sgb_engine_info(engine, &info));
    printf("%s, %s arithmetic\n", info.name, info.arithmetic == SGB_ARITHMETIC_AMPERE ? "ampere" : "hopper");
}

int main(int argc, char **argv) {
    const char *device = "0", *path = "LICENSE";
    int steps = 400;
    for (int i = 1; i < argc; i++) {
        if (strcmp(argv[i], "--help") == 0)
            return fputs(USAGE, stdout) < 0;
        if (strcmp(argv[i], "--device") == 0 && i + 1 < argc)
            device = argv[++i];
        else if (strcmp(argv[i], "--steps") == 0 && i + 1 < argc)
            steps = parse_number(argv[++i]);
        else if (argv[i][0] == '-')
            fail(2, argv[i], "is not an option, or lacks its value; try --help");
        else
            path = argv[i];
    }
    unsigned char *text = zeros(LONGEST_TEXT, 1);
    const size_t length = read_text(path, text);
    open_engine(device);

    const Layer first = make_layer(INPUTS, HIDDEN, 0.5F), second = make_layer(HIDDEN, BYTES, 0.06F);
    for (int step = 1; step <= steps; step++) {
        const float loss = train_step(&first, &second, text, length);
        if (step == 1 || step % 50 == 0 || step == steps)
            printf("step %4d  loss %.4f\n", step, loss);
        fflush(stdout);
    }
    printf("digest %016" PRIx64 "\n", digest(&first, &second));

    free_layer(&first);
    free_layer(&second);
    sgb_engine_destroy(engine);
    free(text);
    return 0;
}
