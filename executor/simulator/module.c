/* A stand-in for NVIDIA's kernel module: it answers the ioctls that the real NVML makes.
 *
 * The numbers and layouts are those of NVIDIA's open kernel modules, 535 and 550. Only the fields that are
 * used here are declared, and a call that is not known here succeeds and does nothing. */
#include <pthread.h>
#include <stdint.h>
#include <sys/ioctl.h>
#include <sys/stat.h>

#include "host.h"

#include "accounts.h"

typedef uint32_t u32;

enum { RM_CONTROL = 0x2a, RM_ALLOC = 0x2b, GET_EVENT_DATA = 0x52, CARD_INFO = 200, ALLOC_OS_EVENT = 206, CHECK_VERSION = 210 };
enum { EVENT_CLASS = 0x79, DEVICE_CLASS = 0x80 };
enum { XID_NOTIFIER = 37, DOUBLE_BIT_NOTIFIER = 112 };
enum { GEFORCE = 5 };
enum { DONE = 0, GPU_IS_LOST = 0xf, NOT_FOUND = 0x57 };
enum { MAX_IDS = 32, MAX_OBJECTS = 4096, MAX_DESCRIPTORS = 1024, MAX_LINKS = 18, NO_ID = -1 };

typedef struct { u32 client, parent, handle, class; u32 *parameters; } Allocation;
typedef struct { u32 client, object, command, flags; u32 *parameters; u32 size, status; } Control;
typedef struct {
  uint8_t valid;
  struct { u32 domain; uint8_t bus, slot, function; uint16_t vendor, device; } pci;
  u32 id;
  uint16_t interrupt;
  uint64_t ranges[4];
  u32 minor;
  char name[10];
} Card;

typedef struct { u32 object, notifier, data; uint16_t more_data; } Event;
typedef struct { int gpu, pipe; Event event; EventLog log; } Subscription;
typedef struct { u32 flags, domain; uint16_t bus, slot, function; u32 device; uint64_t type; char uuid[16]; } LinkEnd;
typedef struct {
  u32 capabilities, physical, state;
  char speeds[44];
  uint8_t connected;
  uint64_t ids[2];
  u32 lanes;
  LinkEnd remote, local;
} Link;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct { u32 handle; int gpu; } objects[MAX_OBJECTS];
static int object_count;
static char opened[MAX_GPUS];
static int event_pipes[MAX_DESCRIPTORS];

static u32 id_of(int index) { return (index + 1) << 8; }
static int index_of(u32 id) { return ((id >> 8) - 1) % MAX_GPUS; }

static int gpu_of(u32 handle) {
  int gpu = -1;
  pthread_mutex_lock(&lock);
  for (int i = 0; i < object_count; i++)
    if (objects[i].handle == handle) gpu = objects[i].gpu;
  pthread_mutex_unlock(&lock);
  return gpu;
}

static void *forward_events(void *argument) {
  Subscription *s = argument;
  unsigned long long type = s->event.notifier == XID_NOTIFIER ? 8 : s->event.notifier == DOUBLE_BIT_NOTIFIER ? 2 : 0;
  for (LoggedEvent logged; await_event(&s->log, &logged, -1);) {
    s->event.data = logged.data;
    if (logged.gpu == s->gpu && logged.type == type && write(s->pipe, &s->event, sizeof s->event) < 0) break;
  }
  return NULL;
}

/* Replaces the descriptor that NVML polls for events with a pipe, to which forward_events writes. */
static void make_event_pipe(int fd) {
  int ends[2];
  if (fd < MAX_DESCRIPTORS && !pipe2(ends, O_CLOEXEC)) dup3(ends[0], fd, O_CLOEXEC), close(ends[0]), event_pipes[fd] = ends[1];
}

static void subscribe(int fd, int gpu, Allocation *call) {
  Subscription *s = malloc(sizeof *s);
  *s = (Subscription){gpu, event_pipes[fd % MAX_DESCRIPTORS], {call->handle, call->parameters[3] & 0xffff}, open_event_log()};
  pthread_create(&(pthread_t){0}, NULL, forward_events, s);
  if (s->event.notifier == XID_NOTIFIER) mark(CONTROL "/listeners", gpu);
}

