// Preloaded before Mesa's v3d shim, which poses as a Raspberry Pi 4 and has no primary node.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>

// From the kernel's v3d_drm.h.
struct parameter {
  uint32_t name, padding;
  uint64_t value;
};
enum { GET_PARAMETER = 0x6444 };  // the low half of the ioctl's number
enum { HUB_IDENT3 = 3, CORE_IDENT0 = 4, CORE_IDENT1 = 5, SUPPORTS_PERFORMANCE_COUNTERS = 10 };
enum { MAJOR_VERSION = 7, MINOR_VERSION = 1, SLICES = 3, REVISION = 7 };

int open64(const char *path, int flags, int mode) {
  int (*next)(const char *, int, int) = dlsym(RTLD_NEXT, "open64");
  const int is_missing_primary_node = path[0] == '\0';
  return next(is_missing_primary_node ? "/dev/dri/renderD128" : path, flags, mode);
}

int open(const char *path, int flags, int mode) { return open64(path, flags, mode); }

int ioctl(int file, unsigned long request, void *argument) {
  int (*next)(int, unsigned long, void *) = dlsym(RTLD_NEXT, "ioctl");
  if ((request & 0xffff) != GET_PARAMETER) return next(file, request, argument);

  struct parameter *asked = argument;
  if (asked->name == SUPPORTS_PERFORMANCE_COUNTERS) {
    asked->value = 0;
    return 0;
  }
  const int result = next(file, request, argument);
  if (asked->name == CORE_IDENT0) asked->value = (asked->value & 0xffffff) | MAJOR_VERSION << 24;
  if (asked->name == CORE_IDENT1) asked->value = (asked->value & ~0xffull) | SLICES << 4 | MINOR_VERSION;
  if (asked->name == HUB_IDENT3) asked->value = REVISION << 8;
  return result;
}
