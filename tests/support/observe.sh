# Prints what a container's program can see as it starts, one FACT=VALUE to a line. It needs only busybox.
PATH=/bin
fact() { name=$1; shift; echo "$name=$*"; }
can() { if ("$@") >/dev/null 2>&1 </dev/null; then echo yes; else echo no; fi; }
status() { sed -n "s/^$1:[[:space:]]*//p" /proc/$$/status; }
first_of() { cat "$@" 2>/dev/null | head -n 1; }
writes() { : >"$1/.written" && rm "$1/.written"; }
opens() { : >>"$1"; }

tr '\0' '\n' </proc/$$/environ | sed 's/^/env./'
fact arguments "$@"
fact folder "$(pwd)"
fact umask "$(umask)"
fact pid "$([ $$ = 1 ] && echo 1 || echo other)"

fact user.id "$(id -u):$(id -g)"
fact user.groups $(status Groups)
fact user.name "$(id -un 2>/dev/null | grep -v '^[0-9]*$')"
fact user.home.writable "$(can writes "$HOME")"

awk '$5 !~ "^/(proc|sys)/" { split($6, flags, ","); mode = flags[1]
  for (i = 2; i in flags; i++) if (flags[i] ~ /^no(suid|dev|exec)$/) mode = mode "," flags[i]
  print "mount." $5 "=" mode }' /proc/self/mountinfo
for path in /tmp /dev/shm /seed /seed/f /data /data/f /declared /scratch /new /etc/hosts /etc/resolv.conf /.dockerenv; do
  [ ! -e $path ] || fact file.$path "$(stat -c '%u:%g %a' $path)"
  [ ! -d $path ] || fact writable.$path "$(can writes $path)"
done
fact writable./ "$(can writes /)"
fact link./etc/mtab "$(readlink /etc/mtab)"
fact shm.size "$(df -k /dev/shm | awk 'END { print $2 }')"
[ ! -d /scratch ] || fact scratch.size "$(df -k /scratch | awk 'END { print $2 }')"
fact kernel.settings "$(grep -q ' /proc/sys ro' /proc/self/mountinfo && echo read-only || echo writable)"
for path in /proc/kcore /proc/keys /proc/timer_list /sys/firmware; do
  fact hidden.$path "$(grep -q " $path " /proc/self/mountinfo && echo yes || echo no)"
done

for path in /dev/*; do
  if [ -L $path ]; then fact $path "$(readlink $path)"
  elif [ -c $path -o -b $path ]; then fact $path "$(stat -c '%t:%T %u:%g %a' $path)"
  else fact $path present; fi
done

fact name.host "$(hostname)"
fact name.file "$(cat /etc/hostname)"
fact name.resolves "$(grep -qw "$(hostname)" /etc/hosts && echo yes || echo no)"
for name in localhost db; do fact name.$name "$(grep -w $name /etc/hosts | head -n 1 | awk '{ print $1 }')"; done
for key in nameserver search options; do fact resolver.$key $(sed -n "s/^$key //p" /etc/resolv.conf); done
for kind in net ipc; do fact namespace.$kind "$(readlink /proc/self/ns/$kind)"; done
fact ports.lowest "$(cat /proc/sys/net/ipv4/ip_unprivileged_port_start)"

sed -n 's/^Max \(.\{22\}\)\([^ ]*\) *\([^ ]*\).*/\1=\2:\3/p' /proc/$$/limits | sed 's/ *=/=/; s/ /-/g; s/^/limit./'
cd /sys/fs/cgroup
fact cgroup.memory "$(first_of memory.max memory/memory.limit_in_bytes | grep -v -e max -e '.\{16\}')"
fact cgroup.pids "$(first_of pids.max pids/pids.max | grep -v max)"
fact cgroup.cpu "$(first_of cpu.max cpu/cpu.cfs_quota_us | cut -d' ' -f1 | grep -v -e max -e -1)"
cd /
fact cpus "$(status Cpus_allowed_list)"
fact oom-score "$(cat /proc/$$/oom_score_adj)"

for set in Bnd Eff Amb; do fact capabilities.$set "$(status Cap$set)"; done
fact no-new-privileges "$(status NoNewPrivs)"
fact seccomp "$(status Seccomp)"
fact can.unshare "$(can unshare -U true)"
fact can.mount "$(can mount -t tmpfs none /mnt)"
fact can.chown "$(can sh -c 'touch /tmp/given && chown 7:7 /tmp/given')"

for fd in 0 1 2; do fact stream.$fd "$(readlink /proc/$$/fd/$fd | sed 's/:.*//; s/[0-9]*$//')"; done
fact stream.reopens "$(can opens /proc/$$/fd/2)"
fact terminal "$(can opens /dev/tty)"
[ -t 0 ] || fact input "$(cat)"
echo "output.of-pid-1=shown" 2>/dev/null >/proc/1/fd/1
echo "output.errors=shown" >&2

fact signals.blocked "$(status SigBlk)"
fact signals.ignored "$(sed -n 's/^SigIgn:[[:space:]]*//p' /proc/self/status)"
