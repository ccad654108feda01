/* The simulated kernel's accounts of who uses how much of each GPU. Include this file after host.h.
 *
 * Every process of the host must share the accounts, and a task's container shares no file with the host. But
 * no container has a time namespace of its own, so all can open the host's, as /proc/self/ns/time. The accounts
 * are read locks on that file: a lock's position says which number it is, and its length is that number.
 *
 * The real kernel then does what NVIDIA's module does. It drops a process's numbers when the process dies, and
 * it names their owner by its PID in the reader's namespace, or as 0 if the reader cannot see it. Numbers that
 * must outlive their writer are locks of a descriptor that the host's init keeps. accounts.py opens that one. */
#include <pthread.h>
#include <sys/stat.h>
#include <sys/syscall.h>

long syscall(long, ...);

typedef unsigned long long Bytes;

enum { OFD_GETLK = 36, OFD_SETLK = 37, PIDFD_OPEN = 434, PIDFD_GETFD = 438, KEPT_BY_INIT = 900 };
enum { TABLES = 4, MAX_ROWS = 128, COLUMNS = 8, VALUE_BITS = 42 };
/* A shorter lock than its cell never touches the next cell's, with which the kernel would merge it. */
#define MAX_VALUE ((1ull << VALUE_BITS) - 1)

/* Each GPU has these tables. In all of them, a row exists once its second column is not zero. */
enum { BOARD, PROCESSES, LIMITS };
enum { CLAIM, EXISTS };
enum { OWNERLESS = 2 };
enum { KIND = EXISTS, MEMORY, PERCENT, MIG_INSTANCE, CHARGED_TO };
enum { CGROUP = EXISTS, SOFT_LIMIT, HARD_LIMIT };
enum { COMPUTE = 1, GRAPHICS };

typedef struct { int pid; Bytes at[COLUMNS]; } Row;
typedef struct { Row rows[MAX_ROWS]; } Table;
#define EACH_ROW(row, table) \
  for (Row *row = (table).rows; row < (table).rows + MAX_ROWS; row++) if (row->at[EXISTS])

/* This process's own rows. A forked child has none, because it does not inherit locks. */
static struct { int pid, fd; struct { int is_listed, row; Bytes memory; } on[MAX_GPUS]; } own;
static pthread_mutex_t own_lock = PTHREAD_MUTEX_INITIALIZER;

/* The descriptor is never closed, because closing any descriptor of a file drops the process's locks on it. */
static int accounts(void) {
  if (own.pid != getpid()) {
    memset(&own, 0, sizeof own);
    own.fd = open("/proc/self/ns/time", O_RDONLY | O_CLOEXEC);
    own.pid = getpid();
  }
  return own.fd;
}

static long cell(int gpu, int table, int row, int column) {
  return (((long)gpu * TABLES + table) * MAX_ROWS + row) * COLUMNS + column;
}

static int lock_range(int fd, int command, int type, off_t start, off_t length) {
  return fcntl(fd, command, &(struct flock){.l_type = type, .l_start = start, .l_len = length});
}

/* Only one of the two calls changes the lock, so a reader sees the old number or the new one. */
static int write_cell(int fd, int command, long at, Bytes value) {
  off_t start = at << VALUE_BITS, length = value < MAX_VALUE ? value : MAX_VALUE;
  if (length && lock_range(fd, command, F_RDLCK, start, length)) return -1;
  return lock_range(fd, command, F_UNLCK, start + length, MAX_VALUE + 1 - length);
}

/* The kernel names any one lock in a range, so the cells on both sides of that lock are searched next. */
static void read_cells(long first, long end, Table *table) {
  struct flock found = {.l_type = F_WRLCK, .l_start = first << VALUE_BITS, .l_len = (end - first) << VALUE_BITS};
  if (first == end || fcntl(accounts(), OFD_GETLK, &found) || found.l_type == F_UNLCK) return;
  long at = found.l_start >> VALUE_BITS;
  Row *row = &table->rows[at / COLUMNS % MAX_ROWS];
  row->at[at % COLUMNS] = found.l_len;
  if (at % COLUMNS == EXISTS) row->pid = found.l_pid;
  read_cells(first, at, table);
  read_cells(at + 1, end, table);
}

static void read_table(int gpu, int name, Table *table) {
  memset(table, 0, sizeof *table);
  read_cells(cell(gpu, name, 0, 0), cell(gpu, name + 1, 0, 0), table);
}

