op_sources += files('calls.c')
op_kernels = ['adam.cu', 'step.h']
