/* The objects that a library has made in the simulated kernel module, and the GPU memory that each holds.
 * Include this file after accounts.h. A library names an object by two handles: its client's, and its own. */
typedef struct { u32 client, parent, handle; int gpu; Bytes memory; } Object;

static Object *objects;
static int object_count, object_room;
static pthread_mutex_t objects_lock = PTHREAD_MUTEX_INITIALIZER;

/* Returns the index of the GPU to which an object belongs, or -1 if it belongs to none. */
static int gpu_of(u32 client, u32 handle) {
  int gpu = -1;
  pthread_mutex_lock(&objects_lock);
  for (Object *o = objects; o < objects + object_count && gpu < 0; o++)
    if (o->client == client && o->handle == handle) gpu = o->gpu;
  pthread_mutex_unlock(&objects_lock);
  return gpu;
}

/* Adds an object and returns its handle, which is chosen here if the caller has not chosen it. A client is an
 * object too, and is its own client. */
static u32 add_object(Object object) {
  static u32 next_handle = 0xc1d00001;
  pthread_mutex_lock(&objects_lock);
  if (!object.handle) object.handle = next_handle++;
  if (!object.client) object.client = object.handle;
  if (object_count == object_room) objects = realloc(objects, (object_room += 1024) * sizeof *objects);
  objects[object_count++] = object;
  pthread_mutex_unlock(&objects_lock);
  return object.handle;
}

/* Marks an object and all below it by clearing their client. An object is always listed after its parent. */
static void mark_tree(Object *top) {
  for (Object *o = top + 1; o < objects + object_count; o++)
    if (o->client == top->client && o->parent == top->handle) mark_tree(o);
  close_channel(top->client, top->handle);
  if (top->memory) give_memory_back(top->gpu, top->memory);
  top->client = 0;
}

/* Frees an object and all below it, with their memory and their channels. */
static void free_object(u32 client, u32 handle) {
  int kept = 0;
  pthread_mutex_lock(&objects_lock);
  for (Object *o = objects; o < objects + object_count; o++) {
    if (o->client == client && o->handle == handle) mark_tree(o);
    if (o->client) objects[kept++] = *o;
  }
  object_count = kept;
  pthread_mutex_unlock(&objects_lock);
}
