# Shared by the scripts in tools/. Sourcing it moves to the repository's root.
# shellcheck shell=bash
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."

# Kept outside the checkout, so that every clone shares it.
cache="${XDG_CACHE_HOME:-$HOME/.cache}/graphopt"

# Installs those of the named Debian packages that are missing.
install_packages() {
  local package missing=() as_root=()
  for package in "$@"; do
    [[ $(dpkg-query -W -f='${Status}' "$package" 2>/dev/null) == *"ok installed" ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  echo "Installing ${missing[*]}" >&2
  ((EUID == 0)) || as_root=(sudo)
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >&2
}

install_build_packages() {
  install_packages g++ cmake make ninja-build ccache \
    libabsl-dev nlohmann-json3-dev libfmt-dev libspdlog-dev libcli11-dev libyaml-cpp-dev libhwy-dev
}

# Configures build/ with the given arguments. An existing one keeps its generator.
configure() {
  local generator=(-G Ninja)
  [[ -f build/CMakeCache.txt ]] && generator=()
  cmake -S . -B build "${generator[@]}" --log-level=WARNING "$@"
}

# Sets `python` to an interpreter that has PyTorch and the test tools: $GRAPHOPT_TEST_PYTHON, or an
# environment of our own. conda-forge's PyTorch is for the CPU alone, and a fraction of PyPI's size.
install_python() {
  python="${GRAPHOPT_TEST_PYTHON:-$cache/env/bin/python}"
  if [[ -z ${GRAPHOPT_TEST_PYTHON:-} && ! -f $cache/env/.complete ]]; then
    rm -rf "$cache/env"
    mkdir -p "$cache"
    if command -v micromamba >/dev/null; then
      micromamba create -y -q -p "$cache/env" -c conda-forge pytorch-cpu=2.14 transformers pip
    else
      install_packages python3-venv python3-dev
      /usr/bin/python3 -m venv "$cache/env"
      "$python" -m pip install -q 'torch==2.14.*' transformers
    fi
    touch "$cache/env/.complete"
  fi
  "$python" -m pip install -q --root-user-action=ignore -r tools/setup/requirements.txt
}
