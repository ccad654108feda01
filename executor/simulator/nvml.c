/* A stand-in for libnvidia-ml, with the calls that gpuexec, pynvml and a Mesos agent make. */
#include <poll.h>
#include <sys/inotify.h>

#include "host.h"

enum {
  OK = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL = 7, NOT_LOADED = 9,
  TIMEOUT = 10, GPU_IS_LOST = 15, MISMATCH = 18,
};

/* A handle holds the GPU's index on the host and, for a MIG instance, its number from 1. */
typedef size_t Handle;
#define HANDLE(gpu, instance) ((Handle)((gpu) + 1) << 8 | (instance))
#define INSTANCE(handle) ((int)((handle) & 255))

typedef struct { char legacy_id[16]; unsigned domain, bus, device, device_id, subsystem_id; char id[32]; } PciInfo;
typedef struct { unsigned long long total, free, used; } Memory;
typedef struct { unsigned char cluster[16]; int status; unsigned clique; unsigned char state; } FabricInfo;
typedef struct { Handle device; unsigned long long type, data; unsigned gpu_instance, compute_instance; } Event;
typedef struct { off_t offset; int changes; unsigned long long types[MAX_GPUS]; } EventSet;

static void nap(long ms) { nanosleep(&(struct timespec){0, ms * 1000000}, NULL); }

static int find(Handle handle, Host *host, Gpu **gpu) {
  for (;; nap(20)) {
    load_host(host);
    if (handle >> 8 < 1 || handle >> 8 > (Handle)host->count) return INVALID_ARGUMENT;
    *gpu = &host->gpus[(handle >> 8) - 1];
    if ((*gpu)->health != HUNG) return (*gpu)->health == LOST ? GPU_IS_LOST : OK;
  }
}

#define WITH_GPU(handle) \
  Host host; Gpu *g; int error = find(handle, &host, &g); if (error) return error

static int copy_text(char *out, unsigned size, const char *text) {
  return (unsigned)snprintf(out, size, "%s", text) < size ? OK : TOO_SMALL;
}

static void uuid_of(const Gpu *g, int instance, char out[48]) {
  if (instance) snprintf(out, 48, "MIG-%02d%.34s", instance % 100, g->uuid + 6);
  else snprintf(out, 48, "%s", g->uuid);
}

static void describe_pci(int bus, PciInfo *info) {
  *info = (PciInfo){.bus = bus, .device_id = 0x20b010de};
  snprintf(info->legacy_id, sizeof info->legacy_id, "0000:%02X:00.0", bus & 255);
  snprintf(info->id, sizeof info->id, "00000000:%02X:00.0", bus & 255);
}

int nvmlInit_v2(void) {
  Host host;
  load_host(&host);
  if (!host.cuda || !reachable("/dev/nvidiactl", 0)) return NOT_LOADED;
  return strcmp(host.version, VERSION) ? MISMATCH : OK;
}
int nvmlInit(void) { return nvmlInit_v2(); }
int nvmlInitWithFlags(unsigned flags) { return nvmlInit_v2(); }
int nvmlShutdown(void) { return OK; }

const char *nvmlErrorString(int code) {
  return code == NOT_LOADED ? "Driver Not Loaded" : code == MISMATCH ? "Driver/library version mismatch"
       : code == GPU_IS_LOST ? "GPU is lost" : code ? "Unknown Error" : "Success";
}

int nvmlSystemGetDriverVersion(char *out, unsigned size) { return copy_text(out, size, VERSION); }
int nvmlSystemGetCudaDriverVersion(int *version) { *version = CUDA_VERSION; return OK; }
int nvmlSystemGetCudaDriverVersion_v2(int *version) { return nvmlSystemGetCudaDriverVersion(version); }

/* Indices count only the GPUs that the caller can open. */
static unsigned list_reachable(Handle handles[MAX_GPUS]) {
  Host host;
  unsigned count = 0;
  load_host(&host);
  for (int i = 0; i < host.count; i++)
    if (reachable("/dev/nvidia%d", host.gpus[i].minor)) handles[count++] = HANDLE(i, 0);
  return count;
}

