/* A stand-in for libcuda. cuInit succeeds, or fails with the real error codes. Nothing is computed. */
#include "host.h"

int cuDriverGetVersion(int *version) { *version = CUDA_VERSION; return 0; }

int cuDeviceGetCount(int *count) {
  Host host;
  const char *visible = getenv("CUDA_VISIBLE_DEVICES");
  load_host(&host);
  *count = 0;
  for (Gpu *g = host.gpus; g < host.gpus + host.count; g++) {
    /* A MIG instance's UUID ends as its parent's does. */
    int named = !visible || strstr(visible, g->uuid + 6) || (*visible >= '0' && *visible <= '9');
    *count += named && g->health == HEALTHY && reachable("/dev/nvidia%d", g->minor);
  }
  return 0;
}

int cuInit(unsigned flags) {
  Host host;
  int count;
  load_host(&host);
  cuDeviceGetCount(&count);
  if (!count || !reachable("/dev/nvidiactl", 0)) return 100;
  if (strcmp(host.version, VERSION)) return 803;
  if (host.gpus[0].fabric_state == 1) return 802;
  return reachable("/dev/nvidia-uvm", 0) ? 0 : 999;
}
