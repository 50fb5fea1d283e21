harness = static_library('harness',
  files('harness/digests.c', 'harness/gpu.c', 'harness/must.c', 'harness/trial.c', 'harness/values.c'),
  include_directories: private_headers)
harness_dep = declare_dependency(link_with: harness, include_directories: [private_headers, include_directories('.')])

sgb_sources = files(
  'sgb/bench.c', 'sgb/cli.c', 'sgb/compile.c', 'sgb/cublas.c', 'sgb/info.c', 'sgb/main.c', 'sgb/measure.c',
  'sgb/suites.c', 'sgb/verify.c', 'sgb/verify_dense.c', 'sgb/workload.c',
)

executable('fit_costs', 'fit_costs.c', dependencies: [harness_dep, small_internals_dep])
