op_sources += files('calls.c', 'cpu.c', 'kernels.c', 'plan.c')
op_kernels = ['args.h', 'backward.h', 'formulas.h', 'forward.h', 'general.cu', 'gradients.cu', 'prepare.cu', 'scan.cu',
  'squares.cuh', 'step.cu', 'sum_heads.cu', 'team.h']
