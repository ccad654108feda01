/* What is left of a GPU when nothing is computed: it reports that each piece of work is done.
 *
 * libcuda queues buffers of commands in a channel's ring, and then waits for the GPU to write a number, called a
 * semaphore, to memory. A thread here reads the rings, performs those writes and skips every other command. An
 * address is the same for the GPU and the process. The formats are those of NVIDIA's clc56f.h, clc6b5.h and
 * clc6c0.h. */
enum { MAX_CHANNELS = 1024, SUBCHANNELS = 8, COPY_SUBCHANNEL = 4, POLL_MS = 2 };
enum { INCREASING = 1, REPEATED = 3, IMMEDIATE = 4, INCREASING_ONCE = 5 };

/* The commands that write a semaphore. Each follows commands that set its address and its value. */
typedef struct { u32 command, high, low, value; } Release;
static const Release HOST_RELEASE = {0x6c, 0x60, 0x5c, 0x64}, OLD_HOST_RELEASE = {0x1c, 0x10, 0x14, 0x18};
static const Release COPY_RELEASE = {0x300, 0x240, 0x244, 0x248}, COMPUTE_RELEASE = {0x1b0c, 0x1b00, 0x1b04, 0x1b08};
enum { FIRST_ENGINE_COMMAND = 0x100, LAST_COMMAND = 0x1b0c };

typedef struct {
  u32 client, handle, length, next;
  uint64_t ring;
  u32 latest[SUBCHANNELS][LAST_COMMAND / 4 + 1];
} Channel;

static Channel *channels[MAX_CHANNELS];
static pthread_mutex_t channels_lock = PTHREAD_MUTEX_INITIALIZER;
/* Memory is reached through /proc/self/mem, which gives an error and no crash where libcuda has unmapped it. */
static int own_memory;

static void release(const Release *kind, const u32 *latest, size_t size) {
  uint64_t address = (uint64_t)latest[kind->high / 4] << 32 | latest[kind->low / 4];
  pwrite(own_memory, &latest[kind->value / 4], size, address);
}

static void perform(Channel *channel, u32 subchannel, u32 command, u32 argument) {
  u32 *latest = channel->latest[command < FIRST_ENGINE_COMMAND ? 0 : subchannel];
  if (command > LAST_COMMAND) return;
  latest[command / 4] = argument;
  if (command == HOST_RELEASE.command && (argument & 7) == 1)
    release(&HOST_RELEASE, latest, argument & 1 << 24 ? 8 : 4);
  else if (command == OLD_HOST_RELEASE.command && (argument & 31) == 2)
    release(&OLD_HOST_RELEASE, latest, 4);
  else if (command == COPY_RELEASE.command && subchannel == COPY_SUBCHANNEL && argument & 3 << 3)
    release(&COPY_RELEASE, latest, 4);
  else if (command == COMPUTE_RELEASE.command && !(argument & 3))
    release(&COMPUTE_RELEASE, latest, 4);
}

/* A buffer is a series of headers. Each names a command, and says how many arguments follow and how they are used. */
static void perform_buffer(Channel *channel, const u32 *word, const u32 *end) {
  while (word < end) {
    u32 header = *word++, form = header >> 29, count = header >> 16 & 0x1fff;
    u32 subchannel = header >> 13 & 7, command = (header & 0xfff) * 4;
    if (form == IMMEDIATE) perform(channel, subchannel, command, count);
    if (form != INCREASING && form != REPEATED && form != INCREASING_ONCE) continue;
    for (u32 i = 0; i < count && word < end; i++) {
      perform(channel, subchannel, command, *word++);
      if (form == INCREASING || (form == INCREASING_ONCE && i == 0)) command += 4;
    }
  }
}

/* Performs the ring's next entry, if it has one. The entry is cleared, so that it is not new on the next lap. */
static int advance(Channel *channel) {
  uint64_t entry, at = channel->ring + channel->next * sizeof entry;
  if (pread(own_memory, &entry, sizeof entry, at) != sizeof entry || !entry) return 0;
  pwrite(own_memory, &(uint64_t){0}, sizeof entry, at);
  channel->next = (channel->next + 1) % channel->length;
  size_t words = entry >> 42 & 0x1fffff;
  u32 *buffer = malloc(words * sizeof *buffer);
  ssize_t size = pread(own_memory, buffer, words * sizeof *buffer, entry & 0xfffffffffc);
  if (size > 0) perform_buffer(channel, buffer, buffer + size / sizeof *buffer);
  free(buffer);
  return 1;
}

static void *serve_channels(void *unused) {
  for (;; nap(POLL_MS)) {
    pthread_mutex_lock(&channels_lock);
    for (int i = 0; i < MAX_CHANNELS; i++)
      while (channels[i] && advance(channels[i])) continue;
    pthread_mutex_unlock(&channels_lock);
  }
  return NULL;
}

static void start_serving(void) {
  own_memory = open("/proc/self/mem", O_RDWR | O_CLOEXEC);
  pthread_create(&(pthread_t){0}, NULL, serve_channels, NULL);
}

/* Returns 0 if there are too many channels. */
static int open_channel(u32 client, u32 handle, uint64_t ring, u32 length) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  int at = 0;
  pthread_once(&once, start_serving);
  pthread_mutex_lock(&channels_lock);
  while (at < MAX_CHANNELS && channels[at]) at++;
  if (at < MAX_CHANNELS) {
    Channel *channel = channels[at] = calloc(1, sizeof *channel);
    channel->client = client, channel->handle = handle, channel->ring = ring, channel->length = length;
  }
  pthread_mutex_unlock(&channels_lock);
  return at < MAX_CHANNELS;
}

static void close_channel(u32 client, u32 handle) {
  pthread_mutex_lock(&channels_lock);
  for (int i = 0; i < MAX_CHANNELS; i++)
    if (channels[i] && channels[i]->client == client && channels[i]->handle == handle)
      free(channels[i]), channels[i] = NULL;
  pthread_mutex_unlock(&channels_lock);
}
