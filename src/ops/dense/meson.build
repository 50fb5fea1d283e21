op_sources += files('calls.c', 'check.c', 'choose.c', 'costs.c', 'cpu.c', 'cpu_plain.c', 'kernels.c', 'layout.c',
  'plan.c', 'tiled.c', 'variants.c')
op_kernels = ['align_rows.cu', 'args.h', 'epilogue.cuh', 'fma_tile.cuh', 'gemm_fma.cu', 'gemm_mma.cu',
  'gemm_tiny.cu', 'gemm_wgmma.cu', 'loaders.cuh', 'mma_tile.cuh', 'persistent.cuh', 'pipeline.cuh',
  'sum_segments.cu', 'tma_epilogue.cuh', 'warp_tile.cuh', 'wgmma_tile.cuh']

foreach name, flags : instruction_sets
  parts += static_library('panels_' + name, 'cpu_panels.c',
    c_args: flags + ['-DSGB_PANELS=sgb_panels_' + name], kwargs: compiled_like)
endforeach
