#!/bin/sh
# Runs trtforge's GPU checks. It needs NVIDIA's driver, and nothing else.
#   ./run.sh                           everything
#   ./run.sh gpu::cupti                the checks whose names hold this; this one needs no TensorRT
#   TRTFORGE_TARGET=default ./run.sh   build for TensorRT-RTX's default GPUs, not the current one
set -eu
here=$(cd "$(dirname "$0")" && pwd)
export TRTFORGE_LIBRARY_PATH="${TRTFORGE_LIBRARY_PATH:-}:$here/lib" ORT_DISABLE_TELEMETRY=1
export TRTFORGE_BINARY="$here/trtforge" TRTFORGE_TEST_CASES="$here/cases" TRTFORGE_REQUIRE_GPU=1
# The archive `answer` has only what the first check needs.
has_rest() { [ -d "$here/cases" ]; }
! has_rest || "$here/trtforge" doctor

working=
for target in ${TRTFORGE_TARGET:-current default}; do
    if report=$(TRTFORGE_TARGET=$target timeout 25 "$here/checks" ::first_engine 2>&1); then
        working=$target
        break
    fi
    printf 'An engine for the target `%s` does not run, or takes over 25 s:\n%s\n' "$target" "$report"
done

# One at a time, since timings and profilers need the GPU to themselves.
if [ -z "$working" ]; then
    echo "ANSWER: this TensorRT does not run on this GPU. Only the checks that need none can follow."
    ! has_rest || "$here/checks" --test-threads=1 gpu::cupti
    exit 1
fi
echo "ANSWER: this TensorRT runs on this GPU, with the target \`$working\`."
has_rest || { echo "For the other checks, unpack the archive \`rest\` too."; exit 0; }
[ $# -gt 0 ] || set -- gpu::
TRTFORGE_TARGET=$working exec "$here/checks" --test-threads=1 "$@"
