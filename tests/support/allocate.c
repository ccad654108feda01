/* Takes GPU memory through the CUDA driver API, on the stand-in for libcuda or on NVIDIA's own.
 *
 *   allocate STEP...
 *
 * It makes a context on the first device, and then takes these steps in order:
 *
 *   SIZE        allocates that much, such as 512m or 8g, and prints "allocated N MiB", the sum so far
 *   grow=SIZE   does so again and again, 20 times a second
 *   free        frees the latest allocation, and prints "freed"
 *   info        prints "F of T MiB free"
 *   busy=N      has the simulator count the GPU as N percent busy with this process, and prints "busy"
 *   device=N    makes a context on that device, for the later steps
 *   sleep=S     sleeps for that many seconds
 *   read        waits for a line of input, or for its end
 *   hold        waits until it is killed
 *
 * After the last step it prints "done". If a call fails, it prints "CALL failed with CUDA error N" and exits 1. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_ALLOCATIONS = 65536 };
static struct { unsigned long long address; size_t size; } allocations[MAX_ALLOCATIONS];
static size_t count, total;
static void *library, *context;

static void *function(const char *name) {
  void *found = dlsym(library, name);
  if (!found) printf("this libcuda has no %s\n", name), exit(1);
  return found;
}

/* Every function that is called here takes up to three integers or pointers. */
static void call(const char *name, size_t a, size_t b, size_t c) {
  int error = ((int (*)(size_t, size_t, size_t))function(name))(a, b, c);
  if (error) printf("%.*s failed with CUDA error %d\n", (int)strcspn(name, "_"), name, error), exit(1);
}

static void allocate(const char *text) {
  char *unit;
  double number = strtod(text, &unit);
  if (number <= 0 || (strcmp(unit, "m") && strcmp(unit, "g")) || count == MAX_ALLOCATIONS)
    fprintf(stderr, "allocate: cannot take the step %s\n", text), exit(2);
  size_t size = allocations[count].size = number * (*unit == 'g' ? 1 << 30 : 1 << 20);
  call("cuMemAlloc_v2", (size_t)&allocations[count++].address, size, 0);
  printf("allocated %zu MiB\n", (total += size) >> 20);
}

static const char *value_of(const char *step, const char *key) {
  return strncmp(step, key, strlen(key)) ? NULL : step + strlen(key);
}

static void take(const char *step) {
  const char *value;
  if ((value = value_of(step, "device="))) return call("cuCtxCreate_v2", (size_t)&context, 0, atoi(value));
  if (!context) take("device=0");
  if ((value = value_of(step, "grow="))) {
    for (;; usleep(50000)) allocate(value);
  } else if (!strcmp(step, "free") && count) {
    call("cuMemFree_v2", allocations[--count].address, 0, 0);
    total -= allocations[count].size;
    puts("freed");
  } else if (!strcmp(step, "info")) {
    size_t available, size;
    call("cuMemGetInfo_v2", (size_t)&available, (size_t)&size, 0);
    printf("%zu of %zu MiB free\n", available >> 20, size >> 20);
  } else if ((value = value_of(step, "busy="))) {
    ((void (*)(unsigned))function("simulated_load"))(atoi(value));
    puts("busy");
  } else if ((value = value_of(step, "sleep="))) {
    usleep(atof(value) * 1e6);
  } else if (!strcmp(step, "read")) {
    for (char byte = 0; byte != '\n' && read(0, &byte, 1) == 1;) continue;
  } else if (!strcmp(step, "hold")) {
    for (;;) pause();
  } else {
    allocate(step);
  }
}

int main(int argc, char **argv) {
  setvbuf(stdout, NULL, _IOLBF, 0);
  if (!(library = dlopen("libcuda.so.1", RTLD_NOW))) return puts(dlerror()), 1;
  call("cuInit", 0, 0, 0);
  if (argc == 1) take("device=0");
  for (int i = 1; i < argc; i++) take(argv[i]);
  call("cuCtxSynchronize", 0, 0, 0);
  return puts("done"), 0;
}
