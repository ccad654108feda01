#!/bin/sh
# gpuexec-executor, or gpuexec when it is called by that name. A gzipped tar follows this script.
# The environment is the task's, so all that sets a variable runs in a subshell.

refuse() { reasons="$reasons; $1"; return 1; }

# Whether only root and this user can have put things in the folder $1, or in those above it.
is_safe() {
  while [ -n "$1" ]; do set -- "${1%/*}" "$@"; done
  shift
  found=$(stat -c '%u %a %n' "$@" 2>&1) || refuse "$found" || return
  while read -r owner mode name; do
    # Others may write in a sticky folder, where they cannot replace what is ours.
    case $owner:$((0$mode & 022 && !(0$mode & 01000))) in
      0:0 | "$user":0) ;;
      *) refuse "another user can change $name"; return ;;
    esac
  done <<END
$found
END
}

# Unpacks into a new folder in $1, which becomes $2 if that is given. Sets home.
unpack() {
  for tool in mktemp chmod tail tar gzip rm; do
    command -v $tool >/dev/null || { echo "gpuexec: cannot unpack $0: $tool is not installed. Add it to this image or host, or use the executor's own image." >&2; exit 125; }
  done
  work=$(mktemp -d "$1/executor-XXXXXX" 2>/dev/null) || refuse "$1 is not writable" || return
  home=${2:-$work}
  if ! { echo '#!/bin/sh' >"$work/probe" && chmod 700 "$work/probe"; } 2>/dev/null; then
    refuse "$1 is full"
  elif ! "$work/probe" 2>/dev/null; then
    refuse "$1 is mounted noexec"
  elif ! said=$({ tail -c +@OFFSET@ <"$0" | tar -xzmf - -C "$work"; } 2>&1); then
    refuse "$1 is full, or the file is damaged (${said##*
})"
  elif ! said=$("$work@PYTHON@" -c 'import sys, executor.packaging.unpacked as u; u.finish(sys.argv[1])' "$home" 2>&1); then
    refuse "its Python fails in $1 (${said##*
})"
  fi
  set -- $?
  [ "$1:$work" = "0:$home" ] || rm -rf "$work"
  work=
  return "$1"
}

# One copy in the folder $1 serves every later start.
keep_in() {
  top=$(mkdir -p "$1" 2>/dev/null && cd -P "$1" 2>/dev/null && pwd) || refuse "$1 is not writable" || return
  home=$top/@DIGEST@
  [ -e "$home" ] || { is_safe "$top" && unpack "$top" "$home"; } || return
  is_safe "$home" || return
  # The runtimes are tied to the path that they were unpacked for.
  { IFS= read -r place <"$home/place"; } 2>/dev/null && [ "$place" = "$home" ] || refuse "$home was made for another path or user" || return
  "$home/probe" 2>/dev/null || refuse "$top is mounted noexec"
}

# What Mesos fetched could pose as an earlier copy, so this one is always new.
in_sandbox() {
  top=$(cd -P "$MESOS_SANDBOX" 2>/dev/null && pwd)/.gpuexec && mkdir -p "$top" 2>/dev/null || refuse "the sandbox is not writable" || return
  [ ! -L "$top" ] && [ -O "$top" ] && chmod 700 "$top" || refuse "$top is not the executor's own folder" || return
  unpack "$top"
}

find_home() {
  PATH=@SYSTEM_PATH@:$PATH IFS=' ' reasons= work=
  unset CDPATH GZIP TAR_OPTIONS
  umask 077
  trap '[ -z "$work" ] || rm -rf "$work"; exit 125' HUP INT TERM
  user=$(id -u) state=${GPUEXEC_STATE_DIR:-@STATE@}
  # In an image, the executor takes a state folder that exists for the host's.
  if [ -n "$GPUEXEC_STATE_DIR" ] || { [ "$user" = 0 ] && { [ -d "$state" ] || [ "$MESOS_SANDBOX" = "${MESOS_DIRECTORY:-$MESOS_SANDBOX}" ]; }; }; then
    keep_in "$state/executors" && return
  fi
  if [ -n "$MESOS_SANDBOX" ]; then
    in_sandbox && return
  elif [ -n "${XDG_CACHE_HOME:-$HOME}" ]; then
    keep_in "${XDG_CACHE_HOME:-$HOME/.cache}/gpuexec" && return
  fi
  if top=$(cd -P "${TMPDIR:-/tmp}" 2>/dev/null && pwd) || refuse "${TMPDIR:-/tmp} does not exist"; then
    is_safe "$top" && unpack "$top" && return
  fi
  echo "gpuexec: cannot unpack $0:${reasons#;}. Set GPUEXEC_STATE_DIR or TMPDIR to a folder that only this user can change, with @SIZE@ free, where programs may run." >&2
  return 1
}

gpuexec_home=$(find_home </dev/null && printf %s "$home") || exit 125
exec "$gpuexec_home@PYTHON@" -c 'from executor.cli.single_file import start; start()' "$0" "$@"