/* A device object names its GPU, and every object made below it belongs to that GPU too. */
static void allocate(int fd, Allocation *call) {
  static u32 next_handle = 0xc1d00001;
  int gpu = call->class == DEVICE_CLASS ? (int)call->parameters[0] : gpu_of(call->parent), at = 0;
  pthread_mutex_lock(&lock);
  if (!call->handle) call->handle = next_handle++;
  while (at < object_count && objects[at].handle != call->handle) at++;
  if (at < MAX_OBJECTS) objects[at].handle = call->handle, objects[at].gpu = gpu, object_count += at == object_count;
  pthread_mutex_unlock(&lock);
  if (call->class == EVENT_CLASS) subscribe(fd, gpu, call);
}

static u32 write_uuid(const Gpu *g, int binary, void *out) {
  if (!binary) return strcpy(out, g->uuid), strlen(g->uuid) + 1;
  const char *digits = g->uuid + 4;
  for (int i = 0; i < 16; i++, digits += 2) sscanf(digits += *digits == '-', "%2hhx", (unsigned char *)out + i);
  return 16;
}

static u32 control_system(u32 command, u32 *p) {
  Host host;
  load_host(&host);
  Gpu *g = &host.gpus[index_of(p ? p[0] : 0)];
  switch (command) {
  case 0x101: /* the version, into the caller's buffers once it knows their size */
    for (int i = 1; i <= 3; i++)
      if (((char **)p)[i]) strcpy(((char **)p)[i], host.version);
    p[0] = sizeof host.version;
    break;
  case 0x13e: /* the version */
    strcpy((char *)p, host.version);
    break;
  case 0x214: /* the probed and the excluded ids */
    memset(p, NO_ID, 2 * MAX_IDS * sizeof *p);
    for (int i = 0; i < host.count; i++) p[i] = id_of(i);
    break;
  case 0x201: /* the attached ids */
    memset(p, NO_ID, MAX_IDS * sizeof *p);
    for (int i = 0; i < host.count; i++)
      if (opened[i]) *p++ = id_of(i);
    break;
  case 0x202: case 0x205: /* an id's device instance */
    p[2] = g->index;
    break;
  case 0x21b: /* an id's PCI address */
    p[1] = g->domain, p[2] = g->bus | g->slot << 16;
    break;
  case 0x274: /* a UUID's id */
    for (g = host.gpus; g < host.gpus + host.count; g++)
      if (!strcmp((char *)p, g->uuid)) return p[65] = id_of(g->index), p[66] = g->index, DONE;
    return NOT_FOUND;
  case 0x275: /* an id's UUID */
    p[66] = write_uuid(g, p[1] & 2, p + 2);
    break;
  }
  return DONE;
}

static u32 link_mask(const Host *host, const Gpu *g) {
  u32 mask = 0;
  for (int link = 0; link < MAX_LINKS; link++) mask |= (u32)(far_end(host, g, link) >= 0) << link;
  return mask;
}

static void describe_links(const Host *host, const Gpu *g, Link *links) {
  for (int link = 0, peer; link < MAX_LINKS && (peer = far_end(host, g, link)) >= 0; link++) {
    const Gpu *far = peer == MAX_GPUS ? &(Gpu){.bus = 0xf0} : &host->gpus[peer];
    links[link] = (Link){.capabilities = 0x1001, .state = 3, .connected = 1};
    links[link].remote = (LinkEnd){1, far->domain, far->bus, far->slot, .type = peer == MAX_GPUS ? 3 : 2};
  }
}

/* Fills in a list of (index, value) questions about the GPU's memory, in kibibytes. */
static void describe_memory(const Gpu *g, u32 count, u32 (*list)[2]) {
  enum { RAM = 7, TOTAL_RAM, HEAP, FREE_HEAP = 0x16 };
  for (; count--; list++) {
    u32 index = (*list)[0];
    if (index == RAM || index == TOTAL_RAM || index == HEAP) (*list)[1] = g->memory_mib << 10;
    if (index == FREE_HEAP) (*list)[1] = free_memory(g, 0) >> 10;
  }
}

