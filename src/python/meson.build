if meson.version().version_compare('>= 1.3')
  python = import('python').find_installation(pure: false)
  interface = custom_target('the C interface for Python',
    output: ['_c.py', 'layout_checks.c'],
    command: [python, files('../../tools/python_interface.py'), meson.project_source_root() / 'include/sgemm_bi', '@OUTPUT@'],
    depends: parts[-1], # which is rebuilt with any header
    install: true,
    install_tag: 'python-runtime',
    install_dir: [python.get_install_dir() / 'sgemm_bi', false])
  # sgb is inside the extension too, so that a wheel holds NVRTC at most once.
  python.extension_module('_native', 'native.c', 'cached_calls.c', 'cached_functions.c', 'cached_operators.c',
    'gates.c', 'named_tensors.c', 'probes.c', 'torch_library.c', '../cuda/nvrtc_linked.c', interface[1], command_sources,
    c_args: nvrtc_choice,
    include_directories: tool_headers,
    link_whole: parts,
    link_with: harness,
    link_args: ['-s', '-Wl,--version-script=' + meson.current_source_dir() / 'exports.map'],
    dependencies: needs,
    limited_api: '3.10',
    subdir: 'sgemm_bi',
    install: true)
  byte_code = []
  foreach folder : ['', 'audit', 'torch', 'torch/_aten', 'torch/_core', 'torch/_dispatch', 'torch/_ops', 'transformers',
                    'transformers/decoding', 'transformers/fp8', 'transformers/fusion', 'transformers/hybrids',
                    'transformers/trainers', 'vllm', 'vllm/model']
    byte_code += folder / '__pycache__'
  endforeach
  install_subdir('sgemm_bi', install_dir: python.get_install_dir(),
    exclude_directories: byte_code,
    exclude_files: '_c.py') # the linter keeps a copy there while it runs
  python.install_sources('_sgemm_bi_startup.py', 'sgemm_bi.pth')
else
  error('The Python package needs Meson 1.3 or later. `pip install .` fetches it.')
endif