int nvmlDeviceGetCount_v2(unsigned *count) { Handle all[MAX_GPUS]; *count = list_reachable(all); return OK; }
int nvmlDeviceGetCount(unsigned *count) { return nvmlDeviceGetCount_v2(count); }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Handle *handle) {
  Handle all[MAX_GPUS];
  if (index >= list_reachable(all)) return INVALID_ARGUMENT;
  WITH_GPU(*handle = all[index]);
  return OK;
}
int nvmlDeviceGetHandleByIndex(unsigned index, Handle *handle) { return nvmlDeviceGetHandleByIndex_v2(index, handle); }

int nvmlDeviceGetHandleByUUID(const char *wanted, Handle *handle) {
  Host host;
  Gpu *g;
  char uuid[48];
  load_host(&host);
  for (int i = 0; i < host.count; i++)
    for (int instance = 0; instance <= host.gpus[i].mig_instances; instance++) {
      uuid_of(&host.gpus[i], instance, uuid);
      if (!strcmp(uuid, wanted) && reachable("/dev/nvidia%d", host.gpus[i].minor))
        return find(*handle = HANDLE(i, instance), &host, &g);
    }
  return NOT_FOUND;
}

int nvmlDeviceGetUUID(Handle h, char *out, unsigned size) {
  WITH_GPU(h);
  char uuid[48];
  uuid_of(g, INSTANCE(h), uuid);
  return copy_text(out, size, uuid);
}

int nvmlDeviceGetName(Handle h, char *out, unsigned size) { WITH_GPU(h); return copy_text(out, size, g->model); }
int nvmlDeviceGetMinorNumber(Handle h, unsigned *minor) { WITH_GPU(h); *minor = g->minor; return OK; }
int nvmlDeviceGetBrand(Handle h, int *brand) { WITH_GPU(h); *brand = g->brand; return OK; }
int nvmlDeviceGetPciInfo_v3(Handle h, PciInfo *info) { WITH_GPU(h); describe_pci(g->bus, info); return OK; }

int nvmlDeviceGetCudaComputeCapability(Handle h, int *major, int *minor) {
  WITH_GPU(h);
  *major = g->arch_major, *minor = g->arch_minor;
  return OK;
}

int nvmlDeviceGetMemoryInfo(Handle h, Memory *memory) {
  WITH_GPU(h);
  unsigned long long total = (unsigned long long)g->memory_mib << 20, used = (unsigned long long)g->used_mib << 20;
  if (INSTANCE(h)) total /= g->mig_instances;
  *memory = (Memory){total, total - used, used};
  return OK;
}

int nvmlDeviceGetUtilizationRates(Handle h, unsigned rates[2]) {
  WITH_GPU(h);
  rates[0] = rates[1] = g->utilization;
  return g->mig_instances ? NOT_SUPPORTED : OK;
}

int nvmlDeviceGetGpuFabricInfo(Handle h, FabricInfo *info) {
  WITH_GPU(h);
  *info = (FabricInfo){.state = g->fabric_state};
  return g->fabric_state ? OK : NOT_SUPPORTED;
}

int nvmlDeviceGetMigMode(Handle h, unsigned *current, unsigned *pending) {
  WITH_GPU(h);
  *current = *pending = g->mig_instances > 0;
  return g->arch_major >= 8 ? OK : NOT_SUPPORTED;
}

int nvmlDeviceGetMaxMigDeviceCount(Handle h, unsigned *count) { WITH_GPU(h); *count = 7; return OK; }
int nvmlDeviceGetGpuInstanceId(Handle h, unsigned *id) { WITH_GPU(h); *id = INSTANCE(h) + 1; return OK; }
int nvmlDeviceGetComputeInstanceId(Handle h, unsigned *id) { WITH_GPU(h); *id = 0; return OK; }

