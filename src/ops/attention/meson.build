op_sources += files('calls.c', 'online_check.c', 'online_cpu.c', 'online_cpu_backward.c', 'online_cpu_forward.c',
  'online_kernels.c', 'online_plan.c', 'tensors.c')
op_kernels = ['products.cuh',
  'online/args.h', 'online/decode.cu', 'online/dkv.cu', 'online/dq.cu', 'online/forward.cu', 'online/merge.cu',
  'online/order.h', 'online/rows.cu',
  'online/backward_wgmma.cu', 'online/forward_wgmma.cu', 'online/hopper.cuh', 'online/softmax.cuh', 'online/tiles.cuh']
