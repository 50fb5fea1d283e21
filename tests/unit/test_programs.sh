#!/usr/bin/env bash
# sgb and the example, as a user runs them. Usage: test_programs.sh SGB TRAIN_MLP LICENSE
set -euo pipefail
sgb=$1 example=$2 licence=$3 here=$(dirname "$0")
# shellcheck source=tests/support/expect.sh
source "$here/../support/expect.sh"
export CUDA_VISIBLE_DEVICES=

expect 0 'Usage: sgb' "$sgb" --help
expect 0 '^sgb [0-9]+\.[0-9]+\.[0-9]+$' "$sgb" --version
expect 2 'a command is needed' "$sgb"
expect 2 "'train' is not a command" "$sgb" train
expect 2 'is not an option' "$sgb" info --fast
expect 2 'info does not take --json' "$sgb" info --json
expect 2 "--device is 'gpu'" "$sgb" verify --device gpu
expect 2 'needs --arch' "$sgb" compile
expect 2 'sm_80 .* or newer' "$sgb" compile --arch sm_75
expect 2 "no suite 'quick'" "$sgb" bench --suite quick
expect 2 "--shape is '1,2'" "$sgb" bench --shape 1,2
expect 2 'not f32' "$sgb" bench --shape 1,2,3 --dtype f32 --tier tensor
expect 3 'cannot be used' "$sgb" info
expect 3 'cannot be used' "$sgb" verify
expect 0 'arithmetic +ampere' "$sgb" info --device cpu-ampere
expect 2 "no op 'sparse'" "$sgb" verify --family sparse
expect 2 'takes no architecture' "$sgb" verify --device cpu --arch sm_80
expect 0 'Suites: train .* attention grouped' "$sgb" --help
expect 0 'cache is off' "$sgb" cache --cache-dir ''

expect 3 'add --device cpu' "$example" "$licence"
expect 1 'cannot be opened' "$example" --device cpu /no/such/file
expect 0 'step +20 +loss [23]\.' "$example" --device cpu --steps 20 "$licence"
expect 0 'digest 1370245d9158be3e' "$example" --device cpu --steps 20 "$licence"
report
