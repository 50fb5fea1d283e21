op_sources += files('calls.c', 'cpu.c', 'plan.c')
op_kernels = ['column_sums.cu', 'folds.cuh', 'formulas.h', 'rows.cu']
