// Released programs have these offsets, sizes and values compiled in. Entries are only ever added.
// tests/data/exports.txt does the same for the symbols.
#include "support/test.h"

#define AT(field, offset, size)                                                                              \
    assert_int_equal(offsetof(Struct, field), offset), assert_int_equal(sizeof(((Struct *)0)->field), size)
#define IS(constant, value) assert_int_equal((int64_t)(constant), (int64_t)(value))

// clang-format off
TEST(gemm_keeps_its_layout) {
    typedef SgbGemm Struct;
    AT(out, 0, 8); AT(a, 8, 8); AT(b, 16, 8); AT(bias, 24, 8); AT(m, 32, 8); AT(k, 40, 8); AT(n, 48, 8);
    AT(dtype, 56, 4); AT(reserved, 60, 4);
}

TEST(product_keeps_its_layout) {
    typedef SgbProduct Struct;
    AT(size, 0, 8); AT(out, 8, 8); AT(a, 16, 8); AT(b, 24, 8); AT(c, 32, 8); AT(m, 40, 8); AT(n, 48, 8);
    AT(k, 56, 8); AT(ldout, 64, 8); AT(lda, 72, 8); AT(ldb, 80, 8); AT(ldc, 88, 8); AT(batch, 96, 8);
    AT(out_stride, 104, 8); AT(a_stride, 112, 8); AT(b_stride, 120, 8); AT(c_stride, 128, 8);
    AT(segment, 136, 8); AT(dtype, 144, 4); AT(out_dtype, 148, 4); AT(c_dtype, 152, 4); AT(c_shape, 156, 4);
    AT(tier, 160, 4); AT(flags, 164, 4); AT(alpha, 168, 4); AT(beta, 172, 4); AT(force, 176, 8);
}

TEST(bias_gradient_keeps_its_layout) {
    typedef SgbBiasGradient Struct;
    AT(size, 0, 8); AT(db, 8, 8); AT(dy, 16, 8); AT(m, 24, 8); AT(n, 32, 8); AT(lddy, 40, 8);
    AT(dtype, 48, 4); AT(reserved, 52, 4); AT(force, 56, 8);
}

TEST(dense_addresses_keeps_its_layout) {
    typedef SgbDenseAddresses Struct;
    AT(out, 0, 8); AT(a, 8, 8); AT(b, 16, 8); AT(c, 24, 8);
}

TEST(engine_options_keeps_its_layout) {
    typedef SgbEngineOptions Struct;
    AT(size, 0, 8); AT(device, 8, 4); AT(families, 12, 4); AT(context, 16, 8); AT(stream, 24, 8);
    AT(scratch_bytes, 32, 8); AT(cache_dir, 40, 8); AT(nvrtc_path, 48, 8); AT(force, 56, 8); AT(log, 64, 8);
    AT(log_user, 72, 8); AT(threads, 80, 4); AT(flags, 84, 4); AT(architecture, 88, 8);
}

TEST(engine_info_keeps_its_layout) {
    typedef SgbEngineInfo Struct;
    AT(size, 0, 8); AT(name, 8, 96); AT(architecture, 104, 16); AT(nvrtc_path, 120, 512); AT(device, 632, 4);
    AT(compute_capability, 636, 4); AT(multiprocessors, 640, 4); AT(arithmetic, 644, 4); AT(verified, 648, 4);
    AT(driver_version, 652, 4); AT(nvrtc_version, 656, 4); AT(families, 660, 4); AT(kernels, 664, 4);
    AT(cached_kernels, 668, 4); AT(load_seconds, 672, 8); AT(fp8_arithmetic, 680, 4); AT(reserved, 684, 4);
}

TEST(launch_keeps_its_layout) {
    typedef SgbLaunch Struct;
    AT(size, 0, 8); AT(stream, 8, 8); AT(workspace, 16, 8); AT(workspace_bytes, 24, 8);
}

TEST(kernel_info_keeps_its_layout) {
    typedef SgbKernelInfo Struct;
    AT(size, 0, 8); AT(name, 8, 96); AT(variant, 104, 64); AT(kernel_family, 168, 16); AT(family, 184, 4);
    AT(role, 188, 4); AT(tier, 192, 4); AT(dtypes, 196, 4); AT(layouts, 200, 4); AT(tile_m, 204, 4);
    AT(tile_n, 208, 4); AT(tile_k, 212, 4); AT(stages, 216, 4); AT(threads, 220, 4); AT(shared_bytes, 224, 4);
    AT(registers, 228, 4); AT(spill_bytes, 232, 4); AT(specialized, 236, 4);
}

TEST(cache_info_keeps_its_layout) {
    typedef SgbCacheInfo Struct;
    AT(size, 0, 8); AT(path, 8, 1024); AT(usable, 1032, 4); AT(entries, 1036, 4); AT(bytes, 1040, 8);
    AT(limit_bytes, 1048, 8);
}

TEST(plan_info_keeps_its_layout) {
    typedef SgbPlanInfo Struct;
    AT(size, 0, 8); AT(kernel, 8, 96); AT(architecture, 104, 16); AT(workspace_bytes, 120, 8);
    AT(launches, 128, 4); AT(tier, 132, 4); AT(math_dtype, 136, 4); AT(accumulator_dtype, 140, 4);
    AT(run_to_run, 144, 4); AT(batch_invariant, 148, 4); AT(arithmetic, 152, 4); AT(verified, 156, 4);
    AT(contract, 160, 4);
}

TEST(quantized_keeps_its_layout) {
    typedef SgbQuantized Struct;
    AT(codes, 0, 8); AT(scales, 8, 8); AT(codes_bytes, 16, 8); AT(scales_bytes, 24, 8); AT(rows, 32, 8);
    AT(columns, 40, 8); AT(format, 48, 4); AT(group_size, 52, 4); AT(version, 56, 4); AT(reserved, 60, 4);
}

TEST(quantization_keeps_its_layout) {
    typedef SgbQuantization Struct;
    AT(size, 0, 8); AT(weights, 8, 64); AT(values, 72, 8); AT(ldvalues, 80, 8); AT(dtype, 88, 4);
    AT(reserved, 92, 4);
}

