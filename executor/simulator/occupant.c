/* The process that `gpuexec-sim occupy` leaves on a GPU. It prints a line once it has the memory, and then waits.
 *
 *   occupant GPU BYTES compute|graphics PERCENT */
#include "host.h"

#include <dlfcn.h>

#include "accounts.h"

int main(int argc, char **argv) {
  Host host;
  Gpu *g = ask_gpu(&host, atoi(argv[1]));
  int kind = strcmp(argv[3], "graphics") ? COMPUTE : GRAPHICS;
  /* A program that computes has CUDA loaded and started, which shows in /proc. */
  int (*start_cuda)(unsigned) = kind == COMPUTE ? dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuInit") : NULL;
  if (start_cuda) start_cuda(0);
  if (!start_gpu(g->index) || !take_memory(g, g->mig_instances > 0, kind, atoll(argv[2]))) return 1;
  simulated_load(atoi(argv[4]));
  puts("ready");
  fclose(stdout);
  for (;;) pause();
}
