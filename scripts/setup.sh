# Sourced by the other scripts: installs what they need on Debian or Ubuntu, saying what it installs.
# Python packages go in .venv, and Mesos and other Pythons in .lab.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
export PATH="$PWD/.venv/bin:$PATH:$PWD/.lab/mesos/bin:/usr/sbin:/sbin"

# Every pip command takes this flag. PIP_CONSTRAINT would replace the constraints of the machine's own pip config.
pinned=--constraint=$PWD/constraints.txt

say() { echo "==> $*" >&2; }

# Prints what decides an installation: the dependencies, their pins and gpuexec's version. Each installation keeps
# a copy as its stamp, and is made again when the copy differs.
install_stamp() { cat pyproject.toml constraints.txt executor/__init__.py; }

as_root() {
  if [ "$(id -u)" = 0 ]; then "$@"; else sudo --preserve-env env PATH="$PATH" PYTHONDONTWRITEBYTECODE=1 "$@"; fi
}

system_packages() {
  local missing=() name
  for name; do
    dpkg-query -W -f '${Status}' "$name" 2>/dev/null | grep -q 'ok installed' || missing+=("$name")
  done
  [ ${#missing[@]} = 0 ] && return
  say "installing system packages: ${missing[*]}"
  as_root apt-get update -qq
  as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qqy --no-install-recommends "${missing[@]}" >/dev/null
}

# Prints the path of a Python of exactly this version that can make a virtual environment, if there is one.
find_python() {
  local python
  for python in ".lab/python$1/bin/python" $(type -aP "python$1") "${PYENV_ROOT:-$HOME/.pyenv}"/versions/"$1".*/bin/python; do
    "$python" -c 'import ensurepip, sys; print(sys._base_executable)' 2>/dev/null && return
  done
  return 0
}

virtual_environment() {
  [ -x .venv/bin/pip ] && return
  if ! python3 -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
    system_packages python3 python3-venv
    python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))' || system_packages python3.11 python3.11-venv
  fi
  say "making the virtual environment .venv"
  local python=python3
  python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))' || python=python3.11
  rm -rf .venv && hash -r && "$python" -m venv .venv
}

python_environment() { # EXTRAS
  virtual_environment
  local stamp=".venv/installed$1"
  if ! cmp -s <(install_stamp) "$stamp"; then
    say "installing gpuexec$1 and its dependencies in .venv"
    # The default kind of editable install has a finder, which adds a tenth to every command's time.
    .venv/bin/pip -qq install "$pinned" --config-settings editable_mode=compat -e ".$1"
    install_stamp >"$stamp"
  fi
  # An installed package has its bytecode, and without that each launch would compile it again.
  .venv/bin/python -m compileall -q executor isolators
}

other_python() { # VERSION
  [ -x ".lab/python$1/bin/python" ] && return
  local python
  python=$(find_python "$1")
  mkdir -p .lab
  if [ -n "$python" ]; then
    "$python" -m venv --without-pip ".lab/python$1"
  elif command -v micromamba >/dev/null; then
    say "installing Python $1 from conda-forge in .lab"
    micromamba create -qy -p "$PWD/.lab/python$1" -c conda-forge "python=$1"
  else
    say "installing Python $1 with uv in .lab"
    UV_PYTHON_INSTALL_DIR="$PWD/.lab/uv" uv venv -q --python "$1" ".lab/python$1"
  fi
}

# Installs Mesos in .lab, and again when the installer's sources change. Another Mesos on PATH comes first.
mesos() {
  local agent
  agent=$(command -v mesos-master >/dev/null && command -v mesos-agent || :)
  [ -z "$agent" ] || [ "$agent" -ef .lab/mesos/bin/mesos-agent ] || return 0
  [ "$(uname -m)" = x86_64 ] || { say "no Mesos is on PATH, and the one that we can install is for x86-64"; return; }
  system_packages g++ libsasl2-2 libsasl2-modules
  .venv/bin/python scripts/mesos-lab/install .lab/mesos >/dev/null
}

# Unpacks the distribution's kernel, without installing it, for a guest that has only cgroup v2.
guest_kernel() {
  [ "$(uname -m)" = x86_64 ] || return 0
  [ -d .lab/kernel ] && return
  local packages download
  # Ubuntu keeps the modules in packages of their own.
  packages=$(apt-cache depends linux-image-amd64 linux-image-generic 2>/dev/null | grep -om1 'linux-image-[0-9].*' || :)
  [ -n "$packages" ] || { as_root apt-get update -qq; packages=$(apt-cache depends linux-image-amd64 linux-image-generic 2>/dev/null | grep -om1 'linux-image-[0-9].*'); }
  [[ $packages != *-generic ]] || packages+=" ${packages/image/modules}"
  say "unpacking $packages in .lab/kernel"
  mkdir -p .lab && download=$(mktemp -d "$PWD/.lab/download-XXXXXX")
  (cd "$download" && apt-get -qq download $packages 2>/dev/null && for package in *.deb; do dpkg -x "$package" kernel; done)
  mv "$download/kernel" .lab/kernel && rm -r "$download"
}

