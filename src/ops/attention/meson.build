op_sources += files('calls.c', 'cpu.c', 'plan.c')
op_kernels = ['args.h', 'dkv.cu', 'dq.cu', 'forward.cu', 'key_ranges.cuh', 'rows.cu', 'tiles.cuh']
