op_sources += files('calls.c', 'cpu.c', 'plan.c')
op_kernels = ['args.h', 'finish.cu', 'mix.cu', 'norm.cu']
