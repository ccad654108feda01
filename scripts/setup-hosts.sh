# Sourced by `scripts/test --hosts`, after setup.sh: puts Debian 13 and each version of crun and runc in .lab.

conda_runc() {
  [ -x .lab/runtimes/conda-runc/bin/runc ] && return
  command -v micromamba >/dev/null || { say "the tests of runc 1.4 need micromamba, to install it from conda-forge"; return; }
  say "installing runc 1.4 from conda-forge in .lab/runtimes"
  micromamba create -qy -p "$PWD/.lab/runtimes/conda-runc" -c conda-forge runc=1.4
}

runtime_versions() {
  unpack_debian .lab/runtimes/bullseye "bullseye main" crun
  unpack_debian .lab/runtimes/bookworm "bookworm main" crun runc
  unpack_debian .lab/runtimes/sid "sid main" crun runc libblake3-0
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

# Downloads the wheels from which the guest's pip installs, since the guest has no network.
debian13_wheels() {
  cmp -s <(install_stamp) .lab/debian13/wheels/stamp && return
  say "downloading gpuexec's dependencies for Python 3.13 in .lab/debian13/wheels"
  .venv/bin/pip -qq download "$pinned" --python-version 3.13 --only-binary :all: -d .lab/debian13/wheels '.[dev]' setuptools
  install_stamp >.lab/debian13/wheels/stamp
}

todays_hosts() {
  [ "$(uname -m)" = x86_64 ] || { say "scripts/test --hosts needs an x86-64 machine"; return 1; }
  [ -n "$(debian_mirror)" ] ||
    { say "scripts/test --hosts needs a Debian mirror among apt's sources"; return 1; }
  python_environment '[dev]'
  system_packages qemu-system-x86 xz-utils busybox-static git debian-archive-keyring crun runc catatonit tini gcc libc6-dev
  debian13_root
  debian13_wheels
  runtime_versions
  pasta_versions
  unpack_debian .lab/debian13/kernel "trixie main" linux-image-amd64
  unpack_debian .lab/debian13/engines "trixie main" docker.io docker-cli containerd podman conmon netavark \
    golang-github-containers-common libgpgme11t64 libassuan9 libgpg-error0 libsubid5 libglib2.0-0t64 libatomic1 \
    libsemanage2 libsepol2 libbsd0
}
