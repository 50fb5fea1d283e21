op_sources += files('calls.c', 'cpu.c', 'plan.c')
op_kernels = ['args.h', 'gemm_mma.cu', 'gemm_wgmma.cu', 'pack_signs.cu', 'popcount.cuh', 'sum_counts.cu']
