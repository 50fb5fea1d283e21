#include "ops/qr/qr.h"

static SgbView from(SgbView view, int64_t row, int64_t column) {
    view.base = sgb_address(&view, 0, row, column);
    return view;
}

// The reflectors from `first` on that go together, and their rows of C from `column` on.
static SgbQrArgs panel_of(const SgbQrArgs *whole, int32_t first, int32_t column) {
    SgbQrArgs panel = *whole;
    panel.rows -= first;
    panel.reflectors =
        (int32_t)sgb_min(whole->reflectors - first, whole->rows > SGB_QR_SHORT ? SGB_QR_PANEL : SGB_QR_SHORT);
    panel.columns -= column;
    panel.v = from(whole->v, first, first);
    panel.tau = from(whole->tau, first, 0);
    panel.c = from(whole->c, first, column);
    return panel;
}

void sgb_qr_stages(const SgbQrProblem *p, SgbQrVisit *visit, void *context) {
    SgbQrArgs whole = p->whole;
    const bool factors = !whole.c.base && !p->r.base, blocked = whole.rows > SGB_QR_SHORT;
    const int32_t panels = (int32_t)sgb_ceil_div(whole.reflectors, blocked ? SGB_QR_PANEL : SGB_QR_SHORT);
    if (p->r.base)
        visit(context, SGB_QR_START,
              &(SgbQrArgs){whole.v, .c = p->r, whole.batch, whole.reflectors, .columns = p->width});
    if (whole.triangular)
        visit(context, SGB_QR_START,
              &(SgbQrArgs){.c = whole.c, whole.batch, whole.rows, .columns = whole.columns});
    if (factors) {
        whole.c = whole.v;
        whole.columns = p->width;
    }
    for (int32_t i = 0; i < panels && whole.c.base; i++) {
        const int32_t first = SGB_QR_PANEL * (whole.backwards ? panels - 1 - i : i);
        SgbQrArgs panel = panel_of(&whole, first, whole.triangular ? first : 0);
        if (factors) {
            visit(context, SGB_QR_FACTOR, &panel);
            panel = panel_of(&whole, first, first + panel.reflectors);
        }
        if (panel.columns > 0 && !visit(context, blocked ? SGB_QR_UPDATE : SGB_QR_REFLECT, &panel))
            return;
    }
}
