op_sources += files('calls.c', 'fold.c', 'map.c')
op_kernels = ['angles.h', 'args.h', 'exponentials.h', 'fold.cu', 'gammas.h', 'map.cu', 'table.h']
