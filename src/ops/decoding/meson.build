op_sources += files('append.c', 'calls.c', 'project.c', 'project_plan.c')
op_kernels = ['append.cu', 'append.h', 'norm.cu', 'norm.cuh', 'project.cu', 'project.h']
