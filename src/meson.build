subdir('cuda')

compiled_like = {'include_directories': private_headers, 'gnu_symbol_visibility': 'hidden'}

instruction_sets = {'baseline': []}
if host_machine.cpu_family() == 'x86_64'
  instruction_sets += {'avx2': ['-mavx2', '-mfma'], 'avx512': ['-mavx512f', '-mavx512bw', '-mfma']}
endif
parts = []
kernel_names = ['arch/barriers.cuh', 'arch/mma.cuh', 'arch/ptx.cuh', 'arch/ring.cuh', 'arch/tensor_map.h',
  'arch/tma.cuh', 'arch/wgmma.cuh', 'arch/wgmma_operands.cuh', 'common/basics.cuh', 'common/cells.cuh',
  'common/doubles.h', 'common/eights.cuh', 'common/elementary.h',
  'common/functions.h', 'common/lane_sums.h', 'common/numbers.h', 'common/packed.cuh', 'common/philox.h', 'common/runs.cuh',
  'common/sequences.h', 'common/views.h']
subdir('ops')

kernel_files = []
foreach name : kernel_names
  kernel_files += files('../kernels_src' / name)
endforeach
embedded_kernels = custom_target('embedded kernels',
  output: 'sources.c',
  command: [executable('embed', '../tools/embed.c', native: true), '@OUTPUT@',
            meson.project_source_root() / 'kernels_src', kernel_names],
  depend_files: kernel_files)

parts += static_library('core',
  embedded_kernels,
  op_sources,
  files(
    'base/device.c', 'base/error.c', 'base/interrupt.c', 'base/log.c', 'base/parallel.c', 'base/sha256.c',
    'base/sizes.c',
    'cpu/paths.c', 'cpu/tasks.c', 'cpu/tensor_core.c',
    'cuda/context.c', 'cuda/driver.c', 'cuda/nvrtc.c', 'cuda/nvrtc_search.c',
    'jit/cache.c', 'jit/compiler.c', 'jit/spec.c',
    'runtime/checks.c', 'runtime/compile.c', 'runtime/engine.c', 'runtime/force.c', 'runtime/info.c',
    'runtime/launch.c', 'runtime/lifetime.c', 'runtime/loading.c', 'runtime/memory.c', 'runtime/outline.c',
    'runtime/plan.c', 'runtime/regions.c', 'runtime/registry.c', 'runtime/run.c', 'runtime/sequences.c',
    'runtime/steps.c',
  ),
  c_args: '-DSGB_VERSION="@0@"'.format(meson.project_version()),
  kwargs: compiled_like)

# Archives go after the code that calls them, which a dependency's link arguments do.
needs = [declare_dependency(link_args: nvrtc_archives), system_libraries]
nvrtc_choice = nvrtc_archives == [] ? [] : '-DSGB_STATIC_NVRTC'
if get_option('python')
  subdir_done()
endif

soversion = '0'
libraries = both_libraries('sgemm_bi', 'cuda/nvrtc_linked.c',
  c_args: nvrtc_choice,
  link_whole: parts,
  # Exporting nothing else lets the library share a process with another NVRTC.
  link_args: ['-Wl,--version-script=' + meson.current_source_dir() / 'exports.map'],
  link_depends: 'exports.map',
  dependencies: needs,
  version: meson.project_version(),
  soversion: soversion,
  install: true,
  kwargs: compiled_like)

sgemm_bi_dep = declare_dependency(link_with: libraries.get_shared_lib(), include_directories: public_headers)
sgemm_bi_static_dep = declare_dependency(
  link_with: libraries.get_static_lib(), include_directories: public_headers, dependencies: needs)
meson.override_dependency('sgemm_bi', sgemm_bi_dep, static: false)
meson.override_dependency('sgemm_bi', sgemm_bi_static_dep, static: true)

# The project's own programs also borrow the hash and the driver's loader. Those that compile no kernel
# take the second of these, and stay small when NVRTC is linked in.
internals_dep = declare_dependency(include_directories: private_headers, dependencies: sgemm_bi_static_dep)
small_internals_dep = declare_dependency(
  link_with: static_library('small', 'cuda/nvrtc_linked.c', link_whole: parts, kwargs: compiled_like),
  include_directories: private_headers,
  dependencies: system_libraries)

install_subdir('../include', install_dir: get_option('includedir'), strip_directory: true)
import('pkgconfig').generate(
  name: 'sgemm_bi',
  description: 'Matrix products whose bits never change',
  libraries: ['-L${libdir}', '-lsgemm_bi'],
  libraries_private: nvrtc_archives + ['-pthread', '-ldl', '-lm'])

up_from_lib = []
foreach part : get_option('libdir').split('/')
  up_from_lib += '..'
endforeach
foreach name : ['sgemm_bi-config.cmake', 'sgemm_bi-config-version.cmake']
  configure_file(input: name + '.in', output: name,
    configuration: {
      'VERSION': meson.project_version(),
      'SOVERSION': soversion,
      'INCLUDE_FROM_LIB': '/'.join(up_from_lib) / get_option('includedir'),
      'NVRTC_ARCHIVES': nvrtc_archives == [] ? '' : '"' + '" "'.join(nvrtc_archives) + '"',
    },
    install_dir: get_option('libdir') / 'cmake' / 'sgemm_bi')
endforeach
