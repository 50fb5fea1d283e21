op_sources += files('calls.c')
op_kernels = ['args.h', 'dropout.cu', 'random.cu']
