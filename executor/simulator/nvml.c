/* A stand-in for libnvidia-ml, with the calls that gpuexec, pynvml and a Mesos agent make.
 * Its behaviour copies that of the real library on module.c, wherever that has been observed. */
#include "host.h"

#include "accounts.h"

enum {
  OK = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6, TOO_SMALL = 7,
  NOT_LOADED = 9, TIMEOUT = 10, GPU_IS_LOST = 15, MISMATCH = 18, UNKNOWN = 999,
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
typedef struct { unsigned pid; Bytes memory; unsigned gpu_instance, compute_instance; } Process;
typedef struct { unsigned pid; unsigned long long time; unsigned compute, memory, encoder, decoder; } ProcessSample;
typedef struct { const char *cgroup; Bytes soft, hard, used; } Limits;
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
  Bytes total = total_memory(g, INSTANCE(h)), available = free_memory(g, INSTANCE(h));
  if (!total) return NOT_SUPPORTED;
  *memory = (Memory){total, available, total - available};
  return OK;
}

int nvmlDeviceGetUtilizationRates(Handle h, unsigned rates[2]) {
  WITH_GPU(h);
  rates[0] = rates[1] = busy_percent(g);
  return g->mig_mode ? NOT_SUPPORTED : OK;
}

/* Lists the processes of one kind that are in the caller's PID namespace or below it. */
static int list_processes(Handle h, int kind, unsigned *count, Process *out) {
  WITH_GPU(h);
  Table processes;
  unsigned room = out ? *count : 0;
  read_table(g->index, PROCESSES, &processes);
  *count = 0;
  EACH_ROW(process, processes) {
    int instance = process->at[MIG_INSTANCE];
    if (process->pid <= 0 || process->at[KIND] != kind || (INSTANCE(h) && INSTANCE(h) != instance)) continue;
    if (*count < room)
      out[*count] = (Process){process->pid, process->at[MEMORY], instance ? instance + 1 : ~0u, instance ? 0 : ~0u};
    ++*count;
  }
  return *count > room ? TOO_SMALL : OK;
}

#define LISTER(name, kind) int name(Handle h, unsigned *count, Process *out) { return list_processes(h, kind, count, out); }
LISTER(nvmlDeviceGetComputeRunningProcesses_v2, COMPUTE)
LISTER(nvmlDeviceGetComputeRunningProcesses_v3, COMPUTE)
LISTER(nvmlDeviceGetGraphicsRunningProcesses_v2, GRAPHICS)
LISTER(nvmlDeviceGetGraphicsRunningProcesses_v3, GRAPHICS)

int nvmlSystemGetProcessName(unsigned pid, char *out, unsigned size) {
  char path[32];
  snprintf(path, sizeof path, "/proc/%u/cmdline", pid);
  int fd = open(path, O_RDONLY | O_CLOEXEC);
  if (fd < 0) return NOT_FOUND;
  ssize_t length = size ? read(fd, out, size - 1) : -1;
  close(fd);
  if (length > 0) out[length] = 0;
  return length > 0 ? OK : NOT_FOUND;
}

/* Each busy process has one sample, which is of this moment. An idle process has none. */
int nvmlDeviceGetProcessUtilization(Handle h, ProcessSample *out, unsigned *count, unsigned long long since) {
  WITH_GPU(h);
  Table processes;
  struct timespec now;
  unsigned room = out ? *count : 0;
  if (g->mig_mode) return NOT_SUPPORTED;
  syscall(SYS_clock_gettime, CLOCK_REALTIME, &now);
  unsigned long long microseconds = now.tv_sec * 1000000ull + now.tv_nsec / 1000;
  read_table(g->index, PROCESSES, &processes);
  *count = 0;
  EACH_ROW(process, processes) {
    unsigned percent = process->at[PERCENT];
    if (process->pid <= 0 || !percent || microseconds <= since) continue;
    if (*count < room) out[*count] = (ProcessSample){process->pid, microseconds, percent, percent};
    ++*count;
  }
  return !*count ? NOT_FOUND : *count > room ? TOO_SMALL : OK;
}

/* Rows of memory are remapped from Ampere on. */
int nvmlDeviceGetRemappedRows(Handle h, unsigned *correctable, unsigned *uncorrectable, unsigned *pending, unsigned *failed) {
  WITH_GPU(h);
  *correctable = 0, *uncorrectable = g->row_remap != NO_REMAP;
  *pending = g->row_remap == REMAP_PENDING, *failed = g->row_remap == REMAP_FAILED;
  return g->arch_major >= 8 && !INSTANCE(h) ? OK : NOT_SUPPORTED;
}

#if SERIES >= 615
int nvmlDeviceSetMemoryLimits_v1(Handle h, const Limits *limits) {
  WITH_GPU(h);
  Bytes cgroup = limits && limits->cgroup ? cgroup_at(limits->cgroup) : 0;
  if (g->mig_mode) return NOT_SUPPORTED;
  if (geteuid()) return NO_PERMISSION;
  if (!cgroup || limits->soft > limits->hard) return INVALID_ARGUMENT;
  return set_limits(g->index, cgroup, limits->soft, limits->hard) ? OK : NOT_SUPPORTED;
}

int nvmlDeviceGetMemoryLimits_v1(Handle h, Limits *limits) {
  WITH_GPU(h);
  Table table;
  Bytes cgroup = limits && limits->cgroup ? cgroup_at(limits->cgroup) : 0;
  if (g->mig_mode) return NOT_SUPPORTED;
  if (!cgroup) return INVALID_ARGUMENT;
  read_table(g->index, LIMITS, &table);
  Row *row = row_of_cgroup(&table, cgroup);
  limits->soft = row ? row->at[SOFT_LIMIT] : 0;
  limits->hard = row && row->at[HARD_LIMIT] < MAX_VALUE ? row->at[HARD_LIMIT] : ~0ull;
  limits->used = sum_of(g->index, MEMORY, CHARGED_TO, cgroup);
  return OK;
}
#endif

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
  return index < 7 && reaches_instance(g, index + 1) ? OK : NOT_FOUND;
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
