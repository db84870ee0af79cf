#include "parking.hpp"

#include <pthread.h>
#include <unistd.h>

#include <atomic>

// The functions behind the older form of `pthread_cleanup_push`. glibc exports them and no longer declares
// them.
#ifdef __GLIBC__
extern "C" {
void _pthread_cleanup_push(_pthread_cleanup_buffer* buffer, void (*routine)(void*), void* argument) noexcept;
void _pthread_cleanup_pop(_pthread_cleanup_buffer* buffer, int execute) noexcept;
}
#endif

namespace mstore::host {
namespace {

#ifdef __GLIBC__
using CleanupRecord = _pthread_cleanup_buffer;
#else
using CleanupRecord = __ptcb;
#endif

// One record serves all of a thread's scopes, since greenlets may leave them in any order.
thread_local CleanupRecord* record = nullptr;
thread_local unsigned scopes = 0;
thread_local unsigned scopes_mid_call = 0;
std::atomic<bool> parked_mid_call = false;

[[noreturn]] void park(void* /*argument*/) {
  if (scopes_mid_call > 0) parked_mid_call = true;
  for (;;) ::pause();
}

}  // namespace

ParkAtExit::ParkAtExit(Place place) : place_(place) {
  if (scopes == 0) {
    // A handler runs once unwinding has passed its record. Off the stack, that is before the first frame.
    record = new CleanupRecord;
    _pthread_cleanup_push(record, park, nullptr);
  }
  ++scopes;
  if (place_ == mid_call) ++scopes_mid_call;
}

ParkAtExit::~ParkAtExit() {
  if (place_ == mid_call) --scopes_mid_call;
  if (--scopes > 0) return;
  _pthread_cleanup_pop(record, 0);
  delete record;
}

bool ParkAtExit::any_parked_mid_call() {
  return parked_mid_call;
}

}  // namespace mstore::host
