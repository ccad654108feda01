#!/bin/sh
# This file is gpuexec-executor, or gpuexec when it is called by that name. A gzipped tar follows this script.
# The environment is the task's, so everything that sets a variable runs in a subshell.

# Notes why a folder cannot be used, for the final message, and fails.
refuse() { reasons="$reasons; $1"; return 1; }

# Succeeds if only root and this user can have put things in the folder $1, and in those above it.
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

# Unpacks the archive into a new folder in $1, renames that to $2 if given, and sets $home to the result.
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

# Uses the copy that an earlier start unpacked in the folder $1, or unpacks one there for later starts.
keep_in() {
  top=$(mkdir -p "$1" 2>/dev/null && cd -P "$1" 2>/dev/null && pwd) || refuse "$1 is not writable" || return
  home=$top/@DIGEST@
  [ -e "$home" ] || { is_safe "$top" && unpack "$top" "$home"; } || return
  is_safe "$home" || return
  # The runtimes are tied to the path that they were unpacked for.
  { IFS= read -r place <"$home/place"; } 2>/dev/null && [ "$place" = "$home" ] || refuse "$home was made for another path or user" || return
  "$home/probe" 2>/dev/null || refuse "$top is mounted noexec"
}

# Unpacks in the Mesos sandbox. The copy is always new, because a fetched file could pose as an earlier one.
in_sandbox() {
  top=$(cd -P "$MESOS_SANDBOX" 2>/dev/null && pwd)/.gpuexec && mkdir -p "$top" 2>/dev/null || refuse "the sandbox is not writable" || return
  [ ! -L "$top" ] && [ -O "$top" ] && chmod 700 "$top" || refuse "$top is not the executor's own folder" || return
  unpack "$top"
}

# Sets $home to an unpacked copy, trying the state folder, then the sandbox or the user's cache, then /tmp.
find_home() {
  PATH=@SYSTEM_PATH@:$PATH IFS=' ' reasons= work=
  unset CDPATH GZIP TAR_OPTIONS
  umask 077
  trap '[ -z "$work" ] || rm -rf "$work"; exit 125' HUP INT TERM
  user=$(id -u) state=${GPUEXEC_STATE_DIR:-@STATE@}
  # In its own image, the executor takes any state folder that exists to be the host's, so none is made there.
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
