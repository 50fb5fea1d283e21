op_sources += files('calls.c', 'plan.c', 'stages.c')
op_kernels = ['args.h', 'columns.cuh', 'factor.cu', 'factor_held.cu', 'reflect.cu', 'reflector.h', 'start.cu',
  'update.cu']

foreach name, double : {'f32': '0', 'f64': '1'}
  parts += static_library('qr_' + name, 'cpu.c', c_args: '-DSGB_DOUBLE=' + double, kwargs: compiled_like)
endforeach