# Installs pymesos, a third party's Mesos library, for the tests. It installs only on Python 3.10.
pymesos() {
  .lab/pymesos/bin/python -c 'import pymesos' 2>/dev/null && return
  other_python 3.10
  say "installing pymesos in .lab/pymesos"
  .lab/python3.10/bin/python -m venv --clear .lab/pymesos
  .lab/pymesos/bin/pip -qq install "$pinned" pymesos==0.3.15
}

# Installs Yelp's framework, which sends plain commands through pymesos.
task_processing() {
  .lab/task-processing/bin/python -c 'import task_processing.plugins.mesos' 2>/dev/null && return
  other_python 3.10
  say "installing task-processing in .lab/task-processing"
  .lab/python3.10/bin/python -m venv --clear .lab/task-processing
  .lab/task-processing/bin/pip -qq install "$pinned" task-processing==1.4.0 pymesos==0.3.15 addict requests
}

# Installs PyTorch, which stands for the files of a real GPU image, for the benchmark of the unpacker.
pytorch() {
  [ -d .lab/torch ] && return
  say "installing PyTorch in .lab/torch"
  rm -rf .lab/torch.partial
  .venv/bin/pip -qq install "$pinned" --no-cache-dir --target .lab/torch.partial torch numpy
  mv .lab/torch.partial .lab/torch
}

