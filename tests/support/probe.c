/* Runs inside a task and reports what it can really load, open and call. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <unistd.h>
/* musl-gcc does not see the kernel's headers. */
#ifdef __GLIBC__
#include <linux/filter.h>
#include <linux/seccomp.h>
#endif

static int load(const char *name) {
  Dl_info info;
  void *library = dlopen(name, RTLD_NOW);
  if (!library) return printf("%s missing\n", name), 1;
  const char *(*version)(void) = dlsym(library, "simulated_version");
  if (!version || !dladdr(version, &info)) return printf("%s unmarked\n", name), 0;
  return printf("%s %s\n", info.dli_fname, version()), 0;
}

static int cuda(void) {
  int count = 0;
  void *library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) return puts("libcuda.so.1 missing"), 1;
  int error = ((int (*)(unsigned))dlsym(library, "cuInit"))(0);
  ((int (*)(int *))dlsym(library, "cuDeviceGetCount"))(&count);
  return printf("error=%d devices=%d\n", error, count), error != 0;
}

/* With no driver behind it, a node that may be opened gives ENXIO. */
static int try_open(const char *path) {
  int allowed = open(path, O_RDWR) >= 0 || errno == ENXIO;
  return printf("%s %s\n", path, allowed ? "allowed" : errno == ENOENT ? "absent" : "denied"), 0;
}

#ifdef __GLIBC__
/* NUMBER ERRNO COMMAND...: runs the command as on a host that answers that system call so. */
static int without(char **words) {
  struct sock_filter rules[] = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, atoi(words[0]), 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | atoi(words[1])),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  };
  struct sock_fprog filter = {4, rules};
  if (!prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter)) execvp(words[2], words + 2);
  return perror("without"), 1;
}
#endif

int main(int argc, char **argv) {
  int failed = 0;
  if (!strcmp(argv[1], "cuda")) return cuda();
#ifdef __GLIBC__
  if (!strcmp(argv[1], "without")) return without(argv + 2);
#endif
  if (!strcmp(argv[1], "syscall"))
    return puts(syscall(atol(argv[2]), atol(argv[3]), 0L, 0L, 0L, 0L) < 0 ? strerror(errno) : "ok"), 0;
  if (!strcmp(argv[1], "allocate")) return !memset(malloc(atol(argv[2]) << 20), 1, atol(argv[2]) << 20);
  for (int i = 2; i < argc; i++) failed |= (strcmp(argv[1], "load") ? try_open : load)(argv[i]);
  return failed;
}
