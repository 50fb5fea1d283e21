op_sources += files('calls.c', 'cpu.c', 'plan.c')
op_kernels = ['args.h', 'bands.cuh', 'gemm_fma.cu', 'gemm_mma.cu', 'gemm_wgmma.cu', 'tile.cuh']
