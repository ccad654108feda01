/* NVIDIA's own libnvidia-ml or libcuda, unchanged, inside a library that gives it module.c in place of a kernel.
 *
 * The result is one file under the real name. It needs no LD_PRELOAD, and so works wherever the driver is
 * copied or mounted: in a volume, a Mesos agent or a task. real_driver.py supplies real-library and exports.h. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>

#include "module.c"

__asm__(".section .rodata\nreal_start: .incbin \"real-library\"\nreal_end:\n.text");
extern const char real_start[] __attribute__((visibility("hidden"))), real_end[] __attribute__((visibility("hidden")));

/* Each function of the real library gets one here that only jumps to it, and so leaves its arguments alone. */
#ifdef __x86_64__
#define JUMP(target) "jmp *" target "(%rip)"
#else
#define JUMP(target) "adrp x16, " target "\nldr x16, [x16, :lo12:" target "]\nbr x16"
#endif
#define EXPORT(name) \
  __attribute__((used)) static void *real_##name; \
  __asm__(".text\n.globl " #name "\n.type " #name ", %function\n" #name ": " JUMP("real_" #name));
#include "exports.h"
#undef EXPORT

static void *stand_in_for(const char *name) {
  if (!strcmp(name, "open") || !strcmp(name, "open64")) return module_open;
  if (!strcmp(name, "__xstat") || !strcmp(name, "__xstat64")) return module_stat;
  if (!strcmp(name, "mmap") || !strcmp(name, "mmap64")) return module_mmap;
  if (!strcmp(name, "access")) return module_access;
  if (!strcmp(name, "fopen")) return module_fopen;
  return strcmp(name, "ioctl") ? NULL : module_ioctl;
}

/* Points the library's table of imported functions at ours. */
static void redirect_imports(struct link_map *map) {
  size_t entry[DT_NUM] = {0}, page = sysconf(_SC_PAGESIZE);
  for (ElfW(Dyn) *d = map->l_ld; d->d_tag; d++)
    if (d->d_tag < DT_NUM) entry[d->d_tag] = d->d_un.d_ptr;
  ElfW(Rela) *imports = (void *)entry[DT_JMPREL];
  ElfW(Sym) *symbols = (void *)entry[DT_SYMTAB];
  for (size_t i = 0; i < entry[DT_PLTRELSZ] / sizeof *imports; i++) {
    void *ours = stand_in_for((char *)entry[DT_STRTAB] + symbols[ELF64_R_SYM(imports[i].r_info)].st_name);
    size_t slot = map->l_addr + imports[i].r_offset;
    if (ours && !mprotect((void *)(slot & -page), page, PROT_READ | PROT_WRITE)) *(void **)slot = ours;
  }
}

__attribute__((constructor)) static void load_real_library(void) {
  char path[32];
  struct link_map *map;
  void *real;
  int fd = memfd_create(STEM, MFD_CLOEXEC);
  snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
  if (write(fd, real_start, real_end - real_start) < 0 || !(real = dlopen(path, RTLD_NOW | RTLD_DEEPBIND))) {
    fprintf(stderr, "the real " STEM " does not load: %s\n", dlerror());
    _exit(127);
  }
  dlinfo(real, RTLD_DI_LINKMAP, &map);
  redirect_imports(map);
#define EXPORT(name) real_##name = dlsym(real, #name);
#include "exports.h"
}
