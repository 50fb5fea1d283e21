op_sources += files('calls.c', 'cpu.c', 'kernels.c', 'plan_coding.c', 'plan_gemm.c')
op_kernels = ['code_loaders.cuh', 'codes.h', 'decoders.cuh', 'dequantize.cu', 'epilogue.cuh', 'gemm_few_rows.cu',
  'gemm_mma.cu', 'gemm_wgmma.cu', 'quantize.cu', 'quantize_blocks.cu', 'encoding.cuh', 'stage_decoders.cuh', 'weights.cuh']