TEST(host_quantization_keeps_its_layout) {
    typedef SgbHostQuantization Struct;
    AT(size, 0, 8); AT(weights, 8, 64); AT(values, 72, 8); AT(values_bytes, 80, 8); AT(rows, 88, 8);
    AT(columns, 96, 8); AT(dtype, 104, 4); AT(reserved, 108, 4);
}

TEST(quantized_product_keeps_its_layout) {
    typedef SgbQuantizedProduct Struct;
    AT(size, 0, 8); AT(weights, 8, 64); AT(out, 72, 8); AT(a, 80, 8); AT(bias, 88, 8); AT(m, 96, 8);
    AT(ldout, 104, 8); AT(lda, 112, 8); AT(operation, 120, 4); AT(dtype, 124, 4); AT(out_dtype, 128, 4);
    AT(reserved, 132, 4); AT(force, 136, 8); AT(force, 136, 8);
}

TEST(signs_keeps_its_layout) {
    typedef SgbSigns Struct;
    AT(size, 0, 8); AT(bits, 8, 8); AT(values, 16, 8); AT(rows, 24, 8); AT(columns, 32, 8); AT(ldbits, 40, 8);
    AT(ldvalues, 48, 8); AT(dtype, 56, 4); AT(reserved, 60, 4);
}

TEST(binary_product_keeps_its_layout) {
    typedef SgbBinaryProduct Struct;
    AT(size, 0, 8); AT(out, 8, 8); AT(x, 16, 8); AT(w, 24, 8); AT(row_scales, 32, 8);
    AT(column_scales, 40, 8); AT(bias, 48, 8); AT(m, 56, 8); AT(n, 64, 8); AT(k, 72, 8); AT(ldout, 80, 8);
    AT(ldx, 88, 8); AT(ldw, 96, 8); AT(mode, 104, 4); AT(out_dtype, 108, 4); AT(force, 112, 8);
}

TEST(qr_factor_keeps_its_layout) {
    typedef SgbQrFactor Struct;
    AT(size, 0, 8); AT(a, 8, 8); AT(tau, 16, 8); AT(m, 24, 8); AT(n, 32, 8); AT(batch, 40, 8); AT(lda, 48, 8);
    AT(a_stride, 56, 8); AT(tau_stride, 64, 8); AT(dtype, 72, 4); AT(reserved, 76, 4); AT(force, 80, 8);
}

TEST(qr_apply_keeps_its_layout) {
    typedef SgbQrApply Struct;
    AT(size, 0, 8); AT(c, 8, 8); AT(a, 16, 8); AT(tau, 24, 8); AT(m, 32, 8); AT(n, 40, 8);
    AT(reflectors, 48, 8); AT(batch, 56, 8); AT(ldc, 64, 8); AT(lda, 72, 8); AT(c_stride, 80, 8);
    AT(a_stride, 88, 8); AT(tau_stride, 96, 8); AT(dtype, 104, 4); AT(flags, 108, 4);
}

TEST(qr_materialize_keeps_its_layout) {
    typedef SgbQrMaterialize Struct;
    AT(size, 0, 8); AT(q, 8, 8); AT(r, 16, 8); AT(a, 24, 8); AT(tau, 32, 8); AT(m, 40, 8); AT(n, 48, 8);
    AT(batch, 56, 8); AT(ldq, 64, 8); AT(ldr, 72, 8); AT(lda, 80, 8); AT(q_stride, 88, 8);
    AT(r_stride, 96, 8); AT(a_stride, 104, 8); AT(tau_stride, 112, 8); AT(dtype, 120, 4); AT(full, 124, 4);
}

TEST(rows_keeps_its_layout) {
    typedef SgbRows Struct;
    AT(size, 0, 8); AT(out, 8, 8); AT(x, 16, 8); AT(weight, 24, 8); AT(bias, 32, 8); AT(mean, 40, 8);
    AT(rstd, 48, 8); AT(grad, 56, 8); AT(dweight, 64, 8); AT(dbias, 72, 8); AT(rows, 80, 8);
    AT(length, 88, 8); AT(inner, 96, 8); AT(operation, 104, 4); AT(dtype, 108, 4); AT(out_dtype, 112, 4);
    AT(parameter_dtype, 116, 4); AT(epsilon, 120, 4); AT(reserved, 124, 4); AT(force, 128, 8);
    AT(contract, 136, 4); AT(squared, 140, 4); AT(normalized_dtype, 144, 4); AT(reserved_2, 148, 4);
}

TEST(operand_keeps_its_layout) {
    typedef SgbOperand Struct;
    AT(base, 0, 8); AT(strides, 8, 64); AT(dtype, 72, 4); AT(value, 76, 4);
}

TEST(elementwise_keeps_its_layout) {
    typedef SgbElementwise Struct;
    AT(size, 0, 8); AT(out, 8, 80); AT(a, 88, 80); AT(b, 168, 80); AT(c, 248, 80); AT(sizes, 328, 64);
    AT(rank, 392, 4); AT(function, 396, 4); AT(p, 400, 4); AT(q, 404, 4); AT(r, 408, 4);
    AT(reserved, 412, 4); AT(force, 416, 8);
}

TEST(random_keeps_its_layout) {
    typedef SgbRandom Struct;
    AT(size, 0, 8); AT(out, 8, 8); AT(seed, 16, 8); AT(count, 24, 8); AT(least, 32, 8); AT(most, 40, 8);
    AT(distribution, 48, 4); AT(dtype, 52, 4); AT(p, 56, 4); AT(q, 60, 4); AT(force, 64, 8);
    AT(positions, 72, 8); AT(seed_address, 80, 8);
}

TEST(dropout_keeps_its_layout) {
    typedef SgbDropout Struct;
    AT(size, 0, 8); AT(out, 8, 8); AT(x, 16, 8); AT(mask, 24, 8); AT(seed, 32, 8); AT(seed_address, 40, 8);
    AT(count, 48, 8); AT(keep, 56, 4); AT(scale, 60, 4); AT(dtype, 64, 4); AT(reserved, 68, 4);
}

