op_sources += files('calls.c', 'cpu.c', 'plan.c', 'tree_cpu.c', 'tree_plan.c')
op_kernels = ['column_sums.cu', 'folds.cuh', 'formulas.h', 'rows.cu', 'teams.cuh', 'tree.cuh', 'tree.h', 'tree_folds.cu',
  'tree_results.cu', 'tree_teams.cu']
