/* A stand-in for libnvidia-ml, with the calls that gpuexec, pynvml and a Mesos agent make.
 * Its behaviour copies that of the real library on module.c, wherever that has been observed. */
#include "host.h"

enum {
  OK = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL = 7, NOT_LOADED = 9,
  TIMEOUT = 10, GPU_IS_LOST = 15, MISMATCH = 18, UNKNOWN = 999,
};

/* A handle holds the GPU's index on the host and, for a MIG instance, its number from 1. */
typedef size_t Handle;
#define HANDLE(gpu, instance) ((Handle)((gpu) + 1) << 8 | (instance))
#define INSTANCE(handle) ((int)((handle) & 255))

typedef struct { char legacy_id[16]; unsigned domain, bus, device, device_id, subsystem_id; char id[32]; } PciInfo;
typedef struct { unsigned long long total, free, used; } Memory;
typedef struct { unsigned char cluster[16]; int status; unsigned clique; unsigned char state; } FabricInfo;
typedef struct { Handle device; unsigned long long type, data; unsigned gpu_instance, compute_instance; } Event;
typedef struct { unsigned id, scope; long long time, latency; int type, status; unsigned long long value; } Field;
typedef struct { EventLog log; unsigned long long types[MAX_GPUS]; } EventSet;

/* The GPUs that nvmlInit found. An index counts only these. */
static int listed[MAX_GPUS];
static unsigned listed_count;
static char failed_to_open[MAX_GPUS];

static int find(Handle handle, Host *host, Gpu **gpu) {
  if (handle >> 8 < 1 || handle >> 8 > MAX_GPUS) return INVALID_ARGUMENT;
  *gpu = ask_gpu(host, (handle >> 8) - 1);
  return failed_to_open[(*gpu)->index] ? UNKNOWN : (*gpu)->health == LOST ? GPU_IS_LOST : OK;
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

static void describe_pci(const Gpu *g, PciInfo *info) {
  *info = (PciInfo){.domain = g->domain, .bus = g->bus, .device = g->slot, .device_id = 0x20b010de};
  snprintf(info->legacy_id, sizeof info->legacy_id, "%04X:%02X:%02X.0", g->domain & 0xffff, g->bus & 255, g->slot & 31);
  snprintf(info->id, sizeof info->id, "%08X:%02X:%02X.0", g->domain, g->bus & 255, g->slot & 31);
}

/* Opens every GPU that the process may use, in turn. From 550 on, a GPU that fails to open is left out. */
int nvmlInit_v2(void) {
  Host host;
  load_host(&host);
  if (!host.cuda || !reachable("/dev/nvidiactl", 0)) return NOT_LOADED;
  if (strcmp(host.version, VERSION)) return MISMATCH;
  listed_count = 0;
  for (int i = 0; i < host.count; i++)
    if (reachable("/dev/nvidia%d", host.gpus[i].minor) && (!(failed_to_open[i] = !start_gpu(i)) || SERIES < 550))
      listed[listed_count++] = i;
  return OK;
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

int nvmlDeviceGetCount_v2(unsigned *count) { *count = listed_count; return OK; }
int nvmlDeviceGetCount(unsigned *count) { return nvmlDeviceGetCount_v2(count); }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Handle *handle) {
  if (index >= listed_count) return INVALID_ARGUMENT;
  WITH_GPU(*handle = HANDLE(listed[index], 0));
  return OK;
}
int nvmlDeviceGetHandleByIndex(unsigned index, Handle *handle) { return nvmlDeviceGetHandleByIndex_v2(index, handle); }

int nvmlDeviceGetHandleByUUID(const char *wanted, Handle *handle) {
  Host host;
  Gpu *g;
  char uuid[48];
  load_host(&host);
  for (int *i = listed; i < listed + listed_count; i++)
    for (int instance = 0; instance <= host.gpus[*i].mig_instances; instance++) {
      uuid_of(&host.gpus[*i], instance, uuid);
      if (!strcmp(uuid, wanted)) return find(*handle = HANDLE(*i, instance), &host, &g);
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
int nvmlDeviceGetPciInfo_v3(Handle h, PciInfo *info) { WITH_GPU(h); describe_pci(g, info); return OK; }
int nvmlDeviceGetPersistenceMode(Handle h, int *mode) { WITH_GPU(h); *mode = g->persistence_mode; return OK; }

/* The only field that is simulated is the recovery action, which drivers have from 570 on. */
int nvmlDeviceGetFieldValues(Handle h, int count, Field *fields) {
  WITH_GPU(h);
  for (Field *f = fields; f < fields + count; f++)
    f->type = 1, f->value = g->recovery_action, f->status = f->id == 230 && SERIES >= 570 ? OK : INVALID_ARGUMENT;
  return OK;
}

int nvmlDeviceGetCudaComputeCapability(Handle h, int *major, int *minor) {
  WITH_GPU(h);
  *major = g->arch_major, *minor = g->arch_minor;
  return OK;
}

int nvmlDeviceGetMemoryInfo(Handle h, Memory *memory) {
  WITH_GPU(h);
  unsigned long long total = (unsigned long long)g->memory_mib << 20, used = (unsigned long long)g->used_mib << 20;
  if (!total) return NOT_SUPPORTED;
  if (INSTANCE(h) && g->mig_instances) total /= g->mig_instances;
  *memory = (Memory){total, total - used, used};
  return OK;
}

int nvmlDeviceGetUtilizationRates(Handle h, unsigned rates[2]) {
  WITH_GPU(h);
  rates[0] = rates[1] = g->utilization;
  return g->mig_mode ? NOT_SUPPORTED : OK;
}

int nvmlDeviceGetGpuFabricInfo(Handle h, FabricInfo *info) {
  WITH_GPU(h);
  *info = (FabricInfo){.state = g->fabric_state};
  return g->fabric_state ? OK : NOT_SUPPORTED;
}

int nvmlDeviceGetMigMode(Handle h, unsigned *current, unsigned *pending) {
  WITH_GPU(h);
  *current = *pending = g->mig_mode;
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
  describe_pci(peer == MAX_GPUS ? &(Gpu){.bus = 0xf0} : &host.gpus[peer], info);
  return OK;
}

int nvmlDeviceGetSupportedEventTypes(Handle h, unsigned long long *types) { WITH_GPU(h); *types = 11; return OK; }
int nvmlEventSetFree(EventSet *set) { close(set->log.changes), free(set); return OK; }

int nvmlEventSetCreate(EventSet **set) {
  *set = calloc(1, sizeof **set);
  (*set)->log = open_event_log();
  return OK;
}

int nvmlDeviceRegisterEvents(Handle h, unsigned long long types, EventSet *set) {
  WITH_GPU(h);
  set->types[g->index] |= types;
  mark(CONTROL "/listeners", g->index);
  return OK;
}

int nvmlEventSetWait_v2(EventSet *set, Event *event, unsigned timeout_ms) {
  LoggedEvent next;
  do
    if (!await_event(&set->log, &next, timeout_ms)) return TIMEOUT;
  while (!(set->types[next.gpu] & next.type));
  *event = (Event){HANDLE(next.gpu, 0), next.type, next.data, next.gpu_instance, ~0u};
  return OK;
}