TEST(scatter_keeps_its_layout) {
    typedef SgbScatter Struct;
    AT(size, 0, 8); AT(out, 8, 8); AT(x, 16, 8); AT(targets, 24, 8); AT(sources, 32, 8);
    AT(out_rows, 40, 8); AT(count, 48, 8); AT(width, 56, 8); AT(dtype, 64, 4); AT(out_dtype, 68, 4);
    AT(alpha, 72, 4); AT(reserved, 76, 4); AT(force, 80, 8);
}

TEST(adam_keeps_its_layout) {
    typedef SgbAdam Struct;
    AT(size, 0, 8); AT(parameter, 8, 8); AT(grad, 16, 8); AT(mean, 24, 8); AT(square, 32, 8); AT(peak, 40, 8);
    AT(count, 48, 8); AT(dtype, 56, 4); AT(grad_factor, 60, 4); AT(weight_decay, 64, 4); AT(shrink, 68, 4);
    AT(mean_weight, 72, 4); AT(beta2, 76, 4); AT(square_weight, 80, 4); AT(correction, 84, 4);
    AT(epsilon, 88, 4); AT(step_size, 92, 4); AT(force, 96, 8);
}

TEST(convolution_keeps_its_layout) {
    typedef SgbConvolution Struct;
    AT(size, 0, 8); AT(images, 8, 8); AT(maps, 16, 8); AT(weight, 24, 8); AT(bias, 32, 8); AT(batch, 40, 8);
    AT(groups, 48, 8); AT(channels, 56, 8); AT(filters, 64, 8); AT(image_sizes, 72, 24);
    AT(map_sizes, 96, 24); AT(taps, 120, 24); AT(stride, 144, 24); AT(padding, 168, 24);
    AT(dilation, 192, 24); AT(result, 216, 4); AT(dtype, 220, 4); AT(force, 224, 8); AT(tier, 232, 4);
    AT(channels_last, 236, 4); AT(piece, 240, 8);
}

TEST(scan_keeps_its_layout) {
    typedef SgbScan Struct;
    AT(size, 0, 8); AT(out, 8, 8); AT(x, 16, 8); AT(rows, 24, 8); AT(length, 32, 8); AT(inner, 40, 8);
    AT(dtype, 48, 4); AT(out_dtype, 52, 4);
}

TEST(heads_keeps_its_layout) {
    typedef SgbHeads Struct;
    AT(base, 0, 8); AT(batch_stride, 8, 8); AT(head_stride, 16, 8); AT(row_stride, 24, 8);
}

TEST(attention_keeps_its_layout) {
    typedef SgbAttention Struct;
    AT(size, 0, 8); AT(out, 8, 32); AT(q, 40, 32); AT(k, 72, 32); AT(v, 104, 32); AT(mask, 136, 32);
    AT(statistics, 168, 8); AT(dout, 176, 32); AT(dq, 208, 32); AT(dk, 240, 32); AT(dv, 272, 32);
    AT(batch, 304, 8); AT(heads, 312, 8); AT(key_heads, 320, 8); AT(queries, 328, 8); AT(keys, 336, 8);
    AT(depth, 344, 8); AT(value_depth, 352, 8); AT(causal_offset, 360, 8); AT(causal, 368, 4);
    AT(mask_kind, 372, 4); AT(mask_dtype, 376, 4); AT(dtype, 380, 4); AT(tier, 384, 4); AT(scale, 388, 4);
    AT(force, 392, 8); AT(contract, 400, 4); AT(end_aligned, 404, 4); AT(lookahead, 408, 8); AT(window, 416, 8);
    AT(softcap, 424, 4); AT(dropout, 428, 4); AT(dropout_seed, 432, 8); AT(alibi_slopes, 440, 8);
    AT(alibi_stride, 448, 8); AT(sinks, 456, 8); AT(lse, 464, 8); AT(dsinks, 472, 8); AT(dmask, 480, 32);
    AT(cu_seqlens_q, 512, 8); AT(cu_seqlens_k, 520, 8); AT(total_queries, 528, 8); AT(total_keys, 536, 8);
    AT(key_lengths, 544, 8); AT(key_starts, 552, 8); AT(first_positions, 560, 8); AT(block_table, 568, 8);
    AT(block_table_stride, 576, 8); AT(pages, 584, 8); AT(page_size, 592, 8); AT(new_k, 600, 32);
    AT(new_v, 632, 32); AT(new_keys, 664, 8); AT(checked, 672, 4); AT(reserved, 676, 4);
}

TEST(grouped_product_keeps_its_layout) {
    typedef SgbGroupedProduct Struct;
    AT(size, 0, 8); AT(out, 8, 8); AT(a, 16, 8); AT(b, 24, 8); AT(offsets, 32, 8); AT(m, 40, 8); AT(k, 48, 8);
    AT(n, 56, 8); AT(groups, 64, 8); AT(ldout, 72, 8); AT(lda, 80, 8); AT(ldb, 88, 8);
    AT(group_stride, 96, 8); AT(segment, 104, 8); AT(operation, 112, 4); AT(dtype, 116, 4);
    AT(out_dtype, 120, 4); AT(tier, 124, 4); AT(transposed, 128, 4); AT(reserved, 132, 4); AT(force, 136, 8);
}

TEST(gated_keeps_its_layout) {
    typedef SgbGated Struct;
    AT(size, 0, 8); AT(out, 8, 8); AT(gate, 16, 8); AT(up, 24, 8); AT(grad, 32, 8); AT(dgate, 40, 8);
    AT(dup, 48, 8); AT(rows, 56, 8); AT(length, 64, 8); AT(ld, 72, 8); AT(activation, 80, 4);
    AT(dtype, 84, 4); AT(force, 88, 8); AT(activated, 96, 8);
}

