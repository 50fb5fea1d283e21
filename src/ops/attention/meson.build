op_sources += files('calls.c', 'check.c', 'cpu.c', 'cpu_backward.c', 'cpu_forward.c', 'kernels.c', 'plan.c', 'tensors.c')
op_kernels = ['args.h', 'checking.cuh', 'backward_wgmma.cu', 'decode.cu', 'dkv.cu', 'dq.cu', 'dq_wgmma.cu', 'forward.cu', 'forward_wgmma.cu',
  'hopper.cuh', 'merge.cu', 'order.h', 'products.cuh', 'rows.cu', 'softmax.cuh', 'spread.h', 'spread_scores.cu', 'spread_sums.cu',
  'tiles.cuh']
