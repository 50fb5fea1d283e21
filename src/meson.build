subdir('cuda')

compiled_like = {'include_directories': private_headers, 'gnu_symbol_visibility': 'hidden'}

instruction_sets = {'baseline': []}
if host_machine.cpu_family() == 'x86_64'
  instruction_sets += {'avx2': ['-mavx2', '-mfma'], 'avx512': ['-mavx512f', '-mfma']}
endif
parts = []
foreach name, flags : instruction_sets
  parts += static_library('panels_' + name, 'ops/dense/cpu_panels.c',
    c_args: flags + ['-DSGB_PANELS=sgb_panels_' + name], kwargs: compiled_like)
endforeach

foreach name, double : {'f32': '0', 'f64': '1'}
  parts += static_library('qr_' + name, 'ops/qr/cpu.c', c_args: '-DSGB_DOUBLE=' + double, kwargs: compiled_like)
endforeach

parts += static_library('core',
  embedded_kernels,
  files(
    'base/device.c', 'base/error.c', 'base/log.c', 'base/parallel.c', 'base/sha256.c', 'base/sizes.c',
    'ops/dense/cpu_plain.c', 'ops/dense/cpu.c', 'cpu/tasks.c',
    'cuda/context.c', 'cuda/driver.c', 'cuda/nvrtc.c', 'cuda/nvrtc_search.c',
    'jit/cache.c', 'jit/compiler.c', 'jit/kernel_set.c',
    'runtime/checks.c', 'runtime/compile.c', 'runtime/engine.c', 'runtime/registry.c', 'runtime/info.c', 'runtime/launch.c', 'runtime/memory.c',
    'runtime/operation.c', 'runtime/plan.c', 'runtime/regions.c',
    'ops/dense/costs.c', 'runtime/steps.c', 'ops/dense/tiled.c',

    'ops/dense/run.c', 'ops/dense/calls.c', 'ops/dense/check.c',
    'ops/dense/choose.c', 'ops/dense/kernels.c', 'ops/dense/layout.c', 'ops/dense/plan.c', 'ops/dense/variants.c',

    'ops/quantized/cpu.c', 'ops/quantized/calls.c',
    'ops/quantized/plan_coding.c', 'ops/quantized/kernels.c', 'ops/quantized/plan_gemm.c',

    'ops/binary/cpu.c', 'ops/binary/calls.c', 'ops/binary/plan.c',

    'ops/qr/stages.c', 'ops/qr/calls.c', 'ops/qr/plan.c',

    'ops/rows/cpu.c', 'ops/rows/calls.c', 'ops/rows/plan.c',
    'ops/attention/cpu.c', 'ops/attention/calls.c', 'ops/attention/plan.c',
    'ops/grouped/cpu.c', 'ops/grouped/calls.c', 'ops/grouped/plan.c',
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