TEST(rope_keeps_its_layout) {
    typedef SgbRope Struct;
    AT(size, 0, 8); AT(q_out, 8, 32); AT(q, 40, 32); AT(k_out, 72, 32); AT(k, 104, 32); AT(cos, 136, 32);
    AT(sin, 168, 32); AT(batch, 200, 8); AT(heads, 208, 8); AT(num_kv_heads, 216, 8); AT(positions, 224, 8);
    AT(head_dim, 232, 8); AT(rotary_dim, 240, 8); AT(dtype, 248, 4); AT(out_dtype, 252, 4);
    AT(table_dtype, 256, 4); AT(style, 260, 4);
}

TEST(log_probs_keeps_its_layout) {
    typedef SgbLogProbs Struct;
    AT(size, 0, 8); AT(out, 8, 8); AT(logits, 16, 8); AT(tokens, 24, 8); AT(statistics, 32, 8);
    AT(grad, 40, 8); AT(dlogits, 48, 8); AT(batch, 56, 8); AT(rows, 64, 8); AT(vocabulary, 72, 8);
    AT(batch_stride, 80, 8); AT(row_stride, 88, 8); AT(dtype, 96, 4); AT(temperature, 100, 4);
    AT(force, 104, 8);
}

TEST(sample_keeps_its_layout) {
    typedef SgbSample Struct;
    AT(size, 0, 8); AT(tokens, 8, 8); AT(logits, 16, 8); AT(seeds, 24, 8); AT(positions, 32, 8);
    AT(rows, 40, 8); AT(vocabulary, 48, 8); AT(row_stride, 56, 8); AT(top_k, 64, 8); AT(dtype, 72, 4);
    AT(temperature, 76, 4); AT(top_p, 80, 4); AT(reserved, 84, 4); AT(temperatures, 88, 8);
    AT(top_ps, 96, 8); AT(top_ks, 104, 8); AT(log_probs, 112, 8);
}

TEST(accumulate_keeps_its_layout) {
    typedef SgbAccumulate Struct;
    AT(size, 0, 8); AT(sums, 8, 8); AT(bounds, 16, 8); AT(grads, 24, 96); AT(counts, 120, 96);
    AT(dtypes, 216, 48); AT(tensors, 264, 4); AT(resolution, 268, 4); AT(force, 272, 8);
}

TEST(copy_keeps_its_layout) {
    typedef SgbCopy Struct;
    AT(size, 0, 8); AT(out, 8, 8); AT(x, 16, 8); AT(indices, 24, 8); AT(rows, 32, 8); AT(length, 40, 8);
    AT(x_rows, 48, 8); AT(ldout, 56, 8); AT(ldx, 64, 8); AT(dtype, 72, 4); AT(out_dtype, 76, 4);
    AT(value, 80, 4); AT(reserved, 84, 4); AT(force, 88, 8);
}

TEST(wide_map_keeps_its_layout) {
    typedef SgbWideMap Struct;
    AT(size, 0, 8); AT(out, 8, 8); AT(a, 16, 24); AT(b, 40, 24); AT(c, 64, 24); AT(count, 88, 8);
    AT(function, 96, 4); AT(out_dtype, 100, 4);
}

TEST(wide_fold_keeps_its_layout) {
    typedef SgbWideFold Struct;
    AT(size, 0, 8); AT(out, 8, 8); AT(x, 16, 8); AT(rows, 24, 8); AT(length, 32, 8); AT(inner, 40, 8);
    AT(dtype, 48, 4); AT(out_dtype, 52, 4); AT(multiplies, 56, 4); AT(running, 60, 4);
}

TEST(gather_sum_keeps_its_layout) {
    typedef SgbGather Struct;
    AT(size, 0, 8); AT(out, 8, 8); AT(x, 16, 8); AT(starts, 24, 8); AT(sources, 32, 8); AT(weights, 40, 8);
    AT(rows, 48, 8); AT(length, 56, 8); AT(out_length, 64, 8); AT(terms, 72, 8); AT(inner, 80, 8);
    AT(dtype, 88, 4); AT(out_dtype, 92, 4);
}

TEST(wide_product_keeps_its_layout) {
    typedef SgbWideProduct Struct;
    AT(size, 0, 8); AT(out, 8, 8); AT(a, 16, 32); AT(b, 48, 32); AT(batch, 80, 8); AT(m, 88, 8);
    AT(k, 96, 8); AT(n, 104, 8);
}

TEST(factor_keeps_its_layout) {
    typedef SgbFactor Struct;
    AT(size, 0, 8); AT(a, 8, 8); AT(pivots, 16, 8); AT(info, 24, 8); AT(batch, 32, 8); AT(m, 40, 8);
    AT(n, 48, 8);
}

TEST(solve_triangular_keeps_its_layout) {
    typedef SgbTriangular Struct;
    AT(size, 0, 8); AT(b, 8, 8); AT(a, 16, 32); AT(batch, 48, 8); AT(m, 56, 8); AT(n, 64, 8);
    AT(upper, 72, 4); AT(unit, 76, 4);
}

TEST(complex_product_keeps_its_layout) {
    typedef SgbComplexProduct Struct;
    AT(size, 0, 8); AT(out, 8, 8); AT(a, 16, 8); AT(b, 24, 8); AT(count, 32, 8); AT(dtype, 40, 4);
    AT(reserved, 44, 4);
}

TEST(bags_keeps_its_layout) {
    typedef SgbBags Struct;
    AT(size, 0, 8); AT(out, 8, 8); AT(winners, 16, 8); AT(table, 24, 8); AT(index, 32, 8);
    AT(offsets, 40, 8); AT(weights, 48, 8); AT(bags, 56, 8); AT(terms, 64, 8); AT(rows, 72, 8);
    AT(width, 80, 8); AT(padding, 88, 8); AT(has_padding, 96, 4); AT(has_last_offset, 100, 4);
    AT(reduction, 104, 4); AT(dtype, 108, 4);
}

TEST(grid_sample_keeps_its_layout) {
    typedef SgbGridSample Struct;
    AT(size, 0, 8); AT(out, 8, 8); AT(x, 16, 8); AT(grid, 24, 8); AT(grad, 32, 8); AT(dgrid, 40, 8);
    AT(targets, 48, 8); AT(weights, 56, 8); AT(batch, 64, 8); AT(channels, 72, 8); AT(points, 80, 8);
    AT(depth, 88, 8); AT(height, 96, 8); AT(width, 104, 8); AT(interpolation, 112, 4); AT(outside, 116, 4);
    AT(align_corners, 120, 4); AT(dtype, 124, 4);
}

