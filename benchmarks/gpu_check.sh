#!/usr/bin/env bash
# Everything that needs a GPU, with no network: tests, memory and race checks of the kernels,
# a short training run, and the timings. It needs neither fire nor visdom.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

"$python" -c 'from utils.hardware import pick_device; pick_device("cuda")'
"$python" -m pytest -q tests/test_gpu.py tests/test_ops.py -k gpu

if command -v compute-sanitizer >/dev/null; then
  for tool in memcheck racecheck; do
    # Without the caching allocator, each tensor's bounds are the ones that get checked.
    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool "$tool" --error-exitcode 1 \
      --kernel-name 'regex=^(nms_masks|nms_scan|roi_(un)?(pool|align)_)' \
      "$python" -m pytest -q tests/test_ops.py -k gpu
  done
else
  echo "compute-sanitizer is not on the PATH, so the kernels' memory use is not checked" >&2
fi

"$python" - "$scratch" <<'PYTHON'
import json, sys, pathlib, train

train.show_messages()
train.train(out=sys.argv[1], pretrained=False, visdom=False, epoch=12, device="cuda")
last = pathlib.Path(sys.argv[1], "metrics.jsonl").read_text().splitlines()[-1]
assert json.loads(last)["map"] > 0.7, "the demo did not learn"
PYTHON

"$python" -m benchmarks.ops
"$python" -m benchmarks.detector
"$python" -m benchmarks.detector --size 480 640 --batch-size 4
export FRCNN_CUDA_GRAPHS=1
"$python" -m benchmarks.detector --model resnet50_fpn --batch-size 2
"$python" -m benchmarks.detector --model ssd300 --batch-size 4
