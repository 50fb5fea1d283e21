op_sources += files('calls.c', 'cpu.c', 'plan.c')
op_kernels = ['args.h', 'folds.cu', 'formulas.h', 'results.cu', 'teams.cu', 'teams.cuh', 'tree.cuh']
