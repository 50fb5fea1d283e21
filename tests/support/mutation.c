#include "support/mutation.h"

#include "harness/table.h"

enum { PER_ROW = 48, MOST_SEEDS = 1024 };

typedef struct {
    const uint8_t *data;
    size_t left;
} Input;

static uint8_t next_byte(Input *input) {
    if (input->left == 0)
        return 0;
    input->left--;
    return *input->data++;
}

// Small numbers, powers of two and their neighbours take few bytes, so the fuzzer finds them.
static int64_t next_number(Input *input) {
    const uint8_t form = next_byte(input);
    uint64_t number = next_byte(input);
    if (form & 0x80)
        number = (number << (form & 63)) - (form & 0x40 ? next_byte(input) : 0);
    return (int64_t)number;
}

typedef struct {
    const SgbOperation *operation;
    Descriptor descriptor;
} Seed;

static Seed seeds[SGB_OP_COUNT][MOST_SEEDS];
static int seed_counts[SGB_OP_COUNT];

static void collect_seeds(int op) {
    const SgbDevice hopper = sgb_typical_device(90);
    Table table = table_open(op, &hopper, 1);
    table.hollow = true;
    for (const Row *row = table.rows; row->name; row++) {
        const int size = table_size(&table, row), step = size / PER_ROW | 1;
        Case c;
        for (int i = 0; i < size && seed_counts[op] < MOST_SEEDS; i += step)
            if (table_case(&table, row, i, &c)) {
                seeds[op][seed_counts[op]++] = (Seed){c.operation, case_elsewhere(&c, false)};
                case_free(&c);
            }
    }
    table_close(&table);
}

// A size takes a whole word, a type or a flag half of one, and an address may land near another field's
// value.
static void change_field(Input *input, Seed *seed) {
    const size_t words = seed->operation->descriptor->size / 8 - 1;
    char *word = (char *)&seed->descriptor + 8 + 8 * (next_byte(input) % words);
    const uint8_t how = next_byte(input);
    uint64_t value = (uint64_t)next_number(input);
    if (how % 4 == 3)
        value += sgb_word_at(&seed->descriptor, 8 + 8 * (how / 4 % words));
    memcpy(word + (how % 4 == 1 ? 4 : 0), &value, how % 4 < 2 ? 4 : 8);
}

Verdict examine_mutation(const uint8_t *data, size_t size) {
    static const int ARCHS[] = {90, 80, 86, 120};
    Input input = {data, size};
    const SgbDevice device = sgb_typical_device(ARCHS[next_byte(&input) % SGB_COUNT(ARCHS)]);
    const int op = next_byte(&input) % SGB_OP_COUNT, high = next_byte(&input);
    if (seed_counts[op] == 0)
        collect_seeds(op);
    Seed seed = seeds[op][(256 * high + next_byte(&input)) % seed_counts[op]];
    const SgbKernelTable *kernels = sgb_ops[op]->kernels;
    const int forced = next_byte(&input);
    int variant = 0;
    while (variant < forced && kernels->variant(variant).name)
        variant++;
    const int64_t workspace_bytes =
        next_byte(&input) % 2 ? INT64_C(1) << 57 : (int64_t)((uint64_t)next_number(&input) >> 7);
    while (input.left > 0)
        change_field(&input, &seed);
    return examine_plan(&device, seed.operation, &seed.descriptor,
                        sgb_match_force(kernels, kernels->variant(variant).name), workspace_bytes);
}
