op_sources += files('calls.c', 'cpu.c', 'cpu_chains.c', 'encode.c', 'kernels.c', 'plan.c', 'projections.c')
op_kernels = ['args.h', 'encode.cu', 'encoding.cuh', 'gemm_mma.cu', 'gemm_wgmma.cu', 'norm.cu', 'pad.cu', 'project.cu', 'row.cuh',
  'tiles.cuh', 'totals.cuh', 'widen.cuh']
