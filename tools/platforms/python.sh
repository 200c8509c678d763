#!/bin/bash
# Runs the Python that setup.sh built, on this checkout: python.sh windows|arm|conda FOLDER ARGS...
set -euo pipefail
root=$(realpath "$(dirname "$0")/../..")
platform=$1 folder=$(realpath "$2")
shift 2
cd "$root"
export PYTHONPATH=$root/src:$root/tests/support

case $platform in
windows)
    # It works on a copy on drive C:, since on Z: it would see Linux's /proc and /sys.
    copy=$folder/wine/drive_c/recurra
    mkdir -p "$copy" && cd "$copy" && rm -rf ./*
    tar -C "$root" -c --exclude=__pycache__ --exclude=build --exclude=dist --exclude='./.?*' . | tar -x
    export WINEPREFIX=$folder/wine WINEDEBUG=-all PYTHONPATH='C:\recurra\src;C:\recurra\tests\support'
    # No fetching of Mono or Gecko, and conda-forge's C runtime: with Wine's, NumPy and ONNX Runtime crash.
    export WINEDLLOVERRIDES="mscoree,mshtml=;winemenubuilder.exe=d;winedbg.exe=d;ucrtbase,msvcp140=n,b"
    export KMP_AFFINITY=disabled # or importing PyTorch aborts
    wine 'C:\python\python.exe' "$@" < /dev/null 2>&1 | cat
    ;;
arm)
    exec "$folder/arm/bin/emulated-python" "$@"
    ;;
conda)
    exec "$folder/conda/bin/python" "$@"
    ;;
esac
