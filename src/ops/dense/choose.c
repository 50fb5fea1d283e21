// Chooses among the variants with a cost model.
#include "ops/dense/costs.h"
#include "ops/dense/plan.h"

// The last three constants come from sweeps on Hopper. The others are estimates.

// How much slower the main loop runs on rows that start on 4 or 8 bytes, and on 2 bytes.
static const double WORD_ALIGNED_SLOWDOWN = 2.5, UNALIGNED_SLOWDOWN = 10;
// More for each kilobyte of output that is stored one element at a time, and for each that the wgmma
// backend stores without TMA.
static const double SINGLE_STORE_CYCLES = 100, GENERAL_STORE_CYCLES = 40;
// The share of an epilogue that still shows when warpgroups ping-pong.
static const double UNHIDDEN = 0.2;
// For each multiprocessor, when all of them read at once.
static const double L2_BYTES_PER_CYCLE = 48;
// With blocks on over half of the multiprocessors but not on all, some get less bandwidth than others.
// Traffic then takes longer, by this times the square of the share that is idle.
static const double UNEVEN_SHARES = 1.4;

// What every candidate's cost needs.
typedef struct {
    const SgbDevice *device;
    const SgbGemmProblem *problem;
    SgbLayouts layouts;
    SgbStored a, b;
    int64_t segments;
    double output_bytes; // read and written for one element in one segment
    double traffic;      // bytes, if each is moved once
    bool general_store, by_fours;
} Facts;

static bool fits_tensor_map(const SgbStored *operand) {
    return operand->args.alignment == 16 && !((operand->args.pitch | operand->args.batch) >> 40);
}

static bool can_run(const Facts *facts, const SgbGemmChoice *choice, const SgbTiling *tiling) {
    const SgbGemmProblem *p = facts->problem;
    const SgbVariant *v = choice->variant;
    if (sgb_times(tiling->down * tiling->across, tiling->splits) > SGB_MAX_UNITS ||
        facts->segments > SGB_MAX_UNITS || p->segment / SGB_MAX_UNITS >= v->tile_k)
        return false;
    if (v->backend == SGB_WGMMA && !(v->traits & SGB_ANY_STORE) &&
        (choice->split_k ? p->n % 4 != 0 : facts->general_store))
        return false;
    return v->backend != SGB_WGMMA || ((choice->copies_a || fits_tensor_map(&facts->a)) &&
                                       (choice->copies_b || fits_tensor_map(&facts->b)) &&
                                       sgb_max(sgb_max(p->m, p->n), p->k) <= SGB_MAX_UNITS &&
                                       (facts->segments == 1 || p->segment % v->tile_k == 0));
}

static double alignment_slowdown(const Facts *facts, const SgbGemmChoice *choice) {
    const int64_t alignment = sgb_min(choice->copies_a ? 16 : facts->a.args.alignment,
                                      choice->copies_b ? 16 : facts->b.args.alignment);
    const bool widens = choice->variant->traits & SGB_WIDEN;
    if (alignment >= (widens ? 4 * sgb_type_size(facts->problem->b.type) : 16))
        return 1;
    return alignment >= 4 || widens ? WORD_ALIGNED_SLOWDOWN : UNALIGNED_SLOWDOWN;
}

static double gemm_cycles(const Facts *facts, const SgbGemmChoice *choice, const SgbTiling *tiling) {
    const SgbDevice *device = facts->device;
    const SgbGemmProblem *p = facts->problem;
    const SgbVariant *v = choice->variant;
    const SgbVariantCost *cost = &v->cost;
    const bool paired = tiling->paired;
    const int occupancy = sgb_occupancy(device, v, sgb_variant_shared_bytes(v));
    const double average = (double)tiling->units / (double)sgb_max(device->multiprocessors >> paired, 1);
    const double waves = ceil(average / occupancy), tiles = sgb_busiest_tiles(v, average, waves, occupancy);
    const double terms = (double)sgb_round_up(choice->split_k ? p->segment : p->k, v->tile_k);

    // Small tensor-core tiles are bound by their loads, and load only the rows of A that exist.
    const double rows = (double)sgb_min(sgb_round_up(p->m, 8), v->tile_m);
    const double fill = v->backend == SGB_FMA ? 1 : (rows + v->tile_n) / (v->tile_m + v->tile_n);
    const double term = fill * cost->term * (p->b_layout == SGB_K_MAJOR ? 1 : cost->term_n);
    const double main_loop =
        alignment_slowdown(facts, choice) * terms * fmax(tiles * term, waves * cost->lone_term);

    const bool general = v->backend == SGB_WGMMA && facts->general_store && !choice->split_k;
    const bool singly = !facts->by_fours && !choice->split_k;
    const double epilogues = tiles * (choice->split_k ? 1 : (double)facts->segments);
    const double exposed = v->traits & SGB_PING_PONG && !singly ? 1 + UNHIDDEN * (epilogues - 1) : epilogues;
    const double kilobytes = v->tile_m * v->tile_n * (choice->split_k ? 4 : facts->output_bytes) / 1024;
    const double epilogue =
        exposed * kilobytes * (cost->output + general * GENERAL_STORE_CYCLES + singly * SINGLE_STORE_CYCLES);

    const double from_l2 =
        (double)tiling->units * terms * sgb_type_size(p->b.type) * (rows * (1 + paired) + v->tile_n);
    const double memory = facts->traffic * (p->b_layout == SGB_K_MAJOR ? cost->memory_k : cost->memory_n) /
                          device->bytes_per_cycle;
    const double idle = !paired && average > 0.5 && average < 1 ? 1 - average : 0;
    // A last wave of few tiles cannot use all of the bandwidth.
    const double with_tail =
        waves > 1 ? memory * (waves - 1) * occupancy / average + terms * cost->lone_term : 0;
    return cost->start + sgb_slowest(main_loop + epilogue,
                                     from_l2 / (L2_BYTES_PER_CYCLE * device->multiprocessors),
                                     fmax(memory * (1 + UNEVEN_SHARES * idle * idle), with_tail));
}

