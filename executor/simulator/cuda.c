/* A stand-in for libcuda. It starts, makes contexts and counts their memory, or fails with the real error codes.
 * Nothing is computed, and the addresses that it gives out lead nowhere. */
#include "host.h"

#include <sys/mman.h>

#include "accounts.h"

enum {
  OK = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, NO_DEVICE = 100, INVALID_DEVICE = 101,
  INVALID_CONTEXT = 201, NOT_SUPPORTED = 801, FABRIC_NOT_READY = 802, MISMATCH = 803, UNKNOWN = 999,
};
enum { CONTEXT_BYTES = 256 << 20, PAGE_BYTES = 2 << 20, FABRIC_NOT_STARTED = 1 };
enum { NO_MATCH = -1, AMBIGUOUS = -2 };

/* A device is a GPU's index on the host and, for a MIG instance, its number from 1. */
typedef struct { int gpu, instance; } Device;
typedef struct Allocation { Bytes address, size; struct Allocation *next; } Allocation;
typedef struct { Device device; Allocation *allocations; } Context;

static Device devices[MAX_GPUS];
static int device_count, is_started;
static _Thread_local Context *current;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static int first_instance(const Gpu *g) {
  for (int instance = 1; instance <= g->mig_instances; instance++)
    if (reaches_instance(g, instance)) return instance;
  return 0;
}

/* Returns which of the usable GPUs an item of CUDA_VISIBLE_DEVICES names, by its index or the start of a UUID. */
static int find_named(const Host *host, Device *usable, int count, const char *item) {
  int found = NO_MATCH;
  char uuid[48];
  if (*item >= '0' && *item <= '9') return atoi(item) < count ? atoi(item) : NO_MATCH;
  for (int i = 0; i < count && strcspn(item, ",") > strlen("GPU-"); i++)
    for (int instance = 0; instance <= host->gpus[usable[i].gpu].mig_instances; instance++) {
      uuid_of(&host->gpus[usable[i].gpu], instance, uuid);
      if (strncmp(uuid, item, strcspn(item, ","))) continue;
      if (found != NO_MATCH) return AMBIGUOUS;
      found = i;
      if (instance) usable[i].instance = instance;
    }
  return found;
}

/* Lists the devices as the real library does: the list ends at the first item that names nothing, and a GPU
 * that is named twice is an error. Of a GPU's MIG instances, only the first that is named counts. */
static int list_devices(const Host *host) {
  Device usable[MAX_GPUS];
  char is_listed[MAX_GPUS] = {0};
  int count = 0;
  const char *item = getenv("CUDA_VISIBLE_DEVICES");
  for (const Gpu *g = host->gpus; g < host->gpus + host->count; g++)
    if (g->health == HEALTHY && reachable("/dev/nvidia%d", g->minor))
      usable[count++] = (Device){g->index, first_instance(g)};
  device_count = item ? 0 : count;
  memcpy(devices, usable, count * sizeof *usable);
  for (int i; item && (i = find_named(host, usable, count, item)) >= 0;) {
    if (!is_listed[i]) devices[device_count++] = usable[i];
    else if (!usable[i].instance) return device_count = 0, INVALID_DEVICE;
    is_listed[i] = 1;
    if ((item = strchr(item, ','))) item++;
  }
  return device_count ? OK : NO_DEVICE;
}

int cuInit(unsigned flags) {
  Host host;
  load_host(&host);
  int error = list_devices(&host);
  if (error) return error;
  if (!reachable("/dev/nvidiactl", 0)) return NO_DEVICE;
  if (strcmp(host.version, VERSION)) return MISMATCH;
  if (host.gpus[0].fabric_state == FABRIC_NOT_STARTED) return FABRIC_NOT_READY;
  /* NVIDIA's library reserves a great deal of address space too, by which others can tell its processes. */
  int zero = is_started ? -1 : open("/dev/zero", O_RDONLY);
  if (zero >= 0) mmap(NULL, 8ULL << 30, PROT_NONE, MAP_PRIVATE, zero, 0), close(zero);
  return (is_started = reachable("/dev/nvidia-uvm", 0)) ? OK : UNKNOWN;
}

