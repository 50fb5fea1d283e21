kernel_folder = meson.current_source_dir()
kernel_names = [
  'align_rows.cu',
  'gemm_fma.cu',
  'gemm_mma.cu',
  'gemm_wgmma.cu',
  'sum_segments.cu',
  'common/args.h',
  'common/cells.cuh',
  'common/epilogue.cuh',
  'common/loaders.cuh',
  'common/mma.cuh',
  'common/numbers.h',
  'common/persistent.cuh',
  'common/pipeline.cuh',
  'common/ptx.cuh',
  'common/tma.cuh',
  'common/tma_epilogue.cuh',
  'common/warp_tile.cuh',
  'common/wgmma.cuh',
]

embed = executable('embed', '../tools/embed.c', native: true)
embedded_kernels = custom_target('embedded kernels',
  output: 'sources.c',
  command: [embed, '@OUTPUT@', kernel_folder, kernel_names],
  depend_files: kernel_names)
