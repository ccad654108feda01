/* A stand-in for nvidia-smi, built twice. The dynamic build loads libnvidia-ml as the real one does.
 * The static build carries it and runs it; in an image with no glibc it does the work itself. */
#ifdef DYNAMIC_BUILD
#include "nvml.c"
#include <sys/syscall.h>
long syscall(long, ...);
__asm__(".data\ndynamic_start: .incbin \"" DYNAMIC_BUILD "\"\ndynamic_end:\n.text");
extern char dynamic_start[], dynamic_end[], **environ;
#else
#include "host.h"
typedef size_t Handle;
typedef struct { unsigned long long total, free, used; } Memory;
const char *nvmlErrorString(int);
int nvmlInit_v2(void), nvmlSystemGetDriverVersion(char *, unsigned), nvmlSystemGetCudaDriverVersion(int *);
int nvmlDeviceGetCount_v2(unsigned *), nvmlDeviceGetHandleByIndex_v2(unsigned, Handle *);
int nvmlDeviceGetUUID(Handle, char *, unsigned), nvmlDeviceGetName(Handle, char *, unsigned);
int nvmlDeviceGetMemoryInfo(Handle, Memory *);
#endif

static int report(const char *program, int list_only) {
  char version[80], name[96], uuid[96];
  unsigned count;
  int cuda, error = nvmlInit_v2();
  if (error) return printf("Failed to initialize NVML: %s (simulated)\n", nvmlErrorString(error)), error;
  nvmlSystemGetDriverVersion(version, sizeof version);
  nvmlSystemGetCudaDriverVersion(&cuda);
  nvmlDeviceGetCount_v2(&count);
  if (!list_only)
    printf("NVIDIA-SMI (simulated)  Driver Version: %s  CUDA Version: %d.%d\nRunning from %s\n", version,
           cuda / 1000, cuda % 1000 / 10, program);
  for (unsigned index = 0; index < count; index++) {
    Handle gpu;
    if ((error = nvmlDeviceGetHandleByIndex_v2(index, &gpu)))
      return printf("Unable to determine the device handle for GPU %u: %s\n", index, nvmlErrorString(error)), error;
    nvmlDeviceGetName(gpu, name, sizeof name);
    nvmlDeviceGetUUID(gpu, uuid, sizeof uuid);
    printf("GPU %u: %s (UUID: %s)\n", index, name, uuid);
  }
  return count ? 0 : (puts("No devices were found"), 6);
}

#ifdef DYNAMIC_BUILD
int main(int argc, char **argv) {
  static char program[4096];
  int list_only = argc == 2 && (!strcmp(argv[1], "-L") || !strcmp(argv[1], "--list-gpus"));
  if (argc > 1 && !list_only) return fputs("The simulated nvidia-smi takes only -L.\n", stderr), 2;
  if (readlink("/proc/self/exe", program, sizeof program - 1) < 0) strcpy(program, "an unknown path");
  setenv("SIMULATED_SMI", program, 1);
  if (list_only) setenv("SIMULATED_SMI_LIST", "1", 1);
  int fd = syscall(SYS_memfd_create, "nvidia-smi", 0);
  if (write(fd, dynamic_start, dynamic_end - dynamic_start) > 0) fexecve(fd, argv, environ);
  fputs("nvidia-smi (simulated): this image has no glibc, so the real one would not start here.\n", stderr);
  return report(program, list_only);
}
#else
/* The usual start-up code would tie the program to this host's glibc version. */
#ifdef __x86_64__
__attribute__((force_align_arg_pointer))
#endif
void _start(void) { exit(report(getenv("SIMULATED_SMI"), getenv("SIMULATED_SMI_LIST") != NULL)); }
#endif
