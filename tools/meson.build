case_sources = files('cases/attention_layouts.c', 'cases/dense_sample.c', 'cases/sequences.c')
foreach op : ops
  case_sources += files('cases' / op + '.c')
endforeach
tool_headers = [private_headers, include_directories('.')]
harness = static_library('harness',
  case_sources,
  files('harness/case.c', 'harness/compare.c', 'harness/cublas.c', 'harness/gpu.c', 'harness/must.c', 'harness/race.c',
    'harness/table.c', 'harness/values.c', 'harness/workload.c'),
  include_directories: tool_headers,
  gnu_symbol_visibility: 'hidden')
harness_dep = declare_dependency(link_with: harness, include_directories: tool_headers)

# All of sgb but its main().
command_sources = files('sgb/bench.c', 'sgb/cli.c', 'sgb/command_line.c', 'sgb/compile.c', 'sgb/info.c', 'sgb/suites.c',
  'sgb/verify.c')
