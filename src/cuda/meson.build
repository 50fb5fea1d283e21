# Sets nvrtc_archives: empty, or the three files to link in.
nvrtc_folders = [get_option('nvrtc_dir')]
if get_option('nvrtc_dir') == ''
  nvrtc_folders = []
  foreach variable : ['CONDA_PREFIX', 'CUDA_HOME', 'CUDA_PATH']
    root = run_command('printenv', variable, check: false).stdout().strip()
    if root != ''
      nvrtc_folders += [root / 'lib64', root / 'targets' / host_machine.cpu_family() + '-linux' / 'lib']
    endif
  endforeach
  nvrtc_folders += '/usr/local/cuda/lib64'
endif

nvrtc_archives = []
foreach folder : get_option('nvrtc') == 'dynamic' ? [] : nvrtc_folders
  found = []
  foreach name : ['libnvrtc_static.a', 'libnvrtc-builtins_static.a', 'libnvptxcompiler_static.a']
    path = meson.global_source_root() / folder / name
    if fs.is_file(path)
      found += path
    endif
  endforeach
  if found.length() == 3
    nvrtc_archives = found
    break
  endif
endforeach

if nvrtc_archives == [] and (get_option('nvrtc') == 'static' or
                             (get_option('nvrtc') == 'auto' and get_option('nvrtc_dir') != ''))
  error('libnvrtc_static.a, libnvrtc-builtins_static.a and libnvptxcompiler_static.a are not together in ' +
        ', '.join(nvrtc_folders) + '. `tools/release --fetch` downloads them and prints a folder for -Dnvrtc_dir.')
endif
summary('NVRTC', nvrtc_archives == [] ? 'dynamic (found at run time)' : 'static, from ' + fs.parent(nvrtc_archives[0]))
