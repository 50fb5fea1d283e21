#include "cases/sequences.h"

Lengths equal_lengths(int count, int length) {
    Lengths lengths = {count};
    for (int i = 0; i < count; i++)
        lengths.lengths[i] = length;
    return lengths;
}

Lengths random_lengths(uint64_t *random, int most_sequences, int edge, int pieces) {
    Lengths lengths = {(int)random_between(random, 1, most_sequences)};
    lengths.is_packed = random_one_in(random, 2);
    for (int i = 0; i < lengths.count; i++) {
        const int64_t whole = edge * random_between(random, 0, pieces);
        const int64_t length = random_one_in(random, 3) ? random_between(random, 0, (int64_t)edge * pieces)
                                                        : whole + random_between(random, -1, 1);
        lengths.lengths[i] = i && !lengths.is_packed ? lengths.lengths[0] : (int32_t)sgb_max(length, i == 0);
    }
    return lengths;
}

void add_lengths(Case *c, SgbSequences *sequences, const Lengths *lengths) {
    int32_t *ends = lengths->is_packed
                        ? case_input(c, "cu_seqlens", &sequences->cu_seqlens, 4 * (lengths->count + 1LL), 0)
                        : NULL;
    sequences->batch = lengths->count;
    for (int i = 0; i <= lengths->count; i++) {
        if (ends && !c->hollow)
            ends[i] = (int32_t)sequences->tokens;
        sequences->tokens += i < lengths->count ? lengths->lengths[i] : 0;
    }
}

void *add_states(Case *c, SgbSequences *sequences, int64_t bytes, const Lengths *seen, bool shuffled) {
    const int count = (int)sequences->batch;
    int32_t *positions = case_input(c, "positions", &sequences->positions, 4LL * count, 0);
    int32_t *slots = shuffled ? case_input(c, "slots", &sequences->slots, 4LL * count, 0) : NULL;
    sequences->slot_count = count + shuffled;
    sequences->slot_stride = sgb_round_up(bytes, 16) + 32LL * shuffled;
    for (int i = 0; !c->hollow && i < count; i++) {
        positions[i] = seen->lengths[i];
        if (slots)
            slots[i] = i == 2 ? -1 : count - i;
    }
    void *states =
        case_output(c, "states", &sequences->states, sequences->slot_count * sequences->slot_stride, 0);
    case_buffer(c, &sequences->states)->opaque = true;
    return states;
}

void go_on_from(Case *earlier, const SgbSequences *its_sequences, const Case *c, void *states,
                const SgbEngine *engine) {
    case_advance(earlier, engine);
    const Buffer *left = case_buffer(earlier, &its_sequences->states);
    if (!c->hollow)
        memcpy(states, left->first + left->start, left->length);
    case_free(earlier);
}
