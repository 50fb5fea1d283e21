op_sources += files('calls.c', 'cpu.c', 'plan.c')
op_kernels = ['args.h', 'log_probs.cu', 'sample.cu']
