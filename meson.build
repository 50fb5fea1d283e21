project('sgemm-bi', 'c',
  version: '0.3.0',
  license: 'Apache-2.0',
  meson_version: '>= 0.61',
  default_options: ['c_std=c11', 'buildtype=release', 'warning_level=3'])

cc = meson.get_compiler('c')
fs = import('fs')

# Every fused operation is an explicit fmaf, and no flag from outside may loosen the arithmetic.
# Nothing reads errno or the exception flags after arithmetic, and saying so lets loops be vectorised.
exact_arithmetic = ['-fno-fast-math', '-ffp-contract=off', '-fno-math-errno', '-fno-trapping-math']
add_project_arguments(exact_arithmetic, '-D_GNU_SOURCE', '-Wshadow', '-Wno-missing-field-initializers',
  language: 'c')
if get_option('fuzz')
  add_project_arguments('-fsanitize=fuzzer-no-link', language: 'c')
  add_project_link_arguments('-fsanitize=fuzzer-no-link', language: 'c')
endif

public_headers = include_directories('include')
private_headers = include_directories('include', 'src', 'kernels_src')
system_libraries = [dependency('threads'), cc.find_library('dl', required: false), cc.find_library('m')]

subdir('src')

if get_option('python')
  subdir('tools')
  subdir('src/python')
elif not meson.is_subproject() # which builds only the libraries
  subdir('tools')
  sgb = executable('sgb', 'tools/sgb/main.c', command_sources, dependencies: [harness_dep, internals_dep], install: true)
  foreach name : ['fit_costs', 'list_kernels']
    executable(name, 'tools' / name + '.c', dependencies: [harness_dep, small_internals_dep])
  endforeach
  subdir('docs/examples')

  cmocka = dependency('cmocka', required: get_option('tests'))
  if cmocka.found()
    subdir('tests')
  endif
  summary('Tests', cmocka.found() ? 'on' : 'off (they need cmocka)')
endif
