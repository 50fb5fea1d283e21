op_sources += files('calls.c', 'tree_cpu.c', 'tree_plan.c')
op_kernels = ['formulas.h', 'teams.cuh', 'tree.cuh', 'tree.h', 'tree_folds.cu',
  'tree_results.cu', 'tree_teams.cu']
