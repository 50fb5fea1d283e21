// The table of dense kernel variants. The planner, the compiler, the tests and the benchmark all walk it.
#ifndef SGB_OPS_DENSE_VARIANTS_H
#define SGB_OPS_DENSE_VARIANTS_H

#include "dense/args.h"
#include "runtime/op.h"

typedef enum { SGB_FMA, SGB_MMA, SGB_WGMMA, SGB_BACKENDS } SgbBackend;

enum {
    SGB_WIDEN = 1,     // fma: operands pass through registers and lie in shared memory as f32
    SGB_PING_PONG = 2, // wgmma: two warpgroups ping-pong on whole tiles
    SGB_PAIRS = 4,     // wgmma: two blocks share their B, where that pays
    SGB_SPREAD = 8,    // fma: widened operands are stored among the arithmetic, which helps a lone block
    // The next two shorten a first start.
    SGB_SPARE = 16,     // mma: where there is wgmma, it is compiled and chosen only if it is forced
    SGB_ANY_STORE = 32, // wgmma: it has the general epilogue too, as every fma and mma variant does
    SGB_CONTINUES = 64  // it has second kernels in the TN layout, for SGB_CONTINUED
};

// In cycles of one multiprocessor. See docs/architecture.md for the model and how to fit these.
typedef struct {
    float term;               // for each term of each tile, when the multiprocessor is full
    float lone_term;          // likewise, for a block that has the multiprocessor to itself
    float output;             // for each kilobyte that a tile reads or writes in its epilogue
    float start;              // once for each launch
    float memory_k, memory_n; // how much longer than at full bandwidth its traffic takes, by B's layout
    float term_n;             // how much longer than `term` a term takes if B's rows are terms
} SgbVariantCost;

typedef struct {
    const char *name;
    SgbBackend backend;
    int tile_m, tile_n, tile_k;
    int warps_m, warps_n; // wgmma counts only the warps that multiply
    int stages;
    int blocks;                           // that fit one multiprocessor's registers
    unsigned f32_layouts, narrow_layouts; // 1 << SgbLayouts, for f32 and for 16-bit operands
    unsigned traits;
    int buffers; // wgmma: output pieces for each warp
    SgbVariantCost cost;
} SgbVariant;

extern const SgbVariant sgb_variants[];
extern const int sgb_variant_count;

static inline int sgb_layout_of_a(SgbLayouts layouts) {
    return layouts == SGB_ONES_N ? SGB_ONES : layouts == SGB_TN ? SGB_MN_MAJOR : SGB_K_MAJOR;
}

static inline int sgb_layout_of_b(SgbLayouts layouts) {
    return layouts == SGB_NT ? SGB_K_MAJOR : SGB_MN_MAJOR;
}

SgbVariantName sgb_variant_name(const SgbVariant *variant);
const char *sgb_backend_name(SgbBackend backend);
int sgb_variant_tier(const SgbVariant *variant);
int sgb_variant_threads(const SgbVariant *variant);

// Of the variant's most demanding kernel.
int sgb_variant_shared_bytes(const SgbVariant *variant);
int sgb_kernel_shared_bytes(const SgbVariant *variant, int type, SgbLayouts layouts);

bool sgb_variant_is_spare(const SgbVariant *variant, const SgbDevice *device);

// Whether the variant is compiled for the device, which must have its instructions and shared memory.
bool sgb_variant_fits(const SgbVariant *variant, const SgbDevice *device);

bool sgb_variant_takes(const SgbVariant *variant, int type, SgbLayouts layouts);

#endif