int nvmlDeviceGetMigDeviceHandleByIndex(Handle h, unsigned index, Handle *instance) {
  WITH_GPU(h);
  *instance = h | (index + 1);
  int capability = 135 * g->minor + 9 * (index + 2) + 3;
  return (int)index < g->mig_instances && reachable("/dev/nvidia-caps/nvidia-cap%d", capability) ? OK : NOT_FOUND;
}

int nvmlDeviceGetTopologyCommonAncestor(Handle h, Handle other, int *level) {
  WITH_GPU(h);
  Gpu *peer = &host.gpus[((other >> 8) - 1) % MAX_GPUS];
  *level = g->numa_node != peer->numa_node ? 50 : g->pcie_switch != peer->pcie_switch ? 40 : 10;
  return OK;
}

/* The far end of a link: a GPU's index, MAX_GPUS for a switch, or -1 if the link is down. */
static int far_end(const Host *host, const Gpu *g, int link) {
  for (int peer = 0; peer < host->count; peer++)
    if ((link -= host->nvlinks[g->index][peer]) < 0) return peer;
  return link < g->switch_links ? MAX_GPUS : -1;
}

int nvmlDeviceGetNvLinkState(Handle h, unsigned link, unsigned *active) {
  WITH_GPU(h);
  return (*active = far_end(&host, g, link) >= 0) ? OK : NOT_SUPPORTED;
}

int nvmlDeviceGetNvLinkRemoteDeviceType(Handle h, unsigned link, int *type) {
  WITH_GPU(h);
  *type = far_end(&host, g, link) == MAX_GPUS ? 2 : 0;
  return OK;
}

int nvmlDeviceGetNvLinkRemotePciInfo_v2(Handle h, unsigned link, PciInfo *info) {
  WITH_GPU(h);
  int peer = far_end(&host, g, link);
  if (peer < 0) return NOT_SUPPORTED;
  describe_pci(peer == MAX_GPUS ? 0xf0 : host.gpus[peer].bus, info);
  return OK;
}

int nvmlDeviceGetSupportedEventTypes(Handle h, unsigned long long *types) { WITH_GPU(h); *types = 11; return OK; }
int nvmlEventSetFree(EventSet *set) { close(set->changes), free(set); return OK; }

int nvmlEventSetCreate(EventSet **set) {
  int fd = open(CONTROL "/events", O_RDONLY);
  *set = calloc(1, sizeof **set);
  inotify_add_watch((*set)->changes = inotify_init1(IN_CLOEXEC), CONTROL, IN_MODIFY);
  if (fd >= 0) (*set)->offset = lseek(fd, 0, SEEK_END), close(fd);
  return OK;
}

int nvmlDeviceRegisterEvents(Handle h, unsigned long long types, EventSet *set) {
  WITH_GPU(h);
  set->types[g->index] |= types;
  /* The lock, held until the process ends, tells gpuexec-sim that someone listens to this GPU. */
  struct flock lock = {.l_type = F_RDLCK, .l_start = g->index, .l_len = 1};
  fcntl(open(CONTROL "/listeners", O_RDONLY), F_SETLK, &lock);
  return OK;
}

static int next_event(EventSet *set, Event *event) {
  char line[128] = "";
  int index, fd = open(CONTROL "/events", O_RDONLY);
  if (fd < 0) return 0;
  while (pread(fd, line, sizeof line - 1, set->offset) > 0 && strchr(line, '\n')) {
    set->offset += strchr(line, '\n') - line + 1;
    if (sscanf(line, "%d %llu %llu %u", &index, &event->type, &event->data, &event->gpu_instance) == 4 &&
        set->types[index] & event->type) {
      event->device = HANDLE(index, 0), event->compute_instance = ~0u;
      return close(fd), 1;
    }
  }
  return close(fd), 0;
}

/* It sleeps until there is news, as the real one does. */
int nvmlEventSetWait_v2(EventSet *set, Event *event, unsigned timeout_ms) {
  char news[4096];
  while (!next_event(set, event)) {
    if (poll(&(struct pollfd){set->changes, POLLIN}, 1, timeout_ms) == 0) return TIMEOUT;
    if (read(set->changes, news, sizeof news) < 0) nap(10);
  }
  return OK;
}
