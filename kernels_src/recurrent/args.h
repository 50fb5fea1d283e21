// The arithmetic and the arguments of a recurrent cell's gates. The host and the device both compile this
// file.
#ifndef SGB_KERNELS_RECURRENT_ARGS_H
#define SGB_KERNELS_RECURRENT_ARGS_H

#include "elementwise/table.h"

// The public SGB_CELL_ values.
enum { SGB_LSTM, SGB_GRU, SGB_CELLS };

// The values that one unit of a row reads, and those that it writes. A projection has one for each gate.
enum {
    SGB_CELL_INPUT = 0,
    SGB_CELL_HIDDEN = 4,
    SGB_CELL_STATE = 8,
    SGB_CELL_DOUT,
    SGB_CELL_DMEMORY,
    SGB_CELL_VALUES
};
enum { SGB_CELL_DINPUT = 0, SGB_CELL_DHIDDEN = 4, SGB_CELL_DSTATE = 8, SGB_CELL_OUT, SGB_CELL_MEMORY };

// Of each value: its address for the first unit, or 0 if there is none. One that is not there is read as -0.
typedef struct {
    uint64_t sources[SGB_CELL_VALUES], targets[SGB_CELL_VALUES];
    int64_t rows, width;
    int32_t cell, type;
} SgbCellArgs;

typedef struct {
    float at[SGB_CELL_VALUES];
} SgbUnit;

SGB_INLINE int sgb_count_gates(int cell) {
    return cell == SGB_LSTM ? 4 : 3;
}

// In bytes from the first unit's.
SGB_INLINE uint64_t sgb_unit_offset(const SgbCellArgs *args, int value, int64_t row, int64_t column) {
    const int64_t pitch = args->width * (value < SGB_CELL_STATE ? sgb_count_gates(args->cell) : 1);
    return (uint64_t)((row * pitch + column) * sgb_type_size(args->type));
}

SGB_INLINE float sgb_gate_sum(int type, const SgbUnit *in, int gate) {
    return sgb_rounded_to(type, in->at[SGB_CELL_HIDDEN + gate] + in->at[SGB_CELL_INPUT + gate]);
}

SGB_INLINE float sgb_gate(int type, const SgbUnit *in, int gate) {
    return sgb_rounded_to(type, sgb_sigmoid(sgb_gate_sum(type, in, gate)));
}

// The gradients of a sigmoid's input and of a tanh's, where the result `y` was a factor beside `other`.
SGB_INLINE float sgb_through_sigmoid(int type, float grad, float other, float y) {
    return sgb_function_SIGMOID_BACKWARD(sgb_rounded_to(type, grad * other), y, 0.0F, 0.0F, 0.0F, 0.0F);
}

SGB_INLINE float sgb_through_tanh(int type, float grad, float other, float y) {
    return sgb_rounded_to(
        type, sgb_function_TANH_BACKWARD(sgb_rounded_to(type, grad * other), y, 0.0F, 0.0F, 0.0F, 0.0F));
}

// These give the results of both passes.
SGB_INLINE SgbUnit sgb_lstm_unit(int type, const SgbUnit *in) {
    const float admit = sgb_gate(type, in, 0), keep = sgb_gate(type, in, 1), show = sgb_gate(type, in, 3);
    const float fresh = sgb_rounded_to(type, sgb_full_tanh(sgb_gate_sum(type, in, 2))),
                state = in->at[SGB_CELL_STATE];
    const float memory =
        sgb_rounded_to(type, sgb_rounded_to(type, keep * state) + sgb_rounded_to(type, admit * fresh));
    const float shown = sgb_rounded_to(type, sgb_full_tanh(memory)), dout = in->at[SGB_CELL_DOUT];
    const float dmemory =
        sgb_rounded_to(type, in->at[SGB_CELL_DMEMORY] + sgb_through_tanh(type, dout, show, shown));
    SgbUnit unit = {{0.0F}};
    unit.at[SGB_CELL_OUT] = show * shown;
    unit.at[SGB_CELL_MEMORY] = memory;
    unit.at[SGB_CELL_DINPUT] = sgb_through_sigmoid(type, dmemory, fresh, admit);
    unit.at[SGB_CELL_DINPUT + 1] = sgb_through_sigmoid(type, dmemory, state, keep);
    unit.at[SGB_CELL_DINPUT + 2] = sgb_through_tanh(type, dmemory, admit, fresh);
    unit.at[SGB_CELL_DINPUT + 3] = sgb_through_sigmoid(type, dout, shown, show);
    unit.at[SGB_CELL_DSTATE] = dmemory * keep;
    return unit;
}

SGB_INLINE SgbUnit sgb_gru_unit(int type, const SgbUnit *in) {
    const float reset = sgb_gate(type, in, 0), keep = sgb_gate(type, in, 1),
                own = in->at[SGB_CELL_HIDDEN + 2];
    const float sum = sgb_rounded_to(type, in->at[SGB_CELL_INPUT + 2] + sgb_rounded_to(type, own * reset));
    const float fresh = sgb_rounded_to(type, sgb_full_tanh(sum)),
                gap = sgb_rounded_to(type, in->at[SGB_CELL_STATE] - fresh);
    const float dout = in->at[SGB_CELL_DOUT], dgap = sgb_rounded_to(type, dout * keep);
    const float dsum = sgb_through_tanh(type, dout - dgap, 1.0F, fresh);
    SgbUnit unit = {{0.0F}};
    unit.at[SGB_CELL_OUT] = sgb_rounded_to(type, gap * keep) + fresh;
    unit.at[SGB_CELL_DINPUT] = unit.at[SGB_CELL_DHIDDEN] = sgb_through_sigmoid(type, dsum, own, reset);
    unit.at[SGB_CELL_DINPUT + 1] = unit.at[SGB_CELL_DHIDDEN + 1] = sgb_through_sigmoid(type, dout, gap, keep);
    unit.at[SGB_CELL_DINPUT + 2] = dsum;
    unit.at[SGB_CELL_DHIDDEN + 2] = dsum * reset;
    unit.at[SGB_CELL_DSTATE] = dgap;
    return unit;
}

SGB_INLINE SgbUnit sgb_cell_unit(int cell, int type, const SgbUnit *in) {
    return cell == SGB_LSTM ? sgb_lstm_unit(type, in) : sgb_gru_unit(type, in);
}

#endif
