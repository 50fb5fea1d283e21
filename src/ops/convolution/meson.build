op_sources += files('calls.c', 'cpu.c', 'cpu_gemms.c', 'plan.c')
op_kernels = ['args.h', 'direct.cu', 'implicit.cu', 'implicit.h', 'places.cuh', 'sum_segments.cu', 'transpose.cu']
