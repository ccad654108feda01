/* A stand-in for nvidia-smi, built twice. The dynamic build loads libnvidia-ml as the real program does.
 * The static build carries the dynamic one and runs it, or in an image with no glibc does the work itself.
 * The dynamic build has no start-up code and so no arguments: it gets them in SIMULATED_SMI_* variables. */
#ifdef DYNAMIC_BUILD
#include "nvml.c"
#include <getopt.h>
__asm__(".data\ndynamic_start: .incbin \"" DYNAMIC_BUILD "\"\ndynamic_end:\n.text");
extern char dynamic_start[], dynamic_end[], **environ;
#else
#include "host.h"
typedef size_t Handle;
typedef struct { unsigned long long total, free, used; } Memory;
typedef struct { char legacy_id[16]; unsigned numbers[5]; char id[32]; } PciInfo;
const char *nvmlErrorString(int);
int nvmlInit_v2(void), nvmlSystemGetDriverVersion(char *, unsigned), nvmlSystemGetCudaDriverVersion(int *);
int nvmlDeviceGetCount_v2(unsigned *), nvmlDeviceGetHandleByIndex_v2(unsigned, Handle *);
int nvmlDeviceGetUUID(Handle, char *, unsigned), nvmlDeviceGetName(Handle, char *, unsigned);
int nvmlDeviceGetMemoryInfo(Handle, Memory *), nvmlDeviceGetPciInfo_v3(Handle, PciInfo *);
int nvmlDeviceGetCudaComputeCapability(Handle, int *, int *), nvmlDeviceGetUtilizationRates(Handle, unsigned[2]);
int nvmlDeviceGetPersistenceMode(Handle, int *), nvmlDeviceGetMigMode(Handle, unsigned *, unsigned *);
#endif

enum { BAD_USAGE = 2, NO_DEVICES = 6 };
enum { INDEX, COUNT, NAME, UUID, BUS, DRIVER, CAPABILITY, TOTAL, USED, FREE, GPU_RATE, MEMORY_RATE, PERSISTENCE, MIG, KNOWN };
typedef char Values[KNOWN][96];

/* The fields of --query-gpu. The last ones are fields of the real program that nothing here simulates. */
static const struct { const char *name, *alias, *unit; } FIELDS[] = {
  {"index"}, {"count"}, {"name", "gpu_name"}, {"uuid", "gpu_uuid"}, {"pci.bus_id", "gpu_bus_id"}, {"driver_version"},
  {"compute_cap"}, {"memory.total", 0, "MiB"}, {"memory.used", 0, "MiB"}, {"memory.free", 0, "MiB"},
  {"utilization.gpu", 0, "%"}, {"utilization.memory", 0, "%"}, {"persistence_mode"}, {"mig.mode.current"},
  {"memory.reserved", 0, "MiB"}, {"temperature.gpu"}, {"temperature.memory"}, {"power.draw", 0, "W"},
  {"power.limit", 0, "W"}, {"enforced.power.limit", 0, "W"}, {"fan.speed", 0, "%"}, {"serial", "gpu_serial"},
  {"clocks.current.sm", "clocks.sm", "MHz"}, {"clocks.current.memory", "clocks.mem", "MHz"},
  {"clocks.current.graphics", "clocks.gr", "MHz"}, {"pstate"}, {"vbios_version"}, {"compute_mode"}, {"display_active"},
  {"display_mode"}, {"timestamp"}, {"ecc.mode.current"}, {"pcie.link.gen.current"}, {"pcie.link.width.current"}, {0},
};

/* Returns the next item of a comma-separated list, or NULL after the last. */
static const char *next_item(const char *item) { return (item = strchr(item, ',')) ? item + 1 : NULL; }
static int is_item(const char *item, const char *word) {
  return word && strcspn(item, ",") == strlen(word) && !strncmp(item, word, strlen(word));
}
static int has_item(const char *list, const char *word) { return list && (is_item(list, word) || has_item(next_item(list), word)); }

static int field_of(const char *item) {
  for (int field = 0; FIELDS[field].name; field++)
    if (is_item(item, FIELDS[field].name) || is_item(item, FIELDS[field].alias)) return field;
  return -1;
}

/* Reads a GPU's fields as text. A value that the GPU does not have is left empty. */
static int read_gpu(unsigned index, unsigned count, Values values) {
  Handle gpu;
  PciInfo pci;
  Memory memory;
  unsigned rates[2], mig, pending;
  int major, minor, persistent, error = nvmlDeviceGetHandleByIndex_v2(index, &gpu);
  if (error) return error;
  sprintf(values[INDEX], "%u", index), sprintf(values[COUNT], "%u", count);
  nvmlDeviceGetName(gpu, values[NAME], 96), nvmlDeviceGetUUID(gpu, values[UUID], 96);
  nvmlSystemGetDriverVersion(values[DRIVER], 96);
  if (!nvmlDeviceGetPciInfo_v3(gpu, &pci)) strcpy(values[BUS], pci.id);
  if (!nvmlDeviceGetCudaComputeCapability(gpu, &major, &minor)) sprintf(values[CAPABILITY], "%d.%d", major, minor);
  if (!nvmlDeviceGetMemoryInfo(gpu, &memory))
    sprintf(values[TOTAL], "%llu", memory.total >> 20), sprintf(values[USED], "%llu", memory.used >> 20),
    sprintf(values[FREE], "%llu", memory.free >> 20);
  if (!nvmlDeviceGetUtilizationRates(gpu, rates))
    sprintf(values[GPU_RATE], "%u", rates[0]), sprintf(values[MEMORY_RATE], "%u", rates[1]);
  if (!nvmlDeviceGetPersistenceMode(gpu, &persistent)) strcpy(values[PERSISTENCE], persistent ? "Enabled" : "Disabled");
  if (!nvmlDeviceGetMigMode(gpu, &mig, &pending)) strcpy(values[MIG], mig ? "Enabled" : "Disabled");
  return 0;
}