# Unpacks OpenSSH's server. Installing the package would start a server on this machine's port 22.
ssh_server() {
  system_packages openssh-client libwrap0
  [ -d .lab/sshd ] && return
  local download
  say "unpacking OpenSSH's server in .lab/sshd"
  apt-cache show openssh-server >/dev/null 2>&1 || as_root apt-get update -qq
  mkdir -p .lab && download=$(mktemp -d "$PWD/.lab/download-XXXXXX")
  (cd "$download" && apt-get -qq download openssh-server 2>/dev/null && dpkg -x ./*.deb root)
  mv "$download/root" .lab/sshd && rm -r "$download"
}

conda_program() { # NAME
  [ -x ".lab/$1/bin/$1" ] && return
  command -v micromamba >/dev/null || { say "the tests of $1 need micromamba, to install it from conda-forge"; return; }
  say "installing $1 from conda-forge in .lab"
  micromamba create -qy -p "$PWD/.lab/$1" -c conda-forge "$1"
}

# Unpacks promtool, Prometheus's checker of metrics and rules. Installing the package would start a server.
prometheus_tool() {
  [ -x .lab/promtool ] && return
  local download package=prometheus
  apt-cache show prometheus >/dev/null 2>&1 || as_root apt-get update -qq
  # Later releases have promtool in a package of its own.
  [ -z "$(apt-cache search --names-only '^promtool$')" ] || package=promtool
  say "unpacking promtool in .lab"
  mkdir -p .lab && download=$(mktemp -d "$PWD/.lab/download-XXXXXX")
  (cd "$download" && apt-get -qq download "$package" 2>/dev/null && dpkg -x ./*.deb .)
  mv "$download/usr/bin/promtool" .lab/promtool && rm -r "$download"
}

# Unpacks Prometheus itself, which a test starts on a simulated host to scrape the observer.
prometheus_server() {
  [ -x .lab/prometheus ] && return
  local download
  apt-cache show prometheus >/dev/null 2>&1 || as_root apt-get update -qq
  say "unpacking Prometheus in .lab"
  mkdir -p .lab && download=$(mktemp -d "$PWD/.lab/download-XXXXXX")
  (cd "$download" && apt-get -qq download prometheus 2>/dev/null && dpkg -x ./*.deb .)
  mv "$download/usr/bin/prometheus" .lab/prometheus && rm -r "$download"
}

# Installs NVIDIA's forward-compatible CUDA driver, as NGC's images carry it.
cuda_compat() {
  [ -d .lab/cuda-compat-595/cuda-compat ] || [ "$(uname -m)" != x86_64 ] && return
  command -v micromamba >/dev/null || { say "the tests of the compat driver need micromamba"; return; }
  say "installing NVIDIA's compat driver from conda-forge in .lab"
  micromamba create -qy -p "$PWD/.lab/cuda-compat-595" --no-deps -c conda-forge cuda-compat-impl=595.45.04
}

# Installs Debian's Chromium for the observer's tests. Ubuntu has Chromium only as a snap, which is not used.
headless_chromium() {
  command -v chromium-headless-shell >/dev/null && return
  apt-cache show chromium-headless-shell >/dev/null 2>&1 || as_root apt-get update -qq
  apt-cache show chromium-headless-shell >/dev/null 2>&1 || { say "the tests in a browser need Debian's Chromium"; return; }
  system_packages chromium-headless-shell fonts-dejavu-core
}

# Unpacks CDI's JSON schema from the distribution's package of the reference library, which has had two names.
cdi_schema() {
  [ -f .lab/cdi/schema.json ] && return
  local pattern='^golang-.*container-device-interface-dev$' package download
  package=$(apt-cache search --names-only "$pattern")
  [ -n "$package" ] || { as_root apt-get update -qq; package=$(apt-cache search --names-only "$pattern"); }
  [ -n "$package" ] || { say "this distribution has no package with the CDI schema"; return; }
  say "unpacking the CDI schema in .lab/cdi"
  mkdir -p .lab/cdi && download=$(mktemp -d "$PWD/.lab/download-XXXXXX")
  (cd "$download" && apt-get -qq download $(cut -d' ' -f1 <<<"$package") 2>/dev/null && for package in *.deb; do dpkg -x "$package" .; done)
  find "$download" \( -path '*/schema/schema.json' -o -path '*/schema/defs.json' \) -exec cp {} .lab/cdi \;
  rm -r "$download"
}

# Prints the address of a Debian mirror among apt's sources, or nothing if there is none.
debian_mirror() {
  local ask=(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian')
  [ -n "$("${ask[@]}")" ] || as_root apt-get update -qq >&2
  "${ask[@]}" | sed -n 1p
}

# Unpacks packages of any Debian release into FOLDER, unless that exists, and installs nothing. apt gets
# package lists of its own, because the machine's sources may lack that suite or component.
unpack_debian() { # FOLDER "SUITE COMPONENT" PACKAGE...
  [ -d "$1" ] && return
  local download packages=("${@:3}") status=0
  system_packages debian-archive-keyring
  say "unpacking ${packages[*]} of Debian $2 in $1"
  mkdir -p "$(dirname "$1")" && download=$(mktemp -d "$PWD/.lab/download-XXXXXX")
  mkdir -p "$download/lists/partial"
  local keyring=/usr/share/keyrings/debian-archive-keyring.gpg
  echo "deb [signed-by=$keyring] $(debian_mirror) $2" >"$download/sources.list"
  local apt=(-qq -o "Dir::Etc::sourcelist=$download/sources.list" -o Dir::Etc::sourceparts=-
    -o "Dir::State::lists=$download/lists" -o "Dir::Cache=$download" -o Dir::State::status=/dev/null
    -o Acquire::Languages=none -o APT::Sandbox::User=root)
  apt-get "${apt[@]}" update
  # linux-image-amd64 is empty, and only depends on the current kernel's package.
  [ "$3" != linux-image-amd64 ] ||
    packages=("$(apt-cache "${apt[@]:1}" depends "$3" | grep -o 'linux-image-[0-9].*')")
  (cd "$download" && apt-get "${apt[@]}" download "${packages[@]}" &&
    for package in *.deb; do dpkg -x "$package" tree || exit; done) && mv "$download/tree" "$1" || status=$?
  rm -r "$download"
  return $status
}

# Unpacks another Debian release's glibc, for the images in which the single-file executor is tested.
other_glibc() { # NAME SUITE
  [ -d ".lab/glibc-$1" ] && return
  [ -n "$(debian_mirror)" ] ||
    { say "the tests of the $1 glibc need a Debian mirror among apt's sources"; return; }
  unpack_debian ".lab/glibc-$1" "$2 main" libc6 libc-bin
}

# Unpacks Debian 13's pasta, with the glibc that it needs, and Debian 12's, which gpuexec must pass over.
pasta_versions() {
  [ -n "$(debian_mirror)" ] || { say "the tests of pasta need a Debian mirror among apt's sources"; return; }
  unpack_debian .lab/pasta/trixie "trixie main" passt libc6
  unpack_debian .lab/pasta/bookworm "bookworm main" passt
}

# Unpacks NVIDIA's own libcuda and MPS daemon, with the NVML and nvidia-smi of the same version.
real_cuda() { # SERIES SUITE
  [ -d ".lab/cuda/$1" ] || [ "$(uname -m)" != x86_64 ] && return
  [ -n "$(debian_mirror)" ] || { say "the tests on the real libcuda need Debian's packages"; return; }
  unpack_debian ".lab/cuda/$1" "$2 non-free" libnvidia-ml1 nvidia-smi libcuda1 nvidia-cuda-mps ||
    say "Debian's $2 has no libcuda for this machine"
}

# Unpacks NVIDIA's own libnvidia-ml and nvidia-smi, which tests run on the simulated kernel module.
real_nvml() { # SERIES SUITE
  [ -d ".lab/nvml/$1" ] || [ "$(uname -m)" != x86_64 ] && return
  [ -n "$(debian_mirror)" ] || { say "the tests on the real NVML need Debian's packages"; return; }
  unpack_debian ".lab/nvml/$1" "$2 non-free" libnvidia-ml1 nvidia-smi ||
    say "Debian's $2 has no NVML for this machine"
}
