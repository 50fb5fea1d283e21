#!/usr/bin/env bash
# The example language model, as a user runs it. Usage: test_lm.sh LM LICENSE [DEVICE]
# The digests are those of sm_90 and later.
set -euo pipefail
lm=$(realpath "$1") licence=$(realpath "$2") device=${3:-cpu}
# shellcheck source=tests/support/expect.sh
source "$(dirname "$0")/../support/expect.sh"
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT
cd "$scratch"
weights='weights digest 5d0bdb84f20a4a43' text='text digest 5e34e1a958845ea7'
train=("$lm" --device "$device" --steps 6 --batch 3 --context 24 --tokens 30 --samples 3)
generate=("$lm" --device "$device" --steps 0 --tokens 30 --samples 3 --load)

expect 0 'step +6 +loss [34]\.' "${train[@]}" "$licence"
for batch in 1 2 5; do
    expect 0 "$text" "${generate[@]}" lm.bin --sample-batch "$batch"
done
{ printf '\xEF\xBB\xBF' && sed 's/$/\r/' "$licence"; } >windows.txt
expect 0 "$weights" "${train[@]}" windows.txt

: >empty.txt
head -c 24 "$licence" >short.txt
printf '\xFF\xFEa\0' >wide.txt
head -c 1000 lm.bin >cut.bin
expect 1 'missing.txt: No such file' "${train[@]}" missing.txt
expect 1 'Is a directory' "${train[@]}" .
expect 1 'empty.txt: is empty' "${train[@]}" empty.txt
expect 1 'too short: it has 24 bytes, and a sequence needs 25' "${train[@]}" short.txt
expect 1 'UTF-16' "${train[@]}" wide.txt
expect 1 'will not be overwritten' "${train[@]}" windows.txt --save windows.txt
expect 1 'nowhere/lm.bin.*No such file' "${train[@]}" windows.txt --save nowhere/lm.bin
expect 1 'cut short' "${generate[@]}" cut.bin
expect 1 'is not a saved model' "${generate[@]}" windows.txt
expect 2 'second text file' "$lm" missing.txt "$licence"
expect 2 'multiple of 64' "$lm" --width 100
expect 2 'needs a number from 1' "$lm" --batch 0
expect 2 'lacks its value' "$lm" --steps
expect 3 'add --device cpu' env CUDA_VISIBLE_DEVICES= "$lm" "$licence"
expect 0 "$weights" "${generate[@]}" lm.bin
report