static u32 control_gpu(int index, u32 command, u32 *p) {
  Host host;
  Gpu *g = ask_gpu(&host, index);
  if (g->health == LOST) return GPU_IS_LOST;
  switch (command) {
  case 0x800280: /* the number of subdevices */
    p[0] = 1;
    break;
  case 0x800288: /* whether persistence mode is off */
    p[0] = !g->persistence_mode;
    break;
  case 0x20801303: /* the memory */
    describe_memory(g, p[0], (void *)(p + 1));
    break;
  case 0x2080012f: /* ECC, for the first of the chip's units: enabled, scrubbed and supported */
    memset(p, 1, 3);
    break;
  case 0x208001a3: /* the fabric */
    p[0] = g->fabric_state;
    break;
  case 0x20803001: /* which NVLinks there are */
    p[2] = p[3] = link_mask(&host, g), p[0] = p[2] ? 0x1001 : 0;
    break;
  case 0x20803002: /* where each NVLink leads */
    p[0] = link_mask(&host, g);
    describe_links(&host, g, (Link *)(p + 2));
    break;
  case 0x20800102: /* a list of (index, value); this index makes NVML call the brand NVIDIA, not GeForce */
    if (p[1] == 0x11) p[2] = g->brand != GEFORCE;
    break;
  case 0x2080014a: /* the UUID */
    p[2] = write_uuid(g, p[1] & 2, p + 3);
    break;
  case 0x20800110: /* the name */
    strcpy((char *)(p + 1), g->model);
    break;
  case 0x20801701: /* the chip's architecture */
    p[0] = g->arch_major >= 9 ? 0x180 : g->arch_major == 8 ? 0x170 : 0x160;
    break;
  }
  return DONE;
}

static void list_cards(Card *cards) {
  Host host;
  load_host(&host);
  for (Gpu *g = host.gpus; g < host.gpus + host.count; g++)
    cards[g->index] = (Card){1, {g->domain, g->bus, g->slot, 0, 0x10de, 0x20b0}, id_of(g->index), .minor = g->minor};
}

int module_ioctl(int fd, unsigned long request, void *argument) {
  if (_IOC_TYPE(request) != 'F') return ioctl(fd, request, argument);
  Control *control = argument;
  switch (_IOC_NR(request)) {
  case CHECK_VERSION:
    ((u32 *)argument)[1] = 1;
    break;
  case CARD_INFO:
    list_cards(argument);
    break;
  case RM_ALLOC:
    allocate(fd, argument);
    break;
  case ALLOC_OS_EVENT:
    make_event_pipe(fd);
    break;
  case GET_EVENT_DATA:
    return read(fd, *(Event **)argument, sizeof(Event)) < 0 ? -1 : 0;
  case RM_CONTROL: {
    int gpu = gpu_of(control->object);
    control->status = gpu < 0 ? control_system(control->command, control->parameters)
                              : control_gpu(gpu, control->command, control->parameters);
    break;
  }
  }
  return 0;
}

/* Opens /dev/null in place of a simulated node, which has no driver behind it and so gives ENXIO. Any other
 * error, such as a cgroup's refusal, is the real kernel's and is passed on. */
int module_open(const char *path, int flags, int mode) {
  Host host;
  int minor, fd = open(path, flags, mode);
  if (fd >= 0 || errno != ENXIO || strncmp(path, "/dev/nvidia", 11)) return fd;
  load_host(&host);
  for (int i = 0; i < host.count && sscanf(path, "/dev/nvidia%d", &minor) == 1; i++)
    if (host.gpus[i].minor == minor && !(opened[i] = start_gpu(i))) return errno = EIO, -1;
  return open("/dev/null", flags, mode);
}

/* This function and the next supply the module's files, which a container's real /sys and /proc lack. */
int module_access(const char *path, int mode) {
  return strcmp(path, "/sys/module/nvidia/initstate") ? access(path, mode) : 0;
}

FILE *module_fopen(const char *path, const char *mode) {
  static char parameters[] = "ModifyDeviceFiles: 0\n";
  return strcmp(path, "/proc/driver/nvidia/params") ? fopen(path, mode) : fmemopen(parameters, sizeof parameters - 1, "r");
}

/* NVML runs nvidia-modprobe several times at each start. The simulator's is slow, so this hides it. */
int module_stat(int version, const char *path, struct stat *found) {
  return strcmp(path, "/usr/bin/nvidia-modprobe") ? stat(path, found) : (errno = ENOENT, -1);
}
