# A workflow for a repository that holds a model: it fails when the model converts, builds or runs
# slower than the committed baseline. Copy it to .github/workflows/.
#
# The runner needs an NVIDIA driver, cargo, g++ and python3. Set the repository variable
# TRTFORGE_GIT to trtforge's git URL. To make or renew the baseline, commit the results.json of a
# run as bench/baseline.json.
name: Model benchmark

on:
  push:
  workflow_dispatch:

permissions:
  contents: read

# Two jobs on one GPU would spoil each other's timings.
concurrency: gpu-benchmark

jobs:
  bench:
    runs-on: [self-hosted, linux, gpu]
    steps:
      - uses: actions/checkout@v4
        with:
          lfs: true
      - name: Install
        env:
          TRTFORGE_GIT: ${{ vars.TRTFORGE_GIT }}
        run: |
          python3 -m venv "$RUNNER_TEMP/tools"
          "$RUNNER_TEMP/tools/bin/pip" install tensorrt-rtx-cu12-libs==1.7.1.116 nvidia-cuda-cupti-cu12
          cargo install --locked --git "$TRTFORGE_GIT" --root "$RUNNER_TEMP/tools" --features cuda,tensorrt trtforge
          echo "VIRTUAL_ENV=$RUNNER_TEMP/tools" >> "$GITHUB_ENV"
          echo "$RUNNER_TEMP/tools/bin" >> "$GITHUB_PATH"
      - run: trtforge doctor
      - name: Benchmark
        run: |
          options=(--dim batch=1:8:32 --cost "wall,cpu,gpu,kernel" --json results.json)
          if [ -f bench/baseline.json ]; then options+=(--baseline bench/baseline.json); fi
          trtforge bench model.onnx "${options[@]}"
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: benchmark
          path: results.json
