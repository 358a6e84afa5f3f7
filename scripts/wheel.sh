#!/usr/bin/env bash
# Makes a manylinux_2_28 wheel, on any Linux that has micromamba, Python and a C++ compiler.
set -euo pipefail

usage() {
  cat <<'END'
usage: scripts/wheel.sh [x86_64 | aarch64]

Writes dist/*.whl for this machine's processor, or cross-compiles it for the one that is named.
TRT_FMHA_CUDA, TRT_FMHA_ARCHS and the other settings of an install apply. PYTHON is read too.
END
}

processor=${1:-$(uname -m)}
case $processor:$# in
  x86_64:[01]) platform=linux-64 ;;
  aarch64:[01]) platform=linux-aarch64 ;;
  -h:1 | --help:1) usage; exit ;;
  *) usage >&2; exit 2 ;;
esac
if ! command -v micromamba >/dev/null; then
  echo "error: micromamba is not on the PATH: install it, as it fetches the C++ compiler" >&2
  exit 2
fi

cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export TRT_FMHA_CUBIN_CACHE=${TRT_FMHA_CUBIN_CACHE:-$PWD/build/cubins}

micromamba create --yes --quiet --prefix "$work/gcc" --override-channels --channel conda-forge \
  "gxx_impl_$platform=14" "sysroot_$platform=2.28"
"${PYTHON:-python3}" -m venv "$work/tools"
"$work/tools/bin/pip" install --quiet 'auditwheel>=6.4' patchelf wheel
export PATH=$work/tools/bin:$PATH

# This compiler's C++ library is later than manylinux_2_28 allows, so it is linked in, and
# plugin_src/exports.map hides it. Its own specs would write its folder into each library's RPATH.
compiler=$work/gcc/bin/$processor-conda-linux-gnu-g++
"$compiler" -dumpspecs >"$work/specs"
CXX=$compiler LDFLAGS="-static-libstdc++ -specs=$work/specs" \
  pip wheel --no-deps --wheel-dir "$work/built" -C build-dir="$work/build" \
  -C cmake.define.CMAKE_SYSTEM_NAME=Linux -C cmake.define.CMAKE_SYSTEM_PROCESSOR="$processor" .

# pip has named this machine's processor, for which it also had to fetch the kernels' compiler.
wheel tags --remove --platform-tag "linux_$processor" "$work"/built/*.whl
# auditwheel takes no tag of another processor, but finds the oldest that such a wheel allows.
tag=manylinux_2_28_$processor
[[ $processor == "$(uname -m)" ]] || tag=auto
auditwheel repair --plat "$tag" --only-plat --wheel-dir dist "$work"/built/*.whl