int cuDriverGetVersion(int *version) { *version = CUDA_VERSION; return OK; }
int cuDeviceGetCount(int *count) { *count = device_count; return OK; }

static int check_device(int ordinal) {
  return !is_started ? NOT_INITIALIZED : ordinal < 0 || ordinal >= device_count ? INVALID_DEVICE : OK;
}

int cuDeviceGet(int *device, int ordinal) { return check_device(*device = ordinal); }

static int take(Device device, Bytes size) {
  Host host;
  Gpu *g = ask_gpu(&host, device.gpu);
  if (g->health == LOST) return UNKNOWN;
  return take_memory(g, device.instance, COMPUTE, size) ? OK : OUT_OF_MEMORY;
}

int cuCtxCreate_v2(Context **context, unsigned flags, int ordinal) {
  int error = check_device(ordinal);
  if (error) return error;
  if (accounts() < 0) return NOT_SUPPORTED;
  if (!start_gpu(devices[ordinal].gpu)) return UNKNOWN;
  if ((error = take(devices[ordinal], CONTEXT_BYTES))) return error;
  *context = current = calloc(1, sizeof *current);
  current->device = devices[ordinal];
  return OK;
}

int cuDevicePrimaryCtxRetain(Context **context, int ordinal) {
  static Context *primary[MAX_GPUS];
  Context *before = current;
  int error = check_device(ordinal);
  if (!error && !primary[ordinal]) error = cuCtxCreate_v2(&primary[ordinal], 0, ordinal);
  if (!error) *context = primary[ordinal];
  current = before;
  return error;
}

int cuCtxSetCurrent(Context *context) { current = context; return OK; }
int cuCtxSynchronize(void) { return current ? OK : INVALID_CONTEXT; }

int cuCtxDestroy_v2(Context *context) {
  if (!context) return INVALID_VALUE;
  Bytes size = CONTEXT_BYTES;
  for (Allocation *next, *at = context->allocations; at; at = next) next = at->next, size += at->size, free(at);
  give_memory_back(context->device.gpu, size);
  if (current == context) current = NULL;
  free(context);
  return OK;
}

int cuMemAlloc_v2(Bytes *address, size_t wanted) {
  static Bytes next_address = 1ull << 47;
  if (!current) return INVALID_CONTEXT;
  if (!wanted) return INVALID_VALUE;
  if (wanted > MAX_VALUE) return OUT_OF_MEMORY;
  Bytes size = (wanted + PAGE_BYTES - 1) / PAGE_BYTES * PAGE_BYTES;
  int error = take(current->device, size);
  if (error) return error;
  Allocation *allocation = malloc(sizeof *allocation);
  pthread_mutex_lock(&lock);
  *allocation = (Allocation){*address = next_address, size, current->allocations};
  current->allocations = allocation, next_address += size;
  pthread_mutex_unlock(&lock);
  return OK;
}

int cuMemFree_v2(Bytes address) {
  if (!current) return INVALID_CONTEXT;
  pthread_mutex_lock(&lock);
  Allocation **link = &current->allocations;
  while (*link && (*link)->address != address) link = &(*link)->next;
  Allocation *found = *link;
  if (found) *link = found->next;
  pthread_mutex_unlock(&lock);
  if (!found) return INVALID_VALUE;
  give_memory_back(current->device.gpu, found->size);
  free(found);
  return OK;
}

int cuMemGetInfo_v2(size_t *available, size_t *total) {
  Host host;
  if (!current) return INVALID_CONTEXT;
  Gpu *g = ask_gpu(&host, current->device.gpu);
  *available = free_memory(g, current->device.instance), *total = total_memory(g, current->device.instance);
  return OK;
}
