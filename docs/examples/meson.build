train_mlp = executable('train_mlp', 'train_mlp.c', dependencies: sgemm_bi_dep)
lm = executable('lm', 'lm.c', dependencies: sgemm_bi_static_dep)
