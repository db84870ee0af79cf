#pragma once

namespace mstore::host {

/// While a thread has one of these, it sleeps for good where Python would end it. They nest.
///
/// Once Python is exiting, versions before 3.14 call `pthread_exit` in any other thread that wants the GIL.
/// That unwinds the stack: it drops references without the GIL, and aborts at the first destructor or
/// `catch (...)`, torch's included. Python 3.14 parks such threads itself.
class ParkAtExit {
 public:
  /// `mid_call` is for Python code that the library calls, perhaps while it holds a store's locks.
  enum Place : bool { outside_library, mid_call };

  explicit ParkAtExit(Place place = outside_library);
  ParkAtExit(const ParkAtExit&) = delete;
  ParkAtExit& operator=(const ParkAtExit&) = delete;
  ~ParkAtExit();

  static bool any_parked_mid_call();

 private:
  Place place_;
};

}  // namespace mstore::host