TEST(norm_keeps_its_layout) {
    typedef SgbNorm Struct;
    AT(weight, 0, 8); AT(epsilon, 8, 4); AT(weight_dtype, 12, 4); AT(normalized_dtype, 16, 4);
    AT(reserved, 20, 4);
}

TEST(projection_keeps_its_layout) {
    typedef SgbProjection Struct;
    AT(out, 0, 8); AT(weight, 8, 8); AT(bias, 16, 8); AT(n, 24, 8);
}

TEST(project_keeps_its_layout) {
    typedef SgbProject Struct;
    AT(size, 0, 8); AT(x, 8, 8); AT(norm, 16, 24); AT(first, 40, 32); AT(second, 72, 32); AT(third, 104, 32);
    AT(residual, 136, 8); AT(rows, 144, 8); AT(k, 152, 8); AT(dtype, 160, 4); AT(gated, 164, 4);
    AT(activation, 168, 4); AT(settled, 172, 4); AT(force, 176, 8); AT(first_scales, 184, 8);
    AT(second_scales, 192, 8); AT(third_scales, 200, 8); AT(format, 208, 4); AT(reserved, 212, 4);
}

TEST(rope_append_keeps_its_layout) {
    typedef SgbRopeAppend Struct;
    AT(size, 0, 8); AT(q_out, 8, 32); AT(q, 40, 32); AT(k, 72, 32); AT(v, 104, 32); AT(cos, 136, 32);
    AT(sin, 168, 32); AT(k_cache, 200, 32); AT(v_cache, 232, 32); AT(q_norm, 264, 24); AT(k_norm, 288, 24);
    AT(slots, 312, 8); AT(key_lengths, 320, 8); AT(block_table, 328, 8); AT(batch, 336, 8); AT(heads, 344, 8);
    AT(num_kv_heads, 352, 8); AT(positions, 360, 8); AT(head_dim, 368, 8); AT(rotary_dim, 376, 8);
    AT(pages, 384, 8); AT(page_size, 392, 8); AT(block_table_stride, 400, 8); AT(dtype, 408, 4);
    AT(reserved, 412, 4);
}

TEST(route_keeps_its_layout) {
    typedef SgbRoute Struct;
    AT(size, 0, 8); AT(weights, 8, 8); AT(indices, 16, 8); AT(logits, 24, 8); AT(rows, 32, 8);
    AT(experts, 40, 8); AT(top_k, 48, 8); AT(dtype, 56, 4); AT(weights_dtype, 60, 4); AT(normalize, 64, 4);
    AT(reserved, 68, 4);
}

TEST(experts_keeps_its_layout) {
    typedef SgbExperts Struct;
    AT(size, 0, 8); AT(out, 8, 8); AT(x, 16, 8); AT(indices, 24, 8); AT(weights, 32, 8); AT(gate_up, 40, 8);
    AT(down, 48, 8); AT(residual, 56, 8); AT(rows, 64, 8); AT(k, 72, 8); AT(n, 80, 8); AT(experts, 88, 8);
    AT(top_k, 96, 8); AT(dtype, 104, 4); AT(weights_dtype, 108, 4); AT(activation, 112, 4);
    AT(reserved, 116, 4); AT(force, 120, 8); AT(gate_up_scales, 128, 8); AT(down_scales, 136, 8);
    AT(format, 144, 4); AT(reserved_too, 148, 4);
}

TEST(fp8_encoding_keeps_its_layout) {
    typedef SgbFp8Encoding Struct;
    AT(size, 0, 8); AT(codes, 8, 8); AT(scales, 16, 8); AT(x, 24, 8); AT(up, 32, 8); AT(values, 40, 8);
    AT(rstd, 48, 8); AT(norm, 56, 24); AT(rows, 80, 8); AT(k, 88, 8); AT(ldx, 96, 8); AT(dtype, 104, 4);
    AT(gated, 108, 4); AT(activation, 112, 4); AT(reserved, 116, 4);
}

TEST(fp8_product_keeps_its_layout) {
    typedef SgbFp8Product Struct;
    AT(size, 0, 8); AT(out, 8, 8); AT(a, 16, 8); AT(a_scales, 24, 8); AT(weights, 32, 8);
    AT(weight_scales, 40, 8); AT(bias, 48, 8); AT(offsets, 56, 8); AT(m, 64, 8); AT(k, 72, 8); AT(n, 80, 8);
    AT(groups, 88, 8); AT(parts, 96, 8); AT(ldout, 104, 8); AT(lda, 112, 8); AT(dtype, 120, 4);
    AT(out_dtype, 124, 4); AT(bias_dtype, 128, 4); AT(format, 132, 4); AT(force, 136, 8);
}

TEST(fused_norm_keeps_its_layout) {
    typedef SgbFusedNorm Struct;
    AT(size, 0, 8); AT(out, 8, 8); AT(x, 16, 8); AT(addend, 24, 8); AT(sum, 32, 8); AT(weight, 40, 8);
    AT(bias, 48, 8); AT(mean, 56, 8); AT(rstd, 64, 8); AT(cos, 72, 8); AT(sin, 80, 8); AT(grads, 88, 24);
    AT(residual_grad, 112, 8); AT(dx, 120, 8); AT(dweight, 128, 8); AT(dbias, 136, 8); AT(rows, 144, 8);
    AT(length, 152, 8); AT(heads, 160, 8); AT(positions, 168, 8); AT(operation, 176, 4); AT(dtype, 180, 4);
    AT(normalized_dtype, 184, 4); AT(epsilon, 188, 4);
}

TEST(mix_keeps_its_layout) {
    typedef SgbMix Struct;
    AT(size, 0, 8); AT(out, 8, 8); AT(results, 16, 8); AT(places, 24, 8); AT(weights, 32, 8);
    AT(grad, 40, 8); AT(dresults, 48, 8); AT(dweights, 56, 8); AT(tokens, 64, 8); AT(top_k, 72, 8);
    AT(length, 80, 8); AT(dtype, 88, 4); AT(weights_dtype, 92, 4);
}

