/* The simulated kernel's view of the host, shared by the stand-in libraries.
 *
 * They use only libc calls that are decades old, so that they load in any image, glibc or musl. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define CONTROL "/run/gpuexec-simulator"
#define MAX_GPUS 64

enum { HEALTHY, LOST, HUNG };

typedef struct {
  int index, minor, bus, health, brand, arch_major, arch_minor, memory_mib, numa_node, pcie_switch;
  int utilization, used_mib, fabric_state, mig_instances, switch_links;
  char uuid[48], model[64];
} Gpu;

typedef struct {
  char version[32];
  int cuda, uvm_major, count;
  Gpu gpus[MAX_GPUS];
  unsigned char nvlinks[MAX_GPUS][MAX_GPUS];
} Host;

/* What a container sees, where the control folder is out of reach. */
static const char BUILT_IN[] = HOST_STATE;

static void load_host(Host *host) {
  char text[32768];
  int fd = open(CONTROL "/state", O_RDONLY);
  ssize_t size = fd < 0 ? -1 : read(fd, text, sizeof text - 1);
  if (fd >= 0) close(fd);
  if (size > 0) text[size] = 0;
  memset(host, 0, sizeof *host);
  for (const char *line = size > 0 ? text : BUILT_IN; *line; line = strchr(line, '\n') + 1) {
    Gpu *g = &host->gpus[host->count];
    int a, b, links;
    if (sscanf(line, "driver %31s %d %d", host->version, &host->cuda, &host->uvm_major) == 3) continue;
    if (sscanf(line, "nvlink %d %d %d", &a, &b, &links) == 3)
      host->nvlinks[a][b] = host->nvlinks[b][a] = links;
    else if (sscanf(line, "gpu %d %d %d %d %d %d %d %d %d %d %d %d %d %d %d %47s %63[^\n]", &g->index,
                    &g->minor, &g->bus, &g->health, &g->brand, &g->arch_major, &g->arch_minor, &g->memory_mib,
                    &g->numa_node, &g->pcie_switch, &g->utilization, &g->used_mib, &g->fabric_state,
                    &g->mig_instances, &g->switch_links, g->uuid, g->model) == 17)
      host->count++;
  }
}

/* With no driver behind it, a node that the cgroup allows gives ENXIO, and one that it denies EPERM. */
static int reachable(const char *format, int number) {
  char path[64];
  snprintf(path, sizeof path, format, number);
  int fd = open(path, O_RDWR);
  if (fd >= 0) close(fd);
  return fd >= 0 || errno == ENXIO || errno == ENODEV;
}

const char *simulated_version(void) { return VERSION; }
