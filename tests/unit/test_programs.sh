#!/usr/bin/env bash
# sgb and the example, as a user runs them. Usage: test_programs.sh SGB TRAIN_MLP LICENSE
set -euo pipefail
sgb=$1 example=$2 licence=$3
# shellcheck source=tests/support/expect.sh
source "$(dirname "$0")/../support/expect.sh"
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
expect 2 "no family 'sparse'" "$sgb" verify --family sparse
# No release may change a digest.
report=$("$sgb" verify --device cpu --seed 5 && "$sgb" verify --device cpu-ampere --family quantized --family attention)
for digest in \
    'dense scalar +94009ea59ed54381' \
    'dense tensor-hopper +ad9b48b4b2fee644' \
    'quantized scalar +bc7d113e6e00b8e9' \
    'quantized tensor-ampere +4cb268cea1e4c0ee' \
    'quantized tensor-hopper +0e69d26cee0c1fb3' \
    'binary scalar +e3ccc3c409641580' \
    'qr scalar +794b79c293e0683a' \
    'rows scalar +62cdcd7c1a3e50e1' \
    'attention scalar +588b8086a8a11c8d' \
    'attention tensor-ampere +00b9fb6ee1b87565' \
    'attention tensor-hopper +b7811608b33f20a7'; do
    expect 0 "digest $digest" echo "$report"
done
expect 0 'cache is off' "$sgb" cache --cache-dir ''

expect 3 'add --device cpu' "$example" "$licence"
expect 1 'cannot be opened' "$example" --device cpu /no/such/file
expect 0 'step +20 +loss [23]\.' "$example" --device cpu --steps 20 "$licence"
expect 0 'digest 1370245d9158be3e' "$example" --device cpu --steps 20 "$licence"
report
