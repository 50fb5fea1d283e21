# shellcheck shell=bash
# Source it to work in a folder outside the checkout, with programs that use the library.
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
# shellcheck source=tools/setup.sh
source "$here/../../tools/setup.sh"
# shellcheck source=tests/support/expect.sh
source "$here/../support/expect.sh"
need_compiler
need pkg-config=pkg-config cmake=cmake git=git rustc=rustc

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work" || exit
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
