/* The simulated kernel's view of the host, shared by the stand-in libraries.
 *
 * They use only libc calls that are decades old, so that they load in any image, glibc or musl. */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/inotify.h>
#include <time.h>
#include <unistd.h>

#define CONTROL "/run/gpuexec-simulator"
#define MAX_GPUS 64

enum { HEALTHY, LOST, HUNG, FAILING };
enum { NO_REMAP, REMAP_PENDING, REMAP_FAILED };

typedef struct {
  int index, minor, health, recovery_action, brand, arch_major, arch_minor, memory_mib, numa_node, pcie_switch;
  int utilization, used_mib, fabric_state, mig_mode, mig_instances, switch_links, persistence_mode, row_remap;
  unsigned domain, bus, slot;
  char uuid[48], model[64];
} Gpu;

typedef struct {
  char version[32];
  int cuda, uvm_major, open_ms, count;
  Gpu gpus[MAX_GPUS];
  unsigned char nvlinks[MAX_GPUS][MAX_GPUS];
} Host;

/* The state that is used where the control folder is out of reach, as in a task's container. */
static const char BUILT_IN[] = HOST_STATE;

/* Returns a path by which this process can reach a control file. An executor in its own root filesystem has
 * no control folder, but sees the host's first process, or has the host's root as a volume. A task has
 * neither. */
static const char *reach(const char *path, char buffer[128]) {
  static const char *const ROOTS[] = {"", "/proc/1/root", "/host"};
  for (int i = 0; i < 3; i++) {
    snprintf(buffer, 128, "%s%s", ROOTS[i], path);
    if (!access(buffer, R_OK)) return buffer;
  }
  return path;
}
#define REACH(path) reach(path, (char[128]){0})

static void load_host(Host *host) {
  char text[32768];
  int fd = open(REACH(CONTROL "/state"), O_RDONLY);
  ssize_t size = fd < 0 ? -1 : read(fd, text, sizeof text - 1);
  if (fd >= 0) close(fd);
  if (size > 0) text[size] = 0;
  memset(host, 0, sizeof *host);
  for (const char *line = size > 0 ? text : BUILT_IN; *line; line = strchr(line, '\n') + 1) {
    Gpu *g = &host->gpus[host->count];
    int a, b, links;
    if (sscanf(line, "driver %31s %d %d %d", host->version, &host->cuda, &host->uvm_major, &host->open_ms) == 4)
      continue;
    if (sscanf(line, "nvlink %d %d %d", &a, &b, &links) == 3)
      host->nvlinks[a][b] = host->nvlinks[b][a] = links;
    else if (sscanf(line, "gpu %d %d %x:%x:%x.%*x %d %d %d %d %d %d %d %d %d %d %d %d %d %d %d %d %47s %63[^\n]",
                    &g->index, &g->minor, &g->domain, &g->bus, &g->slot, &g->health, &g->recovery_action,
                    &g->brand, &g->arch_major, &g->arch_minor, &g->memory_mib, &g->numa_node, &g->pcie_switch,
                    &g->utilization, &g->used_mib, &g->fabric_state, &g->mig_mode, &g->mig_instances,
                    &g->switch_links, &g->persistence_mode, &g->row_remap, g->uuid, g->model) == 23)
      host->count++;
  }
}

/* Returns whether this process may use a device node. With no driver behind it, a node that the cgroup allows
 * gives ENXIO, and a node that the cgroup denies gives EPERM. */
static int reachable(const char *format, int number) {
  char path[64];
  snprintf(path, sizeof path, format, number);
  int fd = open(path, strstr(path, "caps") ? O_RDONLY : O_RDWR);
  if (fd >= 0) close(fd);
  return fd >= 0 || errno == ENXIO || errno == ENODEV;
}

/* MIG instances are numbered from 1, and 0 is the whole GPU. An instance's UUID ends as its parent's does. */
static void uuid_of(const Gpu *g, int instance, char out[48]) {
  if (instance) snprintf(out, 48, "MIG-%02d%.34s", instance % 100, g->uuid + 6);
  else snprintf(out, 48, "%s", g->uuid);
}

static int reaches_instance(const Gpu *g, int instance) {
  int capability = 135 * g->minor + 9 * (instance + 1) + 3;
  return instance <= g->mig_instances && reachable("/dev/nvidia-caps/nvidia-cap%d", capability);
}

static void nap(long ms) { nanosleep(&(struct timespec){ms / 1000, ms % 1000 * 1000000}, NULL); }

/* Returns the GPU's present state. The call blocks for as long as the GPU hangs. */
static Gpu *ask_gpu(Host *host, int index) {
  for (load_host(host); host->gpus[index].health == HUNG; load_host(host)) nap(20);
  return &host->gpus[index];
}

/* Locks the GPU's byte of a control file until the process ends. gpuexec-sim looks for that lock. */
static void mark(const char *path, int index) {
  struct flock lock = {.l_type = F_RDLCK, .l_start = index, .l_len = 1};
  fcntl(open(REACH(path), O_RDONLY | O_CLOEXEC), F_SETLK, &lock);
}

/* Does what the kernel does when a process first opens a GPU's node. Returns whether that succeeds. */
static int start_gpu(int index) {
  static char started[MAX_GPUS];
  Host host;
  if (started[index]) return 1;
  if (ask_gpu(&host, index)->health != HEALTHY) return 0;
  mark(CONTROL "/holders", index);
  nap(host.open_ms);
  return started[index] = 1;
}

/* Returns the far end of an NVLink: a GPU's index, MAX_GPUS for a switch, or -1 if the link is down. */
static int far_end(const Host *host, const Gpu *g, int link) {
  for (int peer = 0; peer < host->count; peer++)
    if ((link -= host->nvlinks[g->index][peer]) < 0) return peer;
  return link < g->switch_links ? MAX_GPUS : -1;
}

/* A reader of the events that gpuexec-sim appends to a file after the reader was made. */
typedef struct { off_t offset; int changes; } EventLog;
typedef struct { int gpu; unsigned long long type, data; unsigned gpu_instance; } LoggedEvent;

static EventLog open_event_log(void) {
  EventLog log = {0, inotify_init1(IN_CLOEXEC)};
  int fd = open(REACH(CONTROL "/events"), O_RDONLY);
  inotify_add_watch(log.changes, REACH(CONTROL "/events"), IN_MODIFY);
  if (fd >= 0) log.offset = lseek(fd, 0, SEEK_END), close(fd);
  return log;
}

/* Sleeps until the next event, as the driver does. Returns 0 if the time runs out. */
static int await_event(EventLog *log, LoggedEvent *event, int timeout_ms) {
  for (;;) {
    char line[128] = "", news[4096];
    int fd = open(REACH(CONTROL "/events"), O_RDONLY);
    if (fd >= 0 && pread(fd, line, sizeof line - 1, log->offset) < 0) line[0] = 0;
    if (fd >= 0) close(fd);
    if (strchr(line, '\n')) {
      log->offset += strchr(line, '\n') - line + 1;
      sscanf(line, "%d %llu %llu %u", &event->gpu, &event->type, &event->data, &event->gpu_instance);
      return 1;
    }
    if (poll(&(struct pollfd){log->changes, POLLIN}, 1, timeout_ms) == 0) return 0;
    if (read(log->changes, news, sizeof news) < 0) nap(10);
  }
}

const char *simulated_version(void) { return VERSION; }
