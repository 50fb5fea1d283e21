op_sources += files('append.c', 'calls.c', 'experts.c', 'project.c', 'project_plan.c', 'route.c')
op_kernels = ['append.cu', 'append.h', 'chosen.cuh', 'experts.h', 'mix.cu', 'norm.cu', 'norm.cuh', 'project.cu', 'project.h',
  'route.cu', 'sums.h']
