op_sources += files('append.c', 'calls.c', 'experts.c', 'project.c', 'project_plan.c', 'project_step.c',
  'route.c')
op_kernels = ['append.cu', 'append.h', 'chosen.cuh', 'experts.h', 'loading.cuh', 'mix.cu', 'norm.cu', 'norm.cuh', 'project.cu', 'project.h',
  'results.cuh', 'route.cu', 'sums.h']