typedef struct {
    int64_t workspace_bytes; // on offer
    SgbGemmChoice choice;
} Best;

static void consider(const Facts *facts, SgbGemmChoice choice, Best *best) {
    const int64_t a_bytes = choice.copies_a ? sgb_aligned_copy_bytes(&facts->a) : 0;
    const int64_t b_bytes = choice.copies_b ? sgb_aligned_copy_bytes(&facts->b) : 0;
    const int64_t partials = choice.split_k ? sgb_partials_bytes(facts->problem) : 0;
    const int64_t bytes = sgb_plus(sgb_plus(a_bytes, b_bytes), partials);
    choice.workspace_bytes = bytes;
    const SgbTiling tiling = sgb_tiling(facts->problem, choice.variant, choice.split_k);
    // No GPU has 2^40 bytes to spare, and a tensor map could not span them.
    if (choice.workspace_bytes > best->workspace_bytes || bytes >> 40 || !can_run(facts, &choice, &tiling))
        return;
    choice.cycles = gemm_cycles(facts, &choice, &tiling) +
                    (a_bytes ? sgb_support_cycles(facts->device, 2 * (double)a_bytes) : 0) +
                    (b_bytes ? sgb_support_cycles(facts->device, 2 * (double)b_bytes) : 0) +
                    (partials ? sgb_support_cycles(facts->device, (double)partials) : 0);
    if (!best->choice.variant || choice.cycles < best->choice.cycles)
        best->choice = choice;
}

static void consider_variant(const Facts *facts, const SgbVariant *v, Best *best) {
    const SgbGemmProblem *p = facts->problem;
    const bool a_is_off = facts->a.args.alignment < 16, b_is_off = facts->b.args.alignment < 16;
    if (sgb_variant_tier(v) != p->tier || !sgb_variant_takes(v, p->b.type, facts->layouts) ||
        !sgb_variant_fits(v, facts->device) || (p->continues && !(v->traits & SGB_CONTINUES)))
        return;
    for (int split_k = 0; split_k <= (facts->segments > 1); split_k++)
        for (int copies = 0; copies <= (a_is_off || b_is_off); copies++)
            consider(facts, (SgbGemmChoice){v, split_k, copies && a_is_off, copies && b_is_off, 0}, best);
}

static Facts gather_facts(const SgbDevice *device, const SgbGemmProblem *p) {
    Facts facts = {device,
                   p,
                   sgb_dense_layouts(p),
                   sgb_stored_a(p),
                   sgb_stored_b(p),
                   sgb_segment_count(p),
                   .general_store = sgb_tma_store(p) == SGB_STORE_GENERAL,
                   .by_fours = sgb_goes_by_fours(p)};
    facts.output_bytes =
        sgb_type_size(p->out.type) + (p->c.base && p->c.row && p->c.column ? sgb_type_size(p->c.type) : 0);
    facts.traffic = (double)(facts.a.matrices * facts.a.rows * facts.a.row_bytes) +
                    (double)(facts.b.matrices * facts.b.rows * facts.b.row_bytes) +
                    (double)(p->batch * p->m * p->n) * facts.output_bytes;
    return facts;
}

double sgb_dense_estimate(const SgbDevice *device, const SgbGemmProblem *p, const SgbVariant *variant) {
    const Facts facts = gather_facts(device, p);
    Best best = {.workspace_bytes = INT64_MAX};
    consider_variant(&facts, variant, &best);
    return best.choice.cycles;
}

// A block for each of very many such matrices would spend its time on starting.
static bool are_tiny(const SgbDevice *device, const SgbGemmProblem *p) {
    return sgb_max(sgb_max(p->m, p->n), p->k) <= SGB_TINY_SIDE && p->segment == p->k &&
           p->a_layout != SGB_ONES && !p->continues && p->batch > device->multiprocessors;
}

int32_t sgb_dense_choose(SgbPlanner *planner, const void *problem, void *choice) {
    const SgbGemmProblem *p = problem;
    const SgbForce *force = &planner->force;
    SgbGemmChoice *chosen = choice;
    *chosen = (SgbGemmChoice){0};
    if (p->k == 0 || (!force->variants && are_tiny(planner->device, p)))
        return SGB_OK;
    const Facts facts = gather_facts(planner->device, p);
    Best best = {sgb_spare_bytes(planner)};
    for (int i = 0; i < sgb_variant_count; i++)
        if (force->variants ? sgb_force_allows(force, i)
                            : !sgb_variant_is_spare(&sgb_variants[i], planner->device))
            consider_variant(&facts, &sgb_variants[i], &best);
    if (!best.choice.variant)
        return sgb_uncovered(
            force,
            "m = %" PRId64 ", n = %" PRId64 ", k = %" PRId64 " in this layout and alignment, with a "
            "segment of %" PRId64 " and %s workspace",
            p->m, p->n, p->k, p->segment, planner->workspace_bytes == INT64_MAX ? "any" : "this");
    *chosen = best.choice;
    chosen->workspace_at = sgb_reserve(planner, chosen->workspace_bytes);
    return SGB_OK;
}
