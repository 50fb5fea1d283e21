#!/usr/bin/env bash
# Uses the library from outside the checkout: installed, and as a subproject.
# The subproject is cloned from the last commit.
set -euo pipefail
# shellcheck source=tests/install/outside.sh
source "$(dirname "$0")/outside.sh"

echo "Installed"
# Beside build/, the compiler's commands are the same as there, so ccache can answer them.
plain=$(mktemp -d "$root/build-plain-XXXX")
trap 'rm -rf "$work" "$plain"' EXIT
# Meson looks for cmocka with pkg-config and then with CMake.
PKG_CONFIG_LIBDIR=/nonexistent CMAKE=/nonexistent meson setup "$plain" "$root" \
    --prefix "$work/prefix" --libdir lib -Dnvrtc=dynamic >setup.log
expect 0 'Tests *: off' cat setup.log
meson install -C "$plain" >/dev/null
use_prefix "$work/prefix"
cmake -S . -B by-cmake -DCMAKE_PREFIX_PATH="$work/prefix" >/dev/null
cmake --build by-cmake >/dev/null
expect 0 "$right" by-cmake/from_c
expect 0 "$right" by-cmake/from_cpp
expect 1 'tools/release --fetch' meson setup no-archives "$root" -Dnvrtc=static -Dnvrtc_dir=/nonexistent

echo "tools/run without a GPU"
expect 0 'trains on the CPU engine' env CUDA_VISIBLE_DEVICES= "$root/tools/run" --steps 20
expect 0 'digest 1370245d9158be3e' env CUDA_VISIBLE_DEVICES= "$root/tools/run" --steps 20

echo "As a subproject"
mkdir subprojects
cp "$here/consumer.meson" meson.build
printf '[wrap-git]\nurl = file://%s\nrevision = head\n[provide]\ndependency_names = sgemm_bi\n' "$root" \
    >subprojects/sgemm-bi.wrap
meson setup by-meson --wrap-mode=forcefallback >/dev/null
ninja -C by-meson >/dev/null
expect 0 "$right" by-meson/from_c
expect 0 "$right" by-meson/from_cpp

echo "NVIDIA's wheel, hidden from the loader"
fetch_wheel nvidia-cuda-nvrtc-cu12 "$root/build/nvrtc"
loader=$(readelf -l prefix/bin/sgb | sed -n 's/.*interpreter: \(.*\)]/\1/p')
expect 0 'sm_86, 0 with spills' env -i PYTHONPATH="$root/build/nvrtc" "$loader" --inhibit-cache prefix/bin/sgb \
    compile --arch sm_86 --family elementwise --cache-dir cache
expect 0 'cache: [1-9][0-9]+ kernels' prefix/bin/sgb cache --cache-dir cache
expect 0 'cache: 0 kernels' prefix/bin/sgb cache --cache-dir cache --clear
expect 1 'cannot be cached: .*Not a directory' env PYTHONPATH="$root/build/nvrtc" prefix/bin/sgb compile --arch sm_86 \
    --cache-dir prefix/bin/sgb/cache

report
