// Preloaded, it answers as the host that the variable OTHER_HOST names, and counts some calls.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

atomic_int threads_started;
atomic_int discards;
atomic_int refusals;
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

int open64(const char* path, int flags, ...) {
  va_list more;
  va_start(more, flags);
  const int creating = (flags & O_CREAT) != 0 || (flags & O_TMPFILE) == O_TMPFILE;
  const int mode = creating ? va_arg(more, int) : 0;
  va_end(more);
  if ((flags & O_DIRECT) != 0 && host_is("no-direct")) {
    ++refusals;
    errno = EINVAL;
    return -1;
  }
  return (int)syscall(SYS_openat, AT_FDCWD, path, flags, mode);
}

ssize_t pwritev64(int descriptor, const struct iovec* pieces, int count, off64_t offset) {
  if (host_is("huge-sectors") && (fcntl(descriptor, F_GETFL) & O_DIRECT) != 0) {
    ++refusals;
    errno = EINVAL;
    return -1;
  }
  return syscall(SYS_pwritev, descriptor, pieces, count, offset, 0);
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
