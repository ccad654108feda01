/* The simulated kernel module's answers about a GPU's processes. Include this file after accounts.h and chip.h. */
enum { MAX_SAMPLES = 72, MAX_READINGS = 16 };

typedef struct { u32 pid, index, status; uint64_t memory[6]; u32 instances[2]; } ProcessInfo;
typedef struct { u32 hundredths, scale, pid, guest_pid; char guest_name[100]; } EngineUse;
typedef struct { uint64_t time; EngineUse memory, compute, others[]; } Sample;
typedef struct { u32 type, size, count, next; char samples[]; } Samples;
typedef struct { uint8_t source, count; struct { uint64_t host, gpu; } readings[MAX_READINGS]; } Clocks;

/* Lists the processes that have an object of some class, and that the caller's PID namespace can see. */
static void list_pids(const Gpu *g, u32 class, u32 *count, u32 *pids) {
  Table processes;
  read_table(g->index, PROCESSES, &processes);
  *count = 0;
  int kind = class == COMPUTE_CLASS ? COMPUTE : class == GRAPHICS_CLASS ? GRAPHICS : 0;
  EACH_ROW(process, processes) if (process->pid > 0 && process->at[KIND] == kind) pids[(*count)++] = process->pid;
}

static void describe_processes(const Gpu *g, u32 count, ProcessInfo *list) {
  Table processes;
  read_table(g->index, PROCESSES, &processes);
  for (ProcessInfo *info = list; info < list + count; info++) {
    *info = (ProcessInfo){info->pid, info->index, DONE, .instances = {NO_ID, NO_ID}};
    EACH_ROW(process, processes) if (process->pid == info->pid) info->memory[0] += process->at[MEMORY];
  }
}

static uint64_t nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_REALTIME, &now);
  return now.tv_sec * 1000000000ull + now.tv_nsec;
}

/* NVML works out the rate of the GPU's clock from these readings, so no two may be at the same time. */
static void compare_clocks(Clocks *clocks) {
  static uint64_t microseconds;
  for (int i = 0; i < clocks->count && i < MAX_READINGS; i++) {
    uint64_t now = nanoseconds() / 1000;
    microseconds = now > microseconds ? now : microseconds + 1;
    clocks->readings[i].host = microseconds, clocks->readings[i].gpu = microseconds * 1000;
  }
}

/* Fills the ring of recent samples. Each sample names one process, and NVML averages a process's use over all of
 * them. So the busy processes take turns, and each is that many times as busy in its own turn. */
static void sample_processes(const Gpu *g, Samples *ring) {
  Table processes;
  Row *busy[MAX_ROWS];
  int count = 0;
  uint64_t now = nanoseconds();
  read_table(g->index, PROCESSES, &processes);
  EACH_ROW(process, processes) if (process->pid > 0 && process->at[PERCENT]) busy[count++] = process;
  memset(ring->samples, 0, ring->size);
  ring->count = MAX_SAMPLES, ring->next = 0;
  for (int i = 0; count && i < MAX_SAMPLES; i++) {
    /* A sample is longer in 550 than in 535. */
    Sample *sample = (Sample *)(ring->samples + i * (ring->size / MAX_SAMPLES));
    for (EngineUse *use = sample->others; (char *)(use + 1) <= (char *)sample + ring->size / MAX_SAMPLES; use++)
      use->pid = NO_ID;
    sample->time = now - (MAX_SAMPLES - i) * 1000;
    sample->memory = sample->compute = (EngineUse){busy[i % count]->at[PERCENT] * 100 * count, 0, busy[i % count]->pid};
  }
}
