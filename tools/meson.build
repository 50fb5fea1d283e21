harness = static_library('harness',
  files('harness/digests.c', 'harness/gpu.c', 'harness/must.c', 'harness/trial.c', 'harness/twin.c',
    'harness/values.c'),
  include_directories: private_headers)
harness_dep = declare_dependency(link_with: harness, include_directories: [private_headers, include_directories('.')])

sgb_sources = files(
  'sgb/cli.c', 'sgb/compile.c', 'sgb/info.c', 'sgb/main.c',
  'sgb/bench.c', 'sgb/cublas.c', 'sgb/race.c', 'sgb/suites.c', 'sgb/workload.c',
  'sgb/measure.c', 'sgb/measure_binary.c', 'sgb/measure_qr.c', 'sgb/measure_quantized.c',
  'sgb/verify.c', 'sgb/verify_steps.c',
  'sgb/verify_attention.c', 'sgb/verify_binary.c', 'sgb/verify_dense.c', 'sgb/verify_grouped.c', 'sgb/verify_qr.c',
  'sgb/verify_quantized.c', 'sgb/verify_rows.c',
)

executable('fit_costs', 'fit_costs.c', dependencies: [harness_dep, small_internals_dep])
