#!/bin/bash
# Builds a Python for another platform, or a tool, in a folder: setup.sh windows|arm|conda|actionlint FOLDER
# The interpreters are conda-forge's, which micromamba unpacks for any platform.
set -euo pipefail
here=$(dirname "$(realpath "$0")")
mkdir -p "$2"
folder=$(realpath "$2")
cd "$folder"

CORE="numpy llvmlite ml_dtypes safetensors platformdirs typer rich pytest hypothesis expecttest psutil"
ONNX="onnx==1.24.0 onnxruntime==1.32.0 protobuf flatbuffers onnxscript onnx-ir"
TORCH="torch==2.13.0 sympy mpmath<1.4 networkx jinja2 markupsafe fsspec filelock setuptools"

interpreter() {
    micromamba create --yes --quiet --prefix "$folder/$1" --platform "$2" \
        --channel conda-forge --override-channels python=3.11
}

wheels() {
    "${PYTHON:-python3}" -m pip install --quiet --no-compile --upgrade --python-version 3.11 \
        --only-binary=:all: --target "$@"
}

case $1 in
windows)
    export WINEPREFIX=$folder/wine WINEDEBUG=-all
    WINEDLLOVERRIDES="mscoree,mshtml=;winemenubuilder.exe=d" wineboot --init
    python=wine/drive_c/python
    interpreter $python win-64
    rm -rf $python/lib # packages for any platform land here, and Windows would take it for Lib
    wheels $python/Lib/site-packages --platform win_amd64 $CORE colorama h5py
    wheels $python/Lib/site-packages --platform win_amd64 --no-deps $ONNX $TORCH
    x86_64-w64-mingw32-gcc -shared "$here/bcryptprimitives.c" -o $python/bcryptprimitives.dll
    ;;
arm)
    interpreter arm linux-aarch64
    tags=$(printf -- "--platform manylinux%s_aarch64 " _2_28 _2_27 _2_26 _2_24 2014)
    wheels arm/lib/python3.11/site-packages $tags $CORE
    wheels arm/lib/python3.11/site-packages $tags --no-deps $ONNX
    cp "$here/emulated-python" arm/bin
    # qemu looks here first for any file. ONNX Runtime would crash on an x86 processor's cpuinfo.
    mkdir -p arm/root/proc
    ln -sfn /usr/aarch64-linux-gnu/lib arm/root/lib
    for core in $(seq 0 $(($(nproc --all) - 1))); do
        printf '%s\t: %s\n' processor "$core" Features "fp asimd" "CPU implementer" 0x41 \
            "CPU architecture" 8 "CPU variant" 0x0 "CPU part" 0xd08 "CPU revision" 3
        echo
    done > arm/root/proc/cpuinfo
    ;;
conda)
    interpreter conda linux-64
    conda/bin/python -m pip install --quiet $CORE $ONNX
    ;;
actionlint)
    micromamba create --yes --quiet --prefix "$folder/actionlint" \
        --channel conda-forge --override-channels actionlint
    ;;
esac
touch "$1.ready"