TEST(cell_keeps_its_layout) {
    typedef SgbCell Struct;
    AT(size, 0, 8); AT(out, 8, 8); AT(memory, 16, 8); AT(input, 24, 8); AT(hidden, 32, 8); AT(state, 40, 8);
    AT(dout, 48, 8); AT(dmemory, 56, 8); AT(dinput, 64, 8); AT(dhidden, 72, 8); AT(dstate, 80, 8);
    AT(rows, 88, 8); AT(width, 96, 8); AT(cell, 104, 4); AT(dtype, 108, 4);
}

TEST(wide_operand_keeps_its_layout) {
    typedef SgbWideOperand Struct;
    AT(base, 0, 8); AT(value, 8, 8); AT(dtype, 16, 4); AT(repeats, 20, 4);
}

TEST(doubles_keeps_its_layout) {
    typedef SgbDoubles Struct;
    AT(base, 0, 8); AT(batch_stride, 8, 8); AT(row_stride, 16, 8); AT(column_stride, 24, 8);
}

TEST(entropy_keeps_its_layout) {
    typedef SgbEntropy Struct;
    AT(size, 0, 8); AT(out, 8, 8); AT(likeliest, 16, 8); AT(logits, 24, 8); AT(statistics, 32, 8);
    AT(rows, 40, 8); AT(vocabulary, 48, 8); AT(dtype, 56, 4); AT(temperature, 60, 4); AT(force, 64, 8);
}

TEST(checksum_keeps_its_layout) {
    typedef SgbChecksum Struct;
    AT(size, 0, 8); AT(sums, 8, 8); AT(words, 16, 96); AT(counts, 112, 96); AT(firsts, 208, 96);
    AT(arrays, 304, 8); AT(force, 312, 8);
}

TEST(sequences_keeps_its_layout) {
    typedef SgbSequences Struct;
    AT(cu_seqlens, 0, 8); AT(states, 8, 8); AT(slots, 16, 8); AT(positions, 24, 8); AT(batch, 32, 8);
    AT(tokens, 40, 8); AT(slot_count, 48, 8); AT(slot_stride, 56, 8);
}

TEST(delta_keeps_its_layout) {
    typedef SgbDelta Struct;
    AT(size, 0, 8); AT(out, 8, 8); AT(q, 16, 8); AT(k, 24, 8); AT(v, 32, 8); AT(g, 40, 8); AT(beta, 48, 8);
    AT(a_log, 56, 8); AT(dt_bias, 64, 8); AT(dout, 72, 8); AT(dq, 80, 8); AT(dk, 88, 8); AT(dv, 96, 8);
    AT(dg, 104, 8); AT(dbeta, 112, 8); AT(da_log, 120, 8); AT(sequences, 128, 64); AT(heads, 192, 8);
    AT(key_heads, 200, 8); AT(key_dim, 208, 8); AT(value_dim, 216, 8); AT(decay_dim, 224, 8);
    AT(ld_q, 232, 8); AT(ld_k, 240, 8); AT(ld_v, 248, 8); AT(ld_g, 256, 8); AT(ld_beta, 264, 8);
    AT(scale, 272, 4); AT(least_dt, 276, 4); AT(most_dt, 280, 4); AT(rule, 284, 4); AT(tier, 288, 4);
    AT(dtype, 292, 4); AT(g_dtype, 296, 4); AT(beta_dtype, 300, 4); AT(parameter_dtype, 304, 4);
    AT(reserved, 308, 4); AT(force, 312, 8);
}

TEST(short_conv_keeps_its_layout) {
    typedef SgbShortConv Struct;
    AT(size, 0, 8); AT(out, 8, 8); AT(x, 16, 8); AT(weight, 24, 8); AT(bias, 32, 8); AT(dout, 40, 8);
    AT(dx, 48, 8); AT(shares, 56, 8); AT(sequences, 64, 64); AT(channels, 128, 8); AT(taps, 136, 8);
    AT(ld, 144, 8); AT(normalized_heads, 152, 8); AT(head_dim, 160, 8); AT(epsilon, 168, 4);
    AT(silu, 172, 4); AT(dtype, 176, 4); AT(parameter_dtype, 180, 4); AT(force, 184, 8);
}

TEST(gated_norm_keeps_its_layout) {
    typedef SgbGatedNorm Struct;
    AT(size, 0, 8); AT(out, 8, 8); AT(x, 16, 8); AT(gate, 24, 8); AT(weight, 32, 8); AT(dout, 40, 8);
    AT(dx, 48, 8); AT(dgate, 56, 8); AT(shares, 64, 8); AT(rows, 72, 8); AT(groups, 80, 8);
    AT(width, 88, 8); AT(ld_gate, 96, 8); AT(epsilon, 104, 4); AT(gate_first, 108, 4);
    AT(shared_weight, 112, 4); AT(dtype, 116, 4); AT(parameter_dtype, 120, 4); AT(reserved, 124, 4);
    AT(force, 128, 8);
}

