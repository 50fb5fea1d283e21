if meson.version().version_compare('>= 1.3')
  python = import('python').find_installation(pure: false)
  python.extension_module('_native', 'native.c', '../cuda/nvrtc_linked.c',
    c_args: nvrtc_choice,
    include_directories: private_headers,
    link_whole: parts,
    link_args: ['-s', '-Wl,--version-script=' + meson.current_source_dir() / 'exports.map'],
    dependencies: needs,
    limited_api: '3.10',
    subdir: 'sgemm_bi',
    install: true)
  install_subdir('sgemm_bi', install_dir: python.get_install_dir(),
    exclude_directories: ['__pycache__', 'torch/__pycache__'])
else
  error('The Python package needs Meson 1.3 or later. `pip install .` fetches it.')
endif
