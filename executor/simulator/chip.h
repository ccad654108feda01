/* The inside of a GPU, which the real libcuda asks about before it makes a context, and the real NVML before it
 * lists processes. Every GPU is an A100 here. The names of the questions are those of NVIDIA's ctrl2080gr.h, ctrl2080fb.h and their neighbours. */
enum { CLUSTERS = 7, TPCS_PER_CLUSTER = 8, SMS_PER_TPC = 2, MAX_SMS = 512 };
enum { TPCS = CLUSTERS * TPCS_PER_CLUSTER, SMS = TPCS * SMS_PER_TPC };
enum { GRAPHICS_ENGINE = 1, FIRST_COPY_ENGINE = 9, COPY_ENGINES = 10, GRAPHICS_COPY_ENGINES = 2 };
enum { CHANNEL_CLASS = 0xc56f, GRAPHICS_CLASS = 0xc697, COMPUTE_CLASS = 0xc6c0 };

typedef struct { u32 index, value; } Answer;
typedef struct { uint16_t cluster, tpc, sm, global_tpc, virtual_cluster, migratable_tpc; } SmPlace;
typedef struct { SmPlace places[MAX_SMS]; uint16_t sms, tpcs; } SmOrder;

/* The kinds of object that the chip can make. */
static const u32 CLASSES[] = {
  CHANNEL_CLASS, 0xa06c /* a group of channels */, 0x9067 /* a context that they share */,
  GRAPHICS_CLASS, COMPUTE_CLASS, 0xc6b5 /* a copy engine */, 0x90f1 /* an address space */,
  0x50a0 /* virtual memory */, 0xc361, 0xc461, 0xc561 /* three generations of doorbell */,
};

static const Answer COMPUTE_ANSWERS[] = {
  {0x07 /* SHADER_PIPE_COUNT */, CLUSTERS},
  {0x08 /* THREAD_STACK_SCALING_FACTOR */, 1},
  {0x09 /* SHADER_PIPE_SUB_COUNT */, TPCS},
  {0x0a /* SM_REG_BANK_COUNT */, 512},
  {0x0b /* SM_REG_BANK_REG_COUNT */, 128},
  {0x0c /* SM_VERSION */, 0x800},
  {0x0d /* MAX_WARPS_PER_SM */, 64},
  {0x0e /* MAX_THREADS_PER_WARP */, 32},
  {0x13 /* MAX_SP_PER_SM */, 4},
  {0x14 /* LITTER_NUM_GPCS */, 8},
  {0x15 /* LITTER_NUM_FBPS */, 12},
  {0x17 /* LITTER_NUM_TPC_PER_GPC */, TPCS_PER_CLUSTER},
  {0x1d /* GPU_CORE_COUNT */, SMS * 64},
  {0x20 /* LITTER_NUM_SM_PER_TPC */, SMS_PER_TPC},
  {0x23 /* TENSOR_CORE_COUNT */, SMS * 4},
  {0x2c /* MAX_SUBCONTEXT_COUNT */, 64},
};

static const Answer MEMORY_ANSWERS[] = {
  {0x0b /* BUS_WIDTH */, 5120},
  {0x19 /* FBP_COUNT */, 10},
  {0x1b /* L2CACHE_SIZE */, 40 << 20},
  {0x22 /* LTC_COUNT */, 20},
  {0x23 /* LTS_COUNT */, 80},
};

static const Answer BUS_ANSWERS[] = {{0x00 /* TYPE */, 3 /* PCI Express */}};

static void answer(Answer *questions, u32 count, const Answer *known, size_t known_count) {
  for (Answer *question = questions; question < questions + count; question++)
    for (size_t i = 0; i < known_count; i++)
      if (known[i].index == question->index) question->value = known[i].value;
}
#define ANSWER(questions, count, known) answer((Answer *)(questions), count, known, sizeof known / sizeof *known)

static void order_sms(SmOrder *order) {
  for (int sm = 0; sm < SMS; sm++) {
    int tpc = sm / SMS_PER_TPC, cluster = tpc / TPCS_PER_CLUSTER, local = tpc % TPCS_PER_CLUSTER;
    order->places[sm] = (SmPlace){cluster, local, sm % SMS_PER_TPC, tpc, cluster, local};
  }
  order->sms = SMS, order->tpcs = TPCS;
}

static void describe_copy_engines(u32 *p) {
  enum { BESIDE_GRAPHICS = 0x01, READS_HOST = 0x04, WRITES_HOST = 0x08, REACHES_HOST = 0x20, REACHES_PEERS = 0x40 };
  uint16_t *abilities = (uint16_t *)p;
  for (int engine = 0; engine < COPY_ENGINES; engine++)
    abilities[engine] =
        REACHES_HOST | (engine < GRAPHICS_COPY_ENGINES ? BESIDE_GRAPHICS : READS_HOST | WRITES_HOST | REACHES_PEERS);
  p[32] = (1 << COPY_ENGINES) - 1;
}

static void describe_chip(u32 command, u32 *p) {
  switch (command) {
  case 0x800292: /* the classes */
    p[0] = sizeof CLASSES / sizeof *CLASSES;
    memcpy(p + 1, CLASSES, sizeof CLASSES);
    break;
  case 0x800289: /* whether the GPU is a virtual one */
    p[0] = 0;
    break;
  case 0x20800170: /* the engines */
    p[0] = 1 + COPY_ENGINES, p[1] = GRAPHICS_ENGINE;
    for (int engine = 0; engine < COPY_ENGINES; engine++) p[2 + engine] = FIRST_COPY_ENGINE + engine;
    break;
  case 0x20802a0a: /* what each copy engine can do */
    describe_copy_engines(p);
    break;
  case 0x20801201: /* the compute engine, in a list that is elsewhere */
    ANSWER(*(void **)(p + 2), p[0], COMPUTE_ANSWERS);
    break;
  case 0x20801228: /* the compute engine */
    ANSWER(p + 1, p[0], COMPUTE_ANSWERS);
    break;
  case 0x20801303: /* the memory */
    ANSWER(p + 1, p[0], MEMORY_ANSWERS);
    break;
  case 0x20801823: /* the bus */
    ANSWER(p + 1, p[0], BUS_ANSWERS);
    break;
  case 0x20800137: case 0x2080122a: /* which clusters there are, in an old form and a new one */
    p[command == 0x20800137 ? 0 : 4] = (1 << CLUSTERS) - 1;
    break;
  case 0x20800138: case 0x2080122b: /* which TPCs a cluster has, likewise */
    p[command == 0x20800138 ? 1 : 5] = (1 << TPCS_PER_CLUSTER) - 1;
    break;
  case 0x2080121b: /* where each SM is */
    order_sms((SmOrder *)p);
    break;
  case 0x20800195: /* the compute policies: only the time slice, at its default */
    p[0] = 1, p[1] = p[2] = 0;
    break;
  }
}