static void release_row(int fd, int command, int gpu, int table, int row) {
  lock_range(fd, command, F_UNLCK, cell(gpu, table, row, 0) << VALUE_BITS, (off_t)COLUMNS << VALUE_BITS);
}

/* Returns a row that no other process has, or -1. Read locks exclude nobody, so the row is first claimed and
 * then checked, and two processes that meet in one row both move on. */
static int claim_row(int gpu, int table) {
  for (int tried = 0; tried < MAX_ROWS; tried++) {
    int row = (getpid() + tried) % MAX_ROWS;
    long first = cell(gpu, table, row, CLAIM);
    struct flock other = {.l_type = F_WRLCK, .l_start = first << VALUE_BITS, .l_len = (off_t)COLUMNS << VALUE_BITS};
    if (write_cell(accounts(), F_SETLK, first, 1)) return -1;
    if (!fcntl(accounts(), F_GETLK, &other) && other.l_type == F_UNLCK) return row;
    release_row(accounts(), F_SETLK, gpu, table, row);
  }
  return -1;
}

static void write_own(int gpu, int column, Bytes value) {
  write_cell(accounts(), F_SETLK, cell(gpu, PROCESSES, own.on[gpu].row, column), value);
}

/* Returns the size of a GPU, or of its MIG instance with this number from 1. */
static Bytes total_memory(const Gpu *g, int instance) {
  return ((Bytes)g->memory_mib << 20) / (instance && g->mig_instances ? g->mig_instances : 1);
}

static Bytes sum_of(int gpu, int column, int where, Bytes equals) {
  Table processes;
  Bytes sum = 0;
  read_table(gpu, PROCESSES, &processes);
  EACH_ROW(process, processes) sum += !equals || process->at[where] == equals ? process->at[column] : 0;
  return sum;
}

/* Returns the memory of all processes, whether the caller can see them or not, and the memory that has no owner. */
static Bytes used_memory(const Gpu *g, int instance) {
  Table board;
  read_table(g->index, BOARD, &board);
  Bytes ownerless = board.rows[0].at[EXISTS] ? board.rows[0].at[OWNERLESS] : (Bytes)g->used_mib << 20;
  return ownerless + sum_of(g->index, MEMORY, MIG_INSTANCE, instance);
}

static Bytes free_memory(const Gpu *g, int instance) {
  Bytes total = total_memory(g, instance), used = used_memory(g, instance);
  return used < total ? total - used : 0;
}

static unsigned busy_percent(const Gpu *g) {
  Bytes percent = g->utilization + sum_of(g->index, PERCENT, 0, 0);
  return percent < 100 ? percent : 100;
}

/* Returns a number that names a cgroup in every namespace, or 0 if the path is no cgroup's folder. */
static Bytes cgroup_at(const char *folder) {
  struct stat found;
  char file[4200];
  snprintf(file, sizeof file, "%s/cgroup.procs", folder);
  /* An old glibc does not export stat. */
  if (access(file, F_OK) || syscall(SYS_newfstatat, AT_FDCWD, folder, &found, 0)) return 0;
  return (found.st_dev & 0x1ff) << 32 | (found.st_ino & 0xffffffff);
}

static Row *row_of_cgroup(Table *limits, Bytes cgroup) {
  EACH_ROW(limit, *limits) if (limit->at[CGROUP] == cgroup) return limit;
  return NULL;
}

/* Returns the limit of the nearest cgroup that holds this process and has one, or an empty row. */
static Row own_limit(int gpu) {
  Table limits;
  char text[8192] = "", folder[4096];
  read_table(gpu, LIMITS, &limits);
  int fd = open("/proc/self/cgroup", O_RDONLY | O_CLOEXEC);
  if (read(fd, text, sizeof text - 1) < 0) text[0] = 0;
  close(fd);
  for (char *line = text, *end; (end = strchr(line, '\n')); line = end + 1) {
    char *hierarchy = strchr(line, ':') + 1, *path = strchr(hierarchy, ':') + 1;
    *end = path[-1] = 0;
    if (!*hierarchy && !access("/sys/fs/cgroup/unified", F_OK)) hierarchy = "unified";
    snprintf(folder, sizeof folder, "/sys/fs/cgroup/%s%s", hierarchy, path);
    for (; strlen(folder) > strlen("/sys/fs"); *strrchr(folder, '/') = 0) {
      Row *limit = row_of_cgroup(&limits, cgroup_at(folder));
      if (limit) return *limit;
    }
  }
  return (Row){0};
}

