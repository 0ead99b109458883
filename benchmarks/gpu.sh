#!/usr/bin/env bash
# Runs everything that needs a GPU: its tests, the default job, and the speed and accuracy benchmarks.
set -uo pipefail
cd "$(dirname "$0")/.."
references=$(mktemp -d)
trap 'rm -r "$references"' EXIT
failed=0
step() { "${PYTHON:-python3}" -m "$@" || failed=1; }
step pytest -m gpu tests/models/clip/kernels tests/test_gpu.py
step benchmarks.job
step benchmarks.scale --rows 4000000 --device cuda
for model in ViT-L-14 ViT-B-32; do
    step benchmarks.stages --model "$model" --references "$references"
    step benchmarks.throughput --model "$model" --references "$references" --variants int8 fp8 --peer-rows 28800
    step benchmarks.precision --model "$model" --baseline-device cuda
done
step benchmarks.audit --model ViT-L-14 --cases reference none
for precision in int8 fp8; do
    step benchmarks.audit --model ViT-L-14 --cases reference --precision "$precision"
done
exit "$failed"