/* Prints one row of a query's CSV, or its header if there are no values. */
static void print_row(const char *query, Values values, int with_units) {
  for (const char *item = query; item; item = next_item(item)) {
    int field = field_of(item);
    const char *unit = FIELDS[field].unit;
    if (!values) printf(unit ? "%s [%s]" : "%s", FIELDS[field].name, unit);
    else if (field >= KNOWN || !*values[field]) printf("[N/A]");
    else printf(unit && with_units ? "%s %s" : "%s", values[field], unit);
    printf(next_item(item) ? ", " : "\n");
  }
}

static int report(void) {
  const char *query = getenv("SIMULATED_SMI_QUERY"), *format = getenv("SIMULATED_SMI_FORMAT"), *ids = getenv("SIMULATED_SMI_ID");
  char version[80];
  unsigned count, shown = 0;
  int cuda, error = nvmlInit_v2();
  if (error) return printf("Failed to initialize NVML: %s (simulated)\n", nvmlErrorString(error)), error;
  nvmlSystemGetDriverVersion(version, sizeof version);
  nvmlSystemGetCudaDriverVersion(&cuda);
  nvmlDeviceGetCount_v2(&count);
  if (!query && !getenv("SIMULATED_SMI_LIST"))
    printf("NVIDIA-SMI (simulated)  Driver Version: %s  CUDA Version: %d.%d\nRunning from %s\n", version,
           cuda / 1000, cuda % 1000 / 10, getenv("SIMULATED_SMI"));
  for (unsigned index = 0; index < count; index++) {
    Values values = {""};
    if ((error = read_gpu(index, count, values)))
      return printf("Unable to determine the device handle for GPU %u: %s\n", index, nvmlErrorString(error)), error;
    if (ids && !has_item(ids, values[INDEX]) && !has_item(ids, values[UUID]) && !has_item(ids, values[BUS])) continue;
    if (!shown++ && query && !has_item(format, "noheader")) print_row(query, NULL, 1);
    if (query) print_row(query, values, !has_item(format, "nounits"));
    else printf("GPU %u: %s (UUID: %s)\n", index, values[NAME], values[UUID]);
  }
  return shown ? 0 : (puts("No devices were found"), NO_DEVICES);
}

#ifdef DYNAMIC_BUILD
/* Refuses a bad query or format in the real program's words, which scripts look for. */
static int check_query(const char *query, const char *format) {
  if (!format) return puts("\"--format=\" switch is missing. Please run 'nvidia-smi -h' for help.\n"), BAD_USAGE;
  for (const char *item = format; item; item = next_item(item))
    if (!is_item(item, "csv") && !is_item(item, "noheader") && !is_item(item, "nounits"))
      return puts("Format modifier is not recognized."), BAD_USAGE;
  if (!has_item(format, "csv")) return puts("Format modifier --format=csv is mandatory."), BAD_USAGE;
  for (const char *item = query; item; item = next_item(item))
    if (field_of(item) < 0) return printf("Field \"%.*s\" is not a valid field to query.\n\n", (int)strcspn(item, ","), item), BAD_USAGE;
  return 0;
}

int main(int argc, char **argv) {
  static char program[4096];
  static const struct option OPTIONS[] = {{"list-gpus", 0, 0, 'L'}, {"id", 1, 0, 'i'}, {"query-gpu", 1, 0, 'q'}, {"format", 1, 0, 'f'}, {0}};
  int flag;
  while ((flag = getopt_long(argc, argv, ":Li:", OPTIONS, NULL)) > 0 && flag != '?' && flag != ':')
    setenv(flag == 'L' ? "SIMULATED_SMI_LIST" : flag == 'i' ? "SIMULATED_SMI_ID" : flag == 'q' ? "SIMULATED_SMI_QUERY" : "SIMULATED_SMI_FORMAT",
           optarg ? optarg : "", 1);
  if (flag > 0 || optind < argc) return fputs("The simulated nvidia-smi takes only -L, -i, --query-gpu and --format.\n", stderr), BAD_USAGE;
  if (getenv("SIMULATED_SMI_QUERY") && check_query(getenv("SIMULATED_SMI_QUERY"), getenv("SIMULATED_SMI_FORMAT"))) return BAD_USAGE;
  if (readlink("/proc/self/exe", program, sizeof program - 1) < 0) strcpy(program, "an unknown path");
  setenv("SIMULATED_SMI", program, 1);
  int fd = syscall(SYS_memfd_create, "nvidia-smi", 0);
  if (write(fd, dynamic_start, dynamic_end - dynamic_start) > 0) fexecve(fd, argv, environ);
  fputs("nvidia-smi (simulated): this image has no glibc, so the real one would not start here.\n", stderr);
  return report();
}
#else
/* The dynamic build has its own entry point. The usual start-up code would tie it to this host's glibc. */
#ifdef __x86_64__
__attribute__((force_align_arg_pointer))
#endif
void _start(void) { exit(report()); }
#endif