static int has_room(const Gpu *g, int instance, const Row *limit, Bytes more) {
  Bytes total = total_memory(g, instance), cgroup = limit->at[CGROUP];
  if (more > MAX_VALUE || (total && used_memory(g, instance) + more > total)) return 0;
  return !cgroup || sum_of(g->index, MEMORY, CHARGED_TO, cgroup) + more <= limit->at[HARD_LIMIT];
}

static int list_self(int gpu, int instance, int kind) {
  if (own.on[gpu].is_listed) return 1;
  if ((own.on[gpu].row = claim_row(gpu, PROCESSES)) < 0) return 0;
  write_own(gpu, MIG_INSTANCE, instance);
  write_own(gpu, KIND, kind);
  return own.on[gpu].is_listed = 1;
}

/* A process that has no memory on a GPU is not among the GPU's processes. */
static void settle(int gpu) {
  if (!own.on[gpu].is_listed) return;
  write_own(gpu, MEMORY, own.on[gpu].memory);
  if (own.on[gpu].memory) return;
  release_row(accounts(), F_SETLK, gpu, PROCESSES, own.on[gpu].row);
  own.on[gpu].is_listed = 0;
}

/* Gives this process more of a GPU's memory. Returns 0 if the GPU, or the process's cgroup, has too little. */
static int take_memory(const Gpu *g, int instance, int kind, Bytes size) {
  int gpu = g->index, is_taken = 0;
  pthread_mutex_lock(&own_lock);
  Row limit = own_limit(gpu);
  while (!is_taken && has_room(g, instance, &limit, size) && list_self(gpu, instance, kind)) {
    write_own(gpu, CHARGED_TO, limit.at[CGROUP]);
    write_own(gpu, MEMORY, own.on[gpu].memory + size);
    /* Another process may have taken the same room meanwhile. Then both give it back, and try again. */
    if ((is_taken = has_room(g, instance, &limit, 0))) own.on[gpu].memory += size;
    settle(gpu);
    if (!is_taken) nap(1 + own.on[gpu].row % 16);
  }
  pthread_mutex_unlock(&own_lock);
  return is_taken;
}

static void give_memory_back(int gpu, Bytes size) {
  pthread_mutex_lock(&own_lock);
  accounts();
  own.on[gpu].memory -= size < own.on[gpu].memory ? size : own.on[gpu].memory;
  settle(gpu);
  pthread_mutex_unlock(&own_lock);
}

/* No kernel runs, so a program says how busy it keeps the GPUs on which it has memory. */
void simulated_load(unsigned percent) {
  pthread_mutex_lock(&own_lock);
  accounts();
  for (int gpu = 0; gpu < MAX_GPUS; gpu++)
    if (own.on[gpu].is_listed) write_own(gpu, PERCENT, percent < 100 ? percent : 100);
  pthread_mutex_unlock(&own_lock);
}

/* Returns a copy of the descriptor that the host's init keeps, or -1. That needs root, in the host's PID namespace. */
static int lasting_descriptor(void) {
  static int fd, owner;
  if (owner == getpid() && fd >= 0) return fd;
  int init = syscall(PIDFD_OPEN, 1, 0);
  fd = syscall(PIDFD_GETFD, init, KEPT_BY_INIT, 0), owner = getpid();
  close(init);
  return fd;
}

/* Sets a cgroup's limits, or removes them if neither limits anything. Returns whether that worked. */
static int set_limits(int gpu, Bytes cgroup, Bytes soft, Bytes hard) {
  Table limits;
  int fd = lasting_descriptor();
  read_table(gpu, LIMITS, &limits);
  Row *old = row_of_cgroup(&limits, cgroup);
  int row = old ? old - limits.rows : claim_row(gpu, LIMITS);
  if (fd >= 0 && row >= 0) {
    write_cell(fd, OFD_SETLK, cell(gpu, LIMITS, row, SOFT_LIMIT), soft);
    write_cell(fd, OFD_SETLK, cell(gpu, LIMITS, row, HARD_LIMIT), hard);
    write_cell(fd, OFD_SETLK, cell(gpu, LIMITS, row, CGROUP), cgroup);
    if (!soft && hard >= MAX_VALUE) release_row(fd, OFD_SETLK, gpu, LIMITS, row);
  }
  if (row >= 0) release_row(accounts(), F_SETLK, gpu, LIMITS, row);
  return fd >= 0 && row >= 0;
}
