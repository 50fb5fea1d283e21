# The one list of ops, in the order of their SGB_FAMILY_ bits. The library, sgb, the tests and Python all follow it.
ops = ['dense', 'quantized', 'binary', 'qr', 'rows', 'attention', 'grouped', 'elementwise', 'random', 'scatter', 'scan',
  'adam', 'convolution', 'gated', 'rope', 'tokens', 'accumulate', 'copy', 'wide', 'gather', 'solve', 'recurrent',
  'decoding', 'entropy', 'checksum', 'delta', 'short_conv', 'gated_norm', 'fp8', 'fused_rows']

op_sources = []
op_rows = []
foreach op : ops
  subdir(op) # which sets op_kernels to its files in kernels_src/
  foreach name : op_kernels
    kernel_names += op / name
  endforeach
  op_rows += 'X(@0@)'.format(op)
endforeach

configure_file(output: 'list.h', configuration: {'SGB_OPS(X)': ' '.join(op_rows), 'SGB_OP_COUNT': ops.length()})
