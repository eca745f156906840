/* A version 1 file has its kernels in a finished library, which cannot be linked again. Its export
 * carries that library as data. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "plan.h"

int load_embedded(const char *code, int64_t bytes, const char *const *names, void **functions) {
  char path[32];
  int file = memfd_create("crosstune", MFD_CLOEXEC); /* It stays open: its number names the library. */
  snprintf(path, sizeof path, "/proc/self/fd/%d", file);
  void *library = write(file, code, bytes) == bytes ? dlopen(path, RTLD_NOW | RTLD_LOCAL) : NULL;
  while (library && *names && (*functions++ = dlsym(library, *names))) names++;
  return library && !*names;
}
