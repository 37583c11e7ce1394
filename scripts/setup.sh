# Sourced by the other scripts: installs what is missing, and enters .venv at the repository's root.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

install_debian_packages() {
  local missing=() package as_root=()
  if ! command -v dpkg-query >/dev/null; then
    echo "This is not Debian or Ubuntu. Make sure that you have the equivalents of: $*"
    return
  fi
  for package in "$@"; do
    [ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || missing+=("$package")
  done
  [ ${#missing[@]} -gt 0 ] || return 0
  echo "Installing Debian packages: ${missing[*]}"
  [ "$(id -u)" = 0 ] || as_root=(sudo)
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"
}

install_debian_packages libvulkan1 mesa-vulkan-drivers glslang-tools vulkan-validationlayers
python3 -c 'import ensurepip' 2>/dev/null || install_debian_packages python3 python3-venv

# Python compiles the few modules that are used, once, which is quicker than pip compiling them all.
unset PYTHONDONTWRITEBYTECODE
wanted=$(pwd && cat pyproject.toml constraints.txt)
if [ "$(cat .venv/installed 2>/dev/null)" != "$wanted" ]; then
  echo "Installing Python packages into .venv: PyTorch, ExecuTorch, transformers and the development tools"
  [ -x .venv/bin/pip ] || python3 -m venv .venv
  # Alone and first, so that ExecuTorch's requirements do not choose the build of torch.
  .venv/bin/pip install -q --no-compile -c constraints.txt torch
  .venv/bin/pip install -q --no-compile -c constraints.txt -e '.[dev]'
  echo "$wanted" >.venv/installed
fi
export PATH=$PWD/.venv/bin:$PATH

# PyPI's torchvision needs CUDA's libraries, which a CPU build of torch lacks. conda-forge's needs only a newer libstdc++.
if command -v micromamba >/dev/null; then
  if [ ! -d .torchvision ]; then
    echo "Installing conda-forge's torchvision into .torchvision"
    python_tag=$(python -c 'import sys; print("py%d%d" % sys.version_info[:2])')
    micromamba create -q -y -p "$PWD/.torchvision" -c conda-forge --no-deps "torchvision=0.28.0=cpu_$python_tag*" libstdcxx
  fi
  export PYTHONPATH=$(echo "$PWD"/.torchvision/lib/python3.*/site-packages) LD_LIBRARY_PATH=$PWD/.torchvision/lib
elif ! pip show -q torchvision 2>/dev/null; then
  pip install -q --no-compile -c constraints.txt torchvision
fi
