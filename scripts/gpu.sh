#!/usr/bin/env bash
# Builds, tests and times the project on a GPU machine, straight from a checkout.
set -euo pipefail

usage() {
  cat <<'END'
usage: scripts/gpu.sh [--logs DIR] [--name NAME] [--timeout SECONDS] COMMAND [ARGUMENTS...]

  build     CMake into trt_fmha_plugin/lib; arguments go to CMake's configure step
  test      the GPU tests; arguments go to pytest (-k via_gen, via_bert or via_sm75 picks a route)
  sanitize  their short subset under compute-sanitizer; arguments go to pytest
  bench     the benchmark; arguments go to `trt-fmha bench`
  python    Python, with the checkout and the wheels importable
  all       build, test, sanitize and bench; `all --no-build` uses the libraries that are there
  wheels    download the wheels that a machine with PyTorch may lack into carry/wheels

Only `build` and `all` compile. Wheels in carry/wheels are installed offline, into build/.

  --logs     or TRT_FMHA_LOG_DIR: output is appended to NAME.log there (default build/logs)
  --name     of the log and of the benchmark's JSON file (default: the command)
  --timeout  or TRT_FMHA_TIMEOUT: for each process (default: build 1200, others 180)
  TRT_FMHA_WORKERS (8), TRT_FMHA_SANITIZER (memcheck) and PYTHON (python3) are read too.
END
}

logs=${TRT_FMHA_LOG_DIR:-} limit=${TRT_FMHA_TIMEOUT:-} name=
while [[ ${1:-} == --* && $# -ge 2 ]]; do
  case $1 in
    --logs) logs=$2 ;;
    --name) name=$2 ;;
    --timeout) limit=$2 ;;
    *) usage >&2; exit 2 ;;
  esac
  shift 2
done
[[ -z $logs ]] || logs=$(realpath -m -- "$logs")
cd "$(dirname "$0")/.."
logs=${logs:-$PWD/build/logs}
python=${PYTHON:-python3}
export PYTHONUNBUFFERED=1

# logged LOG DEFAULT_SECONDS COMMAND...
logged() {
  local log=${name:-$1} seconds=${limit:-$2} start=$SECONDS status=0
  shift 2
  mkdir -p "$logs"
  timeout --kill-after=5 "$seconds" "$@" 2>&1 | tee -a "$logs/$log.log" || status=$?
  echo "$log: exit $status after $((SECONDS - start)) s (limit $seconds s)" | tee -a "$logs/$log.log"
  return "$status"
}

# Installs each wheel once, into a folder of its own, so that any subset may be present.
use_wheels() {
  local wheel site path=$PWD
  for wheel in carry/wheels/*.whl; do
    [[ -e $wheel ]] || continue
    site=$PWD/build/wheels/$(basename "$wheel" .whl)
    if [[ ! -d $site ]]; then
      rm -rf "$site.partial"
      "$python" -m pip install --quiet --no-index --no-deps --no-compile --no-cache-dir \
        --disable-pip-version-check --target "$site.partial" "$wheel" 2>/dev/null &&
        mv "$site.partial" "$site" || echo "$wheel does not install into $python: left out" >&2 &
    fi
    path+=:$site
  done
  wait
  export PYTHONPATH=$path${PYTHONPATH:+:$PYTHONPATH}
}

# Sets `pytest`. Naming a test file replaces the whole folder. Workers share compiled PTX.
prepare_pytest() {
  use_wheels
  export OMP_NUM_THREADS=1 CUDA_CACHE_MAXSIZE=4294967296 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
  pytest=("$python" -m pytest -q -rs --tb=short --color=no -p no:cacheprovider)
  pytest+=(-p xdist.plugin -p pytest_timeout --timeout-method=thread --maxschedchunk=2)
  [[ " $*" == *" tests/"* ]] || pytest+=(tests/gpu)
}

run_build() {
  logged build 1200 cmake -S . -B build/gpu -DCMAKE_INSTALL_LIBDIR=lib \
    -DPython_EXECUTABLE="$(command -v "$python")" "$@" &&
    logged build 1200 cmake --build build/gpu --parallel "$(nproc)" &&
    logged build 1200 cmake --install build/gpu --prefix "$PWD/trt_fmha_plugin"
}

run_test() {
  prepare_pytest "$@"
  logged test 180 "${pytest[@]}" -n "${TRT_FMHA_WORKERS:-8}" --max-worker-restart=40 \
    --timeout=40 --durations=3 "$@"
}

# Without the caching allocator, each tensor is an allocation whose bounds the tool knows.
run_sanitize() {
  prepare_pytest "$@"
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 logged sanitize 180 compute-sanitizer \
    --tool "${TRT_FMHA_SANITIZER:-memcheck}" --kernel-name kns=fmha_ --target-processes all \
    --report-api-errors no --show-backtrace device --print-limit 10 --error-exitcode 1 \
    --require-cuda-init no "${pytest[@]}" -m sanitizer -n 4 --max-worker-restart=4 --timeout=90 "$@"
}

run_bench() {
  use_wheels
  logged bench 180 "$python" -m trt_fmha_plugin.bench --json "$logs/${name:-bench}.json" "$@"
}

run_python() {
  use_wheels
  logged python 180 "$python" "$@"
}

run_all() {
  local step status=0
  [[ ${1:-} == --no-build ]] || run_build
  for step in test sanitize bench; do
    ("run_$step") || status=1
  done
  return "$status"
}

run_wheels() {
  "$python" -m pip download --no-deps --only-binary=:all: --dest carry/wheels \
    --python-version 3.12 --implementation cp --platform=manylinux_2_{17,24,27,28}_x86_64 \
    onnx-graphsurgeon==0.6.1 polygraphy==0.53.6 fa3-fwd==0.0.3 nvidia-cudnn-frontend==1.18.0 "$@"
}

case ${1:-} in
  build | test | sanitize | bench | python | all | wheels) "run_$1" "${@:2}" ;;
  -h | --help) usage ;;
  *) usage >&2; exit 2 ;;
esac
