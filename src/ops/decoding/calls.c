// The entry points of the fused layers.
#include "ops/decoding/decoding.h"

int32_t sgb_check_norm(const char *name, const SgbNorm *norm, int64_t length, int type, SgbRowArgs *args,
                       SgbOutline *outline) {
    SGB_TRY(sgb_check_dtype("weight_dtype", norm->weight_dtype));
    SGB_TRY(sgb_check_dtype("normalized_dtype", norm->normalized_dtype));
    SGB_TRY(sgb_check_reserved(norm->reserved));
    *args = (SgbRowArgs){.weight = norm->weight,
                         .length = length,
                         .inner = 1,
                         .operation = SGB_RMS,
                         .type = type,
                         .out_type = type,
                         .parameter_type = norm->weight_dtype,
                         .epsilon = norm->epsilon,
                         .normalised_type = norm->normalized_dtype};
    return sgb_reads(outline,
                     sgb_optional_vector(name, norm->weight, sgb_type_size(norm->weight_dtype), length));
}

SGB_PROJECT_DESCRIPTOR;
SGB_OPERATION(project, SgbProject, SgbProjectArgs, SGB_FAMILY_DECODING, sgb_check_project, sgb_cpu_project,
              sgb_choose_project, sgb_emit_project);

SGB_DESCRIPTOR(SgbRopeAppend, reserved, 0, .q_out.base = 1, .q.base = 1, .k.base = 1, .v.base = 1,
               .cos.base = 1, .sin.base = 1, .k_cache.base = 1, .v_cache.base = 1, .q_norm.weight = 1,
               .k_norm.weight = 1, .slots = 1, .key_lengths = 1, .block_table = 1);
SGB_OPERATION(rope_append, SgbRopeAppend, SgbAppendArgs, SGB_FAMILY_DECODING, sgb_check_append,
              sgb_cpu_append, NULL, sgb_emit_append);

SGB_DESCRIPTOR(SgbRoute, reserved, 0, .weights = 1, .indices = 1, .logits = 1);
SGB_OPERATION(route, SgbRoute, SgbRouteArgs, SGB_FAMILY_DECODING, sgb_check_route, sgb_cpu_route, NULL,
              sgb_emit_route);

SGB_EXPERTS_DESCRIPTOR;
SGB_OPERATION(experts, SgbExperts, SgbExpertsProblem, SGB_FAMILY_DECODING, sgb_check_experts, sgb_cpu_experts,
              sgb_choose_experts, sgb_emit_experts);

const SgbOp sgb_decoding_op = {"decoding", SGB_FAMILY_DECODING, &sgb_decoding_kernels,
                               (const SgbOperation *const[]){&project_operation, &rope_append_operation,
                                                             &route_operation, &experts_operation, NULL}};
