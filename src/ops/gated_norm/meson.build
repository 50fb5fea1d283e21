op_sources += files('calls.c')
op_kernels = ['args.h', 'gated_norm.cu']
