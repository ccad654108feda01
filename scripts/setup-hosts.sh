# Sourced by `scripts/test --hosts`, after setup.sh: puts Debian 13 and each version of crun and runc in .lab.

debian_mirror() {
  local ask=(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian')
  [ -n "$("${ask[@]}")" ] || as_root apt-get update -qq
  "${ask[@]}" | sed -n 1p | grep . || { say "scripts/test --hosts needs a Debian mirror among apt's sources"; return 1; }
}

# Unpacks packages of any Debian release into a new folder, and installs nothing.
unpack_debian() { # FOLDER SUITE PACKAGE...
  [ -d "$1" ] && return
  local mirror download packages=("${@:3}")
  mirror=$(debian_mirror)
  say "unpacking ${packages[*]} of Debian $2 in $1"
  mkdir -p "$(dirname "$1")" && download=$(mktemp -d "$PWD/.lab/download-XXXXXX")
  mkdir -p "$download/lists/partial"
  echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $2 main" >"$download/sources.list"
  local apt=(-qq -o "Dir::Etc::sourcelist=$download/sources.list" -o Dir::Etc::sourceparts=-
    -o "Dir::State::lists=$download/lists" -o "Dir::Cache=$download" -o Dir::State::status=/dev/null
    -o Acquire::Languages=none -o APT::Sandbox::User=root)
  apt-get "${apt[@]}" update
  # This one only names the kernel's package.
  [ "$3" != linux-image-amd64 ] || packages=("$(apt-cache "${apt[@]:1}" depends "$3" | grep -o 'linux-image-[0-9].*')")
  (cd "$download" && apt-get "${apt[@]}" download "${packages[@]}" && for package in *.deb; do dpkg -x "$package" tree; done)
  mv "$download/tree" "$1" && rm -r "$download"
}

conda_runc() {
  [ -x .lab/runtimes/conda-runc/bin/runc ] && return
  command -v micromamba >/dev/null || { say "the tests of runc 1.4 need micromamba, to install it from conda-forge"; return; }
  say "installing runc 1.4 from conda-forge in .lab/runtimes"
  micromamba create -qy -p "$PWD/.lab/runtimes/conda-runc" -c conda-forge runc=1.4
}

runtime_versions() {
  unpack_debian .lab/runtimes/bullseye bullseye crun
  unpack_debian .lab/runtimes/bookworm bookworm crun runc
  unpack_debian .lab/runtimes/sid sid crun runc libblake3-0
  conda_runc
}

debian13_root() {
  [ -d .lab/debian13/root ] && return
  local mirror packages=systemd,systemd-sysv,dbus,procps,iproute2,python3,python3-venv,gcc,libc6-dev,binutils
  packages+=,crun,runc,catatonit,tini,busybox-static,libyajl2,libjson-c5,apparmor
  mirror=$(debian_mirror)
  system_packages mmdebstrap debian-archive-keyring
  say "building Debian 13 in .lab/debian13/root"
  mkdir -p .lab/debian13 && as_root rm -rf --one-file-system .lab/debian13/partial
  as_root unshare --mount mmdebstrap --quiet --variant=apt --include="$packages" \
    --dpkgopt='force-unsafe-io' --dpkgopt='path-exclude=/usr/share/locale/*' \
    --keyring=/usr/share/keyrings/debian-archive-keyring.gpg trixie .lab/debian13/partial "deb $mirror trixie main"
  as_root mv .lab/debian13/partial .lab/debian13/root
}

# The guest has no network, so its pip installs from these.
debian13_wheels() {
  cmp -s <(install_stamp) .lab/debian13/wheels/stamp && return
  say "downloading gpuexec's dependencies for Python 3.13 in .lab/debian13/wheels"
  .venv/bin/pip -qq download "$pinned" --python-version 3.13 --only-binary :all: -d .lab/debian13/wheels '.[dev]' setuptools
  install_stamp >.lab/debian13/wheels/stamp
}

todays_hosts() {
  [ "$(uname -m)" = x86_64 ] || { say "scripts/test --hosts needs an x86-64 machine"; return 1; }
  python_environment '[dev]'
  system_packages qemu-system-x86 xz-utils busybox-static git debian-archive-keyring crun runc catatonit tini gcc libc6-dev
  debian13_root
  debian13_wheels
  runtime_versions
  unpack_debian .lab/debian13/kernel trixie linux-image-amd64
}
