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

# Configures build/ with the given arguments. An existing one keeps its generator, and looks for
# Python afresh.
configure() {
  local generator=(-G Ninja)
  [[ -f build/CMakeCache.txt ]] && generator=()
  cmake -S . -B build "${generator[@]}" --log-level=WARNING -U '_Python*' -U 'nanobind_*' -U 'NB_*' "$@"
}

# Makes an environment of our own with that release of PyTorch from PyPI, and prints its interpreter.
install_pytorch() {
  local environment="$cache/torch-$1"
  if [[ ! -f $environment/.complete ]]; then
    install_packages python3-venv python3-dev
    /usr/bin/python3 -m venv --clear "$environment"
    "$environment/bin/python" -m pip install -q --no-cache-dir "torch==$1.*" numpy tqdm >&2
    touch "$environment/.complete"
  fi
  echo "$environment/bin/python"
}

# Sets `python` to an interpreter that has the test tools and the newest PyTorch that we support,
# which is what users get. $GRAPHOPT_TEST_PYTHON names another.
install_python() {
  python="${GRAPHOPT_TEST_PYTHON:-$(install_pytorch 2.16)}"
  "$python" -m pip install -q -r tools/setup/requirements.txt
}
