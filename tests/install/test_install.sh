#!/usr/bin/env bash
# Uses the library from outside the checkout: installed, as a subproject, and from the release's files.
# The subproject is cloned from the last commit.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=tools/setup.sh
source "$here/../../tools/setup.sh"
# shellcheck source=tests/support/expect.sh
source "$here/../support/expect.sh"
need_compiler
need pkg-config=pkg-config cmake=cmake git=git rustc=rustc

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
cp "$here/consumer.c" "$here/CMakeLists.txt" .
cp consumer.c consumer.cpp
right='^product 7 10 15 22$'

# use_prefix FOLDER: checks the headers, the shared library and pkg-config.
use_prefix() {
    local header flags
    read -ra flags <<<"$(PKG_CONFIG_PATH=$1/lib/pkgconfig pkg-config --cflags --libs sgemm_bi)"
    for header in "$1"/include/sgemm_bi.h "$1"/include/sgemm_bi/*.h; do
        expect 0 '' cc -std=c99 -Wall -Wextra -pedantic -Werror -fsyntax-only -x c "$header"
        expect 0 '' c++ -std=c++11 -Wall -Wextra -pedantic -Werror -fsyntax-only -x c++ "$header"
    done
    nm -D --defined-only "$1/lib/libsgemm_bi.so.0" | cut -d' ' -f3 | LC_ALL=C sort >exports
    expect 0 '' diff "$here/../data/exports.txt" exports
    objdump -p "$1/lib/libsgemm_bi.so.0" "$1/bin/sgb" | grep NEEDED >needed
    expect 1 '' grep -vE ' (lib(c|m|dl|rt|pthread)\.so|ld-linux)' needed
    cc consumer.c "${flags[@]}" -o from_c
    c++ consumer.cpp "${flags[@]}" -o from_cpp
    rustc --edition 2021 -D warnings "$root/docs/examples/forward.rs" -L "$1/lib" -o from_rust
    expect 0 "$right" env LD_LIBRARY_PATH="$1/lib" ./from_c
    expect 0 "$right" env LD_LIBRARY_PATH="$1/lib" ./from_cpp
    expect 0 '7.0, 10.0, 15.0, 22.0' env LD_LIBRARY_PATH="$1/lib" ./from_rust -2
    expect 0 '^sgb ' env -i "$1/bin/sgb" --version
}

echo "Installed"
# Meson looks for cmocka with pkg-config and then with CMake.
PKG_CONFIG_LIBDIR=/nonexistent CMAKE=/nonexistent meson setup plain "$root" \
    --prefix "$work/prefix" --libdir lib -Dnvrtc=dynamic >setup.log
expect 0 'Tests *: off' cat setup.log
meson install -C plain >/dev/null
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

echo "The release archive"
if command -v micromamba mamba conda >/dev/null; then
    mkdir release
    tar -C release --strip-components 1 -xf "$(XZ_OPT='-0 -T0' "$root/tools/release" 2>release.log)" ||
        { cat release.log && exit 1; }
    use_prefix "$work/release"
    expect 0 'NVIDIA' cat release/NOTICE release/NVIDIA-LICENSE
    expect 1 '' grep -rF "$root" release/lib/pkgconfig release/lib/cmake
    expect 0 'sm_90a, 0 with spills' env -i release/bin/sgb compile --arch sm_90a --family binary

    echo "The release wheel, on the oldest Python and on this machine's"
    wheel=$(grep '/dist/.*[.]whl$' release.log)
    expect 0 'cp310-abi3-.*manylinux_2_17' echo "$wheel"
    "$root/build-wheel/bin/python" -m pip install --quiet --root-user-action ignore --target site "$wheel"
    expect 1 '' grep -E 'R(UN)?PATH' <(readelf -d site/sgemm_bi/*.so)
    for python in "$root/build-wheel/bin/python" python3; do
        expect 0 "$(grep '^digest rows' "$root/tests/data/digests.txt")" \
            env PYTHONPATH=site "$python" site/bin/sgb verify --device cpu --family rows
    done
else
    echo "skipped: it needs micromamba, mamba or conda"
fi
report
