train_mlp = executable('train_mlp', 'train_mlp.c', dependencies: sgemm_bi_dep)
