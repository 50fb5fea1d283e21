#!/usr/bin/env bash
# The digests that sgb verify prints on the CPU. Usage: test_digests.sh SGB
set -euo pipefail
sgb=$1 here=$(dirname "$0")
# shellcheck source=tests/support/expect.sh
source "$here/../support/expect.sh"

printed=$("$sgb" verify --device cpu --seed 5 && "$sgb" verify --device cpu-ampere &&
    "$sgb" verify --device cpu-blackwell --family fp8)
expect 0 '^[0-9]+ skipped because they need a GPU' echo "$printed"
# No release may change a digest, and the manual lists them all.
digests=$(grep -E '^(digest|contract-2) ' <<<"$printed" | sort -u)
expect 0 '' diff <(sort "$here/../data/digests.txt") - <<<"$digests"
expect 0 '' diff <(sed -nE 's/^    (digest|contract-2) /\1 /p' "$here/../../docs/contract.md" | sort) - <<<"$digests"
report
