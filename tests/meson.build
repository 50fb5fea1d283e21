# Suites: host needs nothing, jit needs NVRTC, and gpu needs a GPU. Those two skip themselves without.
support = static_library('support',
  files('support/fake_cuda.c', 'support/mutation.c', 'support/operations.c', 'support/step_rules.c',
    'support/subject.c', 'support/test.c'),
  dependencies: [harness_dep, cmocka])
support_dep = declare_dependency(
  link_with: support,
  include_directories: include_directories('.'),
  dependencies: [harness_dep, cmocka])

# Tests share one cache of compiled kernels, and leave the user's alone.
test_env = environment({
  'SGB_CACHE_DIR': meson.project_build_root() / 'kernel-cache',
  'SGB_TEST_DATA': meson.current_source_dir() / 'data',
})

wrapped = []
foreach function : ['calloc', 'malloc', 'posix_memalign', 'pthread_create']
  wrapped += '-Wl,--wrap=' + function
endforeach

foreach name : ['abi', 'cache', 'cpu', 'engine', 'faults', 'functions', 'interrupt', 'numbers', 'operations',
                'planner', 'tables', 'threads']
  program = executable('test_' + name, 'unit/test_@0@.c'.format(name),
    dependencies: [support_dep, small_internals_dep], link_args: name == 'faults' ? wrapped : [])
  test(name, program, suite: 'host', env: test_env, timeout: 300)
endforeach

# Stand-ins that only tell their version, laid out by the test.
stubs = []
foreach major : ['12', '13']
  stubs += shared_module('stub_nvrtc_' + major, 'support/stub_nvrtc.c',
    c_args: '-DMAJOR=' + major, link_args: '-Wl,-soname,libnvrtc.so.' + major,
    include_directories: private_headers)
endforeach
test('search', executable('test_search', 'unit/test_search.c', dependencies: [support_dep, small_internals_dep]),
  args: stubs, suite: 'host', env: test_env)

test('programs', find_program('unit/test_programs.sh'),
  args: [sgb, train_mlp, files('../LICENSE')], suite: ['host', 'programs'], env: test_env, timeout: 300)

test('lm', find_program('unit/test_lm.sh'),
  args: [lm, files('../LICENSE')], suite: ['host', 'programs'], env: test_env, timeout: 300)

test('digests', find_program('unit/test_digests.sh'), args: sgb, suite: ['host', 'programs'], env: test_env, timeout: 300)

test_compile = executable('test_compile', 'jit/test_compile.c', dependencies: [support_dep, internals_dep])
test('compile', test_compile, args: '--sampled',
  suite: 'jit', env: test_env, timeout: 900, is_parallel: false)

test('primitives', executable('test_primitives', 'gpu/test_primitives.c', dependencies: [support_dep, internals_dep]),
  args: meson.current_source_dir() / 'gpu/primitives.cu', suite: ['jit', 'gpu'], timeout: 300)

# These take the engine as an argument. The ones in unit/ also run on the CPU engine.
foreach folder, names : {'unit': ['attention', 'bad_input', 'cases', 'invariance', 'known_answers', 'large', 'refusals'],
                         'gpu': ['streams']}
  foreach name : names
    program = executable('test_' + name, '@0@/test_@1@.c'.format(folder, name),
      dependencies: [support_dep, internals_dep])
    if folder == 'unit'
      test(name, program, args: 'cpu', suite: 'host', env: test_env, timeout: 300)
    endif
    foreach engine : ['gpu', 'gpu-mma']
      test(name + '-' + engine, program, args: engine, suite: 'gpu', env: test_env, timeout: 600)
    endforeach
  endforeach
endforeach

foreach name : ['each_kernel', 'process', 'stress']
  program = executable('test_' + name, 'gpu/test_@0@.c'.format(name), dependencies: [support_dep, internals_dep])
  test(name, program, args: 'gpu', suite: 'gpu', env: test_env, timeout: 600, is_parallel: false)
endforeach

foreach name : get_option('fuzz') ? ['cache', 'descriptors'] : []
  executable('fuzz_' + name, 'fuzz/fuzz_@0@.c'.format(name),
    dependencies: [support_dep, small_internals_dep], link_args: '-fsanitize=fuzzer')
endforeach
