# shellcheck shell=bash
# What the scripts in tools/ and .ci/ share. Source it: it sets $root and defines the functions below.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# need CHECK=PACKAGE...: installs the Debian package of each command or pkg-config module that is missing.
need() {
    local pair missing=()
    for pair in "$@"; do
        command -v "${pair%%=*}" >/dev/null || pkg-config --exists "${pair%%=*}" 2>/dev/null ||
            missing+=("${pair#*=}")
    done
    [ ${#missing[@]} = 0 ] || install_packages "${missing[@]}"
}

install_packages() {
    local sudo=()
    if ! command -v apt-get >/dev/null; then
        echo "Please install your system's equivalents of these Debian packages: $*" >&2
        return 1
    fi
    [ "$(id -u)" = 0 ] || sudo=(sudo)
    echo "Installing $*" >&2
    {
        flock 9 # apt fails if another script is using it
        "${sudo[@]}" apt-get update -qq
        "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "$@" >/dev/null
    } 9<"$root/tools/setup.sh"
}

need_compiler() {
    need cc=build-essential meson=meson ninja=ninja-build
}

# build FOLDER [MESON OPTION]...: builds everything, or the words of $ninja_targets.
build() {
    local folder=$1 again=()
    shift
    [ ! -f "$folder/build.ninja" ] || again=(--reconfigure)
    if [ ${#again[@]} = 0 ] || [ $# -gt 0 ]; then
        meson setup "${again[@]}" "$folder" "$root" "$@" >&2
    fi
    # shellcheck disable=SC2086
    ninja -C "$folder" ${ninja_targets:-} >&2
}

# fetch_wheel NAME FOLDER: unpacks a wheel from PyPI, unless it is already there.
fetch_wheel() {
    [ ! -d "$2" ] || return 0
    python3 -m pip --version >/dev/null 2>&1 || install_packages python3-pip
    rm -rf "$2.part"
    python3 -m pip download --quiet --disable-pip-version-check --no-deps --dest "$2.part" "$1" >&2
    python3 -m zipfile --extract "$2.part"/*.whl "$2.part"
    rm "$2.part"/*.whl
    mv "$2.part" "$2"
}

# need_nvrtc FOLDER: if that build finds no NVRTC, fetches NVIDIA's wheel into it and sets SGB_NVRTC.
need_nvrtc() {
    local report
    report=$(CUDA_VISIBLE_DEVICES='' "$1/sgb" info) || true
    if grep -q 'found no usable NVRTC' <<<"$report"; then
        echo "Using NVRTC from NVIDIA's wheel, in $1/nvrtc" >&2
        fetch_wheel nvidia-cuda-nvrtc-cu12 "$1/nvrtc"
        export SGB_NVRTC=$1/nvrtc/nvidia/cuda_nvrtc/lib
    fi
}

# prepare_example ARGUMENT...: builds, and sets $device to the options that an example needs beside those.
# shellcheck disable=SC2034 # the caller reads it
prepare_example() {
    need_compiler
    build "$root/build"
    if [[ " $* " != *" --device cpu"* ]] && command -v nvidia-smi >/dev/null; then
        need_nvrtc "$root/build"
    fi
    local report
    device=()
    if [[ " $* " != *" --device "* && " $* " != *" --help "* ]] && ! report=$("$root/build/sgb" info); then
        echo "No GPU can be used, so this trains on the CPU engine, with the bits of sm_90 and later." >&2
        sed -n 's/^GPU *cannot be used: /The reason: /p' <<<"$report" >&2
        device=(--device cpu)
    fi
}

# need_venv FOLDER REQUIREMENT...: sets $venv to that environment, and makes it if it is not there.
# SGB_PYTHON picks the interpreter.
need_venv() {
    venv=$root/$1
    # Many tests start a process, and without byte code each would compile PyTorch's source again.
    unset PYTHONDONTWRITEBYTECODE
    [ ! -f "$venv/ready" ] || return 0
    local python=${SGB_PYTHON:-python3}
    "$python" -m ensurepip --version >/dev/null 2>&1 || install_packages python3-venv
    "$python" -c 'import os, sysconfig; exit(not os.path.exists(sysconfig.get_path("include") + "/Python.h"))' ||
        install_packages python3-dev
    "$python" -m venv "$venv"
    # uv unpacks PyTorch's gigabytes several times as fast as pip.
    "$venv/bin/pip" install --quiet --disable-pip-version-check uv
    "$venv/bin/uv" pip install --quiet --python "$venv/bin/python" "${@:2}"
    touch "$venv/ready"
}

# need_python: an environment with PyTorch and what the Python tests and checks use.
# SGB_TORCH and SGB_TRANSFORMERS pick other versions, which get an environment of their own.
need_python() {
    need_venv "build-venv${SGB_TORCH:+-$SGB_TORCH}${SGB_TRANSFORMERS:+-$SGB_TRANSFORMERS}" \
        -r "$root/tests/python/requirements.txt" \
        "torch==${SGB_TORCH:-2.11}.*" "transformers==${SGB_TRANSFORMERS:-5.27}.*"
}

# need_vllm RELEASE: an environment with that vLLM, and the PyTorch that it asks for.
need_vllm() {
    need_venv "build-venv-vllm-$1" "vllm==$1.*" 'transformers==5.27.*' 'peft==0.22.*' 'trl==1.20.*' pytest
}

# run_pytest FOLDER ARGUMENT...: installs the wheel into $venv, and runs those tests from outside the checkout.
# SGB_WHEEL takes the absolute path of a wheel that is already built.
run_pytest() {
    need cc=build-essential c++=build-essential
    scratch=$(mktemp -d)
    trap 'rm -rf "$scratch"' EXIT
    cd "$scratch" || return
    "$venv/bin/pip" wheel --quiet --disable-pip-version-check --no-deps --wheel-dir . "${SGB_WHEEL:-$root}"
    "$venv/bin/pip" install --quiet --disable-pip-version-check --no-deps --force-reinstall ./*-abi3-*.whl
    # PyTorch's cache of compiled graphs cannot tell one build of the package from the next.
    TORCHINDUCTOR_CACHE_DIR=$scratch/inductor "$venv/bin/python" -m pytest --quiet "$root/$1" "${@:2}"
}
