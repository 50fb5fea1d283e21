op_sources += files('calls.c', 'cpu.c', 'plan.c')
op_kernels = ['args.h', 'mix.cu', 'norm.cu']