TEST(constants_keep_their_values) {
    IS(SGB_FAMILY_FP8, 268435456); IS(SGB_FORMAT_FP8_BLOCK, 5); IS(SGB_ARITHMETIC_BLACKWELL, 3);
    IS(SGB_DEVICE_CPU_BLACKWELL, -4);
    IS(SGB_FAMILY_DELTA, 33554432); IS(SGB_RULE_DELTA, 0); IS(SGB_RULE_MAMBA2, 1); IS(SGB_DELTA_CHUNK, 64);
    IS(SGB_FAMILY_SHORT_CONV, 67108864); IS(SGB_SHORT_CONV_PIECE, 32);
    IS(SGB_FAMILY_GATED_NORM, 134217728); IS(SGB_GATED_NORM_PIECE, 8);
    IS(SGB_FAMILY_ENTROPY, 8388608); IS(SGB_FAMILY_CHECKSUM, 16777216); IS(SGB_CHECKSUM_ARRAYS, 12);
    IS(SGB_FAMILY_RECURRENT, 2097152); IS(SGB_CELL_LSTM, 0); IS(SGB_CELL_GRU, 1);
    IS(SGB_FAMILY_DECODING, 4194304); IS(SGB_MAX_NORMALIZED, 8192);
    IS(SGB_BAG_SUM, 0); IS(SGB_BAG_MEAN, 1); IS(SGB_BAG_MAX, 2);
    IS(SGB_SAMPLE_LINEAR, 0); IS(SGB_SAMPLE_NEAREST, 1); IS(SGB_SAMPLE_CUBIC, 2);
    IS(SGB_OUTSIDE_ZEROS, 0); IS(SGB_OUTSIDE_BORDER, 1); IS(SGB_OUTSIDE_REFLECTION, 2);
    IS(SGB_U8, 8); IS(SGB_FAMILY_GATHER, 524288); IS(SGB_FAMILY_SOLVE, 1048576);
    IS(SGB_FAMILY_WIDE, 262144); IS(SGB_WIDE_FMA, 0); IS(SGB_WIDE_EXP, 1); IS(SGB_WIDE_EXPM1, 2);
    IS(SGB_WIDE_LOG, 3); IS(SGB_WIDE_LOG2, 4); IS(SGB_WIDE_LOG10, 5); IS(SGB_WIDE_LOG1P, 6);
    IS(SGB_WIDE_POW, 7); IS(SGB_WIDE_LOGADDEXP, 8); IS(SGB_WIDE_SIGMOID, 9); IS(SGB_WIDE_LOGIT, 10);
    IS(SGB_WIDE_SINH, 11); IS(SGB_WIDE_COSH, 12); IS(SGB_WIDE_TANH, 13); IS(SGB_WIDE_ASINH, 14);
    IS(SGB_WIDE_ACOSH, 15); IS(SGB_WIDE_ATANH, 16); IS(SGB_WIDE_SIN, 17); IS(SGB_WIDE_COS, 18);
    IS(SGB_WIDE_TAN, 19); IS(SGB_WIDE_ASIN, 20); IS(SGB_WIDE_ACOS, 21); IS(SGB_WIDE_ATAN2, 22);
    IS(SGB_WIDE_HYPOT, 23); IS(SGB_WIDE_LGAMMA, 24); IS(SGB_WIDE_DIGAMMA, 25); IS(SGB_WIDE_TRIGAMMA, 26);
    IS(SGB_WIDE_FMOD, 27); IS(SGB_WIDE_REMAINDER, 28); IS(SGB_WIDE_FLOOR_DIVIDE, 29); IS(SGB_WIDE_SQRT, 30);
    IS(SGB_FAMILY_ACCUMULATE, 65536); IS(SGB_ACCUMULATE_TENSORS, 12); IS(SGB_FAMILY_COPY, 131072);
    IS(SGB_RANDOM_EXPONENTIAL, 4);
    IS(SGB_FAMILY_GATED, 8192); IS(SGB_FAMILY_ROPE, 16384); IS(SGB_FAMILY_TOKENS, 32768);
    IS(SGB_ACTIVATION_SILU, 0); IS(SGB_ACTIVATION_GELU, 1); IS(SGB_ACTIVATION_GELU_TANH, 2);
    IS(SGB_ACTIVATION_GELU_NEW, 3); IS(SGB_MAX_VOCABULARY, 16777216);
    IS(SGB_OK, 0); IS(SGB_ERR_CUDA, 1); IS(SGB_ERR_UNCOVERED, 2); IS(SGB_ERR_DTYPE, 3);
    IS(SGB_ERR_UNSUPPORTED_ARCH, 4); IS(SGB_ERR_INVALID_ARG, 5); IS(SGB_ERR_PANIC, 6);
    IS(SGB_ERR_NO_MEMORY, 7); IS(SGB_ERR_NOT_LOADED, 8); IS(SGB_ERR_IO, 9); IS(SGB_F32, 0); IS(SGB_BF16, 1);
    IS(SGB_F16, 2); IS(SGB_TIER_SCALAR, 0); IS(SGB_TIER_TENSOR, 1); IS(SGB_ARITHMETIC_SCALAR, 0);
    IS(SGB_ARITHMETIC_AMPERE, 1); IS(SGB_ARITHMETIC_HOPPER, 2); IS(SGB_FAMILY_DENSE, 1);
    IS(SGB_FAMILY_NONE, 2147483648); IS(SGB_GRADIENT_SEGMENT, 4096); IS(SGB_TRANSPOSE_A, 1);
    IS(SGB_TRANSPOSE_B, 2); IS(SGB_SCALED, 4); IS(SGB_ADDEND_MATRIX, 0); IS(SGB_ADDEND_ROW, 1);
    IS(SGB_ADDEND_COLUMN, 2); IS(SGB_FORWARD, 0); IS(SGB_BACKWARD_DW, 1); IS(SGB_BACKWARD_DX, 2);
    IS(SGB_DEVICE_CPU, -2); IS(SGB_DEVICE_CPU_AMPERE, -3); IS(SGB_STREAM_LEGACY, 1);
    IS(SGB_STREAM_PER_THREAD, 2); IS(SGB_NO_SCRATCH, -1); IS(SGB_ENGINE_PTX, 1); IS(SGB_KERNEL_PRODUCT, 0);
    IS(SGB_KERNEL_BIAS_GRADIENT, 1); IS(SGB_KERNEL_SUPPORT, 2);
    IS(SGB_ENGINE_EVERY_VARIANT, 2); IS(SGB_ENGINE_ON_DEMAND, 4); IS(SGB_ENGINE_SPECIALIZED, 8);
    IS(SGB_ENGINE_NO_PDL, 16); IS(SGB_ENGINE_MUST_CACHE, 32);
    IS(SGB_F64, 3); IS(SGB_E4M3, 4); IS(SGB_I32, 5); IS(SGB_FAMILY_QUANTIZED, 2); IS(SGB_FAMILY_BINARY, 4);
    IS(SGB_FAMILY_QR, 8); IS(SGB_FAMILY_ROWS, 16); IS(SGB_FAMILY_ATTENTION, 32); IS(SGB_FAMILY_GROUPED, 64);
    IS(SGB_FORMAT_FP8, 1); IS(SGB_FORMAT_FP8_TENSOR, 2); IS(SGB_FORMAT_FP4, 3); IS(SGB_FORMAT_SIGN, 4);
    IS(SGB_QUANTIZED_VERSION, 1); IS(SGB_BINARY_SIGN, 0); IS(SGB_BINARY_AND, 1); IS(SGB_QR_TRANSPOSE, 1);
    IS(SGB_QR_RIGHT, 2); IS(SGB_ROW_SUM, 0); IS(SGB_ROW_MEAN, 1); IS(SGB_ROW_RMS_NORM, 2);
    IS(SGB_ROW_LAYER_NORM, 3); IS(SGB_ROW_SOFTMAX, 4); IS(SGB_ROW_LOG_SOFTMAX, 5);
    IS(SGB_CONTRACT, 2); IS(SGB_ATTENTION_MAX_DEPTH, 512); IS(SGB_ATTENTION_2_MAX_DEPTH, 512);
    IS(SGB_MASK_NONE, 0); IS(SGB_MASK_BOOLEAN, 1); IS(SGB_MASK_ADDITIVE, 2);
    IS(SGB_CONTINUED, 8); IS(SGB_FAMILY_FUSED_ROWS, 0x20000000); IS(SGB_ROPE_INTERLEAVED, 1);
    IS(SGB_ROPE_PAIR_TABLES, 2); IS(SGB_ROPE_UNROUNDED, 4); IS(SGB_CHANNELS_LAST_MAPS, 1);
    IS(SGB_CHANNELS_LAST_IMAGES, 2); IS(SGB_CHANNELS_LAST_WEIGHT, 4);
}
// clang-format on

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(gemm_keeps_its_layout),
        cmocka_unit_test(product_keeps_its_layout),
        cmocka_unit_test(bias_gradient_keeps_its_layout),
        cmocka_unit_test(dense_addresses_keeps_its_layout),
        cmocka_unit_test(engine_options_keeps_its_layout),
        cmocka_unit_test(engine_info_keeps_its_layout),
        cmocka_unit_test(launch_keeps_its_layout),
        cmocka_unit_test(kernel_info_keeps_its_layout),
        cmocka_unit_test(cache_info_keeps_its_layout),
        cmocka_unit_test(plan_info_keeps_its_layout),
        cmocka_unit_test(quantized_keeps_its_layout),
        cmocka_unit_test(quantization_keeps_its_layout),
        cmocka_unit_test(host_quantization_keeps_its_layout),
        cmocka_unit_test(quantized_product_keeps_its_layout),
        cmocka_unit_test(signs_keeps_its_layout),
        cmocka_unit_test(binary_product_keeps_its_layout),
        cmocka_unit_test(qr_factor_keeps_its_layout),
        cmocka_unit_test(qr_apply_keeps_its_layout),
        cmocka_unit_test(qr_materialize_keeps_its_layout),
        cmocka_unit_test(rows_keeps_its_layout),
        cmocka_unit_test(operand_keeps_its_layout),
        cmocka_unit_test(elementwise_keeps_its_layout),
        cmocka_unit_test(random_keeps_its_layout),
        cmocka_unit_test(dropout_keeps_its_layout),
        cmocka_unit_test(scatter_keeps_its_layout),
        cmocka_unit_test(scan_keeps_its_layout),
        cmocka_unit_test(adam_keeps_its_layout),
        cmocka_unit_test(convolution_keeps_its_layout),
        cmocka_unit_test(heads_keeps_its_layout),
        cmocka_unit_test(attention_keeps_its_layout),
        cmocka_unit_test(grouped_product_keeps_its_layout),
        cmocka_unit_test(gated_keeps_its_layout),
        cmocka_unit_test(rope_keeps_its_layout),
        cmocka_unit_test(log_probs_keeps_its_layout),
        cmocka_unit_test(sample_keeps_its_layout),
        cmocka_unit_test(accumulate_keeps_its_layout),
        cmocka_unit_test(copy_keeps_its_layout),
        cmocka_unit_test(wide_map_keeps_its_layout),
        cmocka_unit_test(wide_fold_keeps_its_layout),
        cmocka_unit_test(gather_sum_keeps_its_layout),
        cmocka_unit_test(wide_product_keeps_its_layout),
        cmocka_unit_test(factor_keeps_its_layout),
        cmocka_unit_test(solve_triangular_keeps_its_layout),
        cmocka_unit_test(complex_product_keeps_its_layout),
        cmocka_unit_test(bags_keeps_its_layout),
        cmocka_unit_test(grid_sample_keeps_its_layout),
        cmocka_unit_test(norm_keeps_its_layout),
        cmocka_unit_test(projection_keeps_its_layout),
        cmocka_unit_test(project_keeps_its_layout),
        cmocka_unit_test(entropy_keeps_its_layout),
        cmocka_unit_test(checksum_keeps_its_layout),
        cmocka_unit_test(sequences_keeps_its_layout),
        cmocka_unit_test(delta_keeps_its_layout),
        cmocka_unit_test(short_conv_keeps_its_layout),
        cmocka_unit_test(gated_norm_keeps_its_layout),
        cmocka_unit_test(rope_append_keeps_its_layout),
        cmocka_unit_test(route_keeps_its_layout),
        cmocka_unit_test(experts_keeps_its_layout),
        cmocka_unit_test(fp8_encoding_keeps_its_layout),
        cmocka_unit_test(fp8_product_keeps_its_layout),
        cmocka_unit_test(fused_norm_keeps_its_layout),
        cmocka_unit_test(mix_keeps_its_layout),
        cmocka_unit_test(cell_keeps_its_layout),
        cmocka_unit_test(wide_operand_keeps_its_layout),
        cmocka_unit_test(doubles_keeps_its_layout),
        cmocka_unit_test(constants_keep_their_values),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
