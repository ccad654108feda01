/* The process that `gpuexec-sim occupy` leaves on a GPU. It prints a line once it has the memory, and then waits.
 *
 *   occupant GPU BYTES compute|graphics PERCENT */
#include "host.h"

#include "accounts.h"

int main(int argc, char **argv) {
  Host host;
  Gpu *g = ask_gpu(&host, atoi(argv[1]));
  int kind = strcmp(argv[3], "graphics") ? COMPUTE : GRAPHICS;
  if (!start_gpu(g->index) || !take_memory(g, g->mig_instances > 0, kind, atoll(argv[2]))) return 1;
  simulated_load(atoi(argv[4]));
  puts("ready");
  fclose(stdout);
  for (;;) pause();
}
