op_sources += files('bags.c', 'calls.c', 'grids.c', 'sums.c')
op_kernels = ['args.h', 'bags.cu', 'bags.h', 'gather.cu', 'grids.cu', 'grids.h', 'long_sums.cu']
