#!/bin/sh
# Runs trtforge's GPU checks. It needs NVIDIA's driver, and nothing else.
#   ./run.sh                           everything
#   ./run.sh gpu::cupti                the checks whose names hold this; this one needs no TensorRT
#   TRTFORGE_TARGET=default ./run.sh   build for TensorRT-RTX's default GPUs, not the current one
set -eu
here=$(cd "$(dirname "$0")" && pwd)
export TRTFORGE_LIBRARY_PATH="${TRTFORGE_LIBRARY_PATH:-}:$here/lib"
export TRTFORGE_BINARY="$here/trtforge" TRTFORGE_TEST_CASES="$here/cases" TRTFORGE_REQUIRE_GPU=1
"$here/trtforge" doctor
[ $# -gt 0 ] || set -- gpu::
# One at a time, since timings and profilers need the GPU to themselves.
exec "$here/checks" --test-threads=1 "$@"
