// Preloaded, it answers as the host that the variable OTHER_HOST names, and counts some calls.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

atomic_int threads_started;
atomic_int discards;
atomic_int shared_mappings;

static int host_is(const char* name) {
  const char* host = getenv("OTHER_HOST");
  return host != NULL && strcmp(host, name) == 0;
}

int madvise(void* address, size_t length, int advice) {
  const int first_added_later = 20;
  if (host_is("linux-4.18") && advice >= first_added_later) {
    errno = EINVAL;
    return -1;
  }
  if (advice == MADV_DONTNEED) ++discards;
  return (int)syscall(SYS_madvise, address, length, advice);
}

void* mmap64(void* address, size_t length, int protection, int flags, int descriptor, off64_t offset) {
  if (descriptor >= 0 && (flags & MAP_SHARED) != 0) {
    if (host_is("fuse-direct-io")) {
      // The kernel would leave a hole here, for another thread to take.
      if ((flags & MAP_FIXED) != 0) abort();
      errno = ENODEV;
      return MAP_FAILED;
    }
    if ((flags & MAP_FIXED) != 0) ++shared_mappings;
  }
  return (void*)syscall(SYS_mmap, address, length, protection, flags, descriptor, offset);
}

int sched_getaffinity(pid_t process, size_t size, cpu_set_t* set) {
  memset(set, 0, size);
  if (!host_is("4096-cpus")) return syscall(SYS_sched_getaffinity, process, size, set) < 0 ? -1 : 0;
  if (size < CPU_ALLOC_SIZE(4096)) {
    errno = EINVAL;
    return -1;
  }
  for (size_t cpu = 4093; cpu < 4096; ++cpu) CPU_SET_S(cpu, size, set);
  return 0;
}

int pthread_create(pthread_t* thread, const pthread_attr_t* attributes, void* (*run)(void*), void* argument) {
  ++threads_started;
  __typeof__(pthread_create)* real = dlsym(RTLD_NEXT, "pthread_create");
  return real(thread, attributes, run, argument);
}
