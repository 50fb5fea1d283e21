#!/usr/bin/env bash
# Makes the release's archive and wheel in dist/, and uses them from outside the checkout.
set -euo pipefail
# shellcheck source=tests/install/outside.sh
source "$(dirname "$0")/outside.sh"

echo "The archive"
mkdir release
tar -C release --strip-components 1 -xf "$(XZ_OPT='-0 -T0' "$root/tools/release" 2>release.log)" ||
    { cat release.log && exit 1; }
use_prefix "$work/release"
expect 0 'NVIDIA' cat release/NOTICE release/NVIDIA-LICENSE
expect 1 '' grep -rF "$root" release/lib/pkgconfig release/lib/cmake
expect 0 'sm_90a, 0 with spills' env -i release/bin/sgb compile --arch sm_90a --family binary

echo "The wheel, on the oldest Python and on this machine's"
wheel=$(grep '/dist/.*[.]whl$' release.log)
expect 0 'cp310-abi3-.*manylinux_2_17' echo "$wheel"
"$root/build-wheel/bin/python" -m pip install --quiet --root-user-action ignore --target site "$wheel"
expect 1 '' grep -E 'R(UN)?PATH' <(readelf -d site/sgemm_bi/*.so)
for python in "$root/build-wheel/bin/python" python3; do
    expect 0 "$(grep '^contract-2 rows' "$root/tests/data/digests.txt")" \
        env PYTHONPATH=site "$python" site/bin/sgb verify --device cpu --family rows
done
report
