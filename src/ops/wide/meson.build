op_sources += files('calls.c', 'complex.c', 'fold.c', 'map.c')
op_kernels = ['angles.h', 'args.h', 'complex.cu', 'exponentials.h', 'fold.cu', 'gammas.h', 'map.cu', 'table.h']
