op_sources += files('calls.c', 'cpu.c')
op_kernels = ['args.h', 'short_conv.cu']
