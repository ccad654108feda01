/* The soak's task: witness NAME MILLISECONDS EXIT_CODE LEAVES_A_DAEMON QUARTERS.
   It writes what it can really open and load to the ledger, and locks a file for each GPU. The kernel keeps
   that lock until the task's last process is gone, so a second holder is seen without trusting gpuexec.
   A task with a share of QUARTERS of a GPU shares that lock, and locks that many of the GPU's four quarters.
   It leaves its name as a result, and in its root if it has an image. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

static const char *version_of(const char *name) {
  void *library = dlopen(name, RTLD_NOW);
  const char *(*version)(void) = library ? dlsym(library, "simulated_version") : NULL;
  return version ? version() : "none";
}

static int leave(const char *folder, const char *name) {
  int file = openat(open(folder, O_RDONLY), "result", O_WRONLY | O_CREAT, 0644);
  return dprintf(file, "%s", name) == strlen(name) && !close(file);
}

/* It goes round several times, because quarters that it has passed may come free as later ones are taken. */
static int take_quarters(int minor, int lacking) {
  char path[64];
  for (int try = 0; lacking && try < 12; try++) {
    sprintf(path, "/witness/gpu%d-%d", minor, try % 4);
    lacking -= !flock(open(path, O_RDWR), LOCK_EX | LOCK_NB);
  }
  return !lacking;
}

int main(int argc, char **argv) {
  char path[64], gpus[256] = "";
  int ledger = open("/witness/ledger", O_WRONLY | O_APPEND);
  if (argc != 6 || ledger < 0) return perror("witness"), 99;
  int quarters = atoi(argv[5]);
  for (int minor = 0; minor < 64; minor++) {
    sprintf(path, "/dev/nvidia%d", minor);
    /* With no driver behind it, a node that may be opened gives ENXIO. */
    if (open(path, O_RDWR) < 0 && errno != ENXIO) continue;
    sprintf(gpus + strlen(gpus), " %d", minor);
    sprintf(path, "/witness/gpu%d", minor);
    if (flock(open(path, O_RDWR | O_CREAT, 0666), (quarters ? LOCK_SH : LOCK_EX) | LOCK_NB) || !take_quarters(minor, quarters))
      dprintf(ledger, "clash %s %d\n", argv[1], minor);
  }
  dprintf(ledger, "start %s %s %s%s\n", argv[1], version_of("libcuda.so.1"), version_of("libnvidia-ml.so.1"), gpus);
  if (atoi(argv[4]) && !fork())
    for (setsid();;) pause();
  puts(argv[1]);
  fflush(stdout);
  usleep(atoi(argv[2]) * 1000);
  if (!leave(getenv("GPUEXEC_OUTPUT"), argv[1]) || (!access("/bin/probe", F_OK) && !leave("/tmp", argv[1])))
    return perror("witness"), 98;
  dprintf(ledger, "end %s\n", argv[1]);
  return atoi(argv[3]);
}
