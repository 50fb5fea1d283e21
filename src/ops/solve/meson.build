op_sources += files('calls.c', 'cpu.c', 'plan.c', 'steps.c')
op_kernels = ['args.h', 'eliminate.cu', 'multiply.cu', 'substitute.cu']
