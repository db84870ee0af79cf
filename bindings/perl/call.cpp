#include <atomic>

#include "failure.hpp"
#include "host.hpp"
#include "monitoring.hpp"
#include "ndarray.h"

#include "scalar.hpp"

namespace mstore::host {
namespace {

/// Outlives its interpreter, to say that it has ended.
struct Interpreter {
  void* context;
  std::atomic<bool> running = true;

  static std::shared_ptr<Interpreter> current() {
    static thread_local std::shared_ptr<Interpreter> known;
    if (known && known->context == PERL_GET_CONTEXT && known->running) return known;
    known = std::make_shared<Interpreter>(PERL_GET_CONTEXT);
    // A new thread inherits this hook, and may run it after its parent has, so the pointer is never freed.
    call_atexit(
        [](pTHX_ void* held) {
          Interpreter& ending = **static_cast<std::shared_ptr<Interpreter>*>(held);
          if (ending.context == PERL_GET_CONTEXT) ending.running = false;
          PERL_UNUSED_CONTEXT;
        },
        new std::shared_ptr(known));
    return known;
  }
};

Sv error_object(const facade::Failure& failure) {
  const Sv detail(newSVpvn(failure.detail.c_str(), failure.detail.size()));
  return call("MStore::Error::_from_native",
              {text_scalar(failure.kind), text_scalar(failure.message), Sv(newSViv(failure.number)), detail});
}

/// Perl runs signal handlers only between its own operations, so this call is also what lets them run.
void heartbeat(const Progress& progress) {
  call("MStore::_report",
       {text_scalar(progress.activity), Sv(newSVuv(progress.done)), Sv(newSVuv(progress.total))});
}

void pass_on_warning(const std::string& message) {
  call("MStore::Error::_warn", {text_scalar(message)});
}

}  // namespace

std::shared_ptr<SV> Sv::share() && {
  return {release(), [home = Interpreter::current()](SV* scalar) {
            if (home->running && home->context == PERL_GET_CONTEXT && PL_phase != PERL_PHASE_DESTRUCT)
              SvREFCNT_dec(scalar);
          }};
}

Sv call(SV* code, std::initializer_list<SV*> arguments) {
  dSP;
  ENTER;
  SAVETMPS;
  save_scalar(PL_errgv);
  // On a stack of its own, `last` and `goto` cannot leave through C++.
  PUSHSTACKi(PERLSI_MAGIC);
  PUSHMARK(SP);
  for (SV* argument : arguments) XPUSHs(argument);
  PUTBACK;
  call_sv(code, G_SCALAR | G_EVAL);
  SPAGAIN;
  SV* returned = POPs;
  const bool died = SvROK(ERRSV) || SvTRUE(ERRSV);
  Sv result(newSVsv(died ? ERRSV : returned));
  PUTBACK;
  POPSTACK;
  FREETMPS;
  LEAVE;
  if (died) throw PerlError{std::move(result).share()};
  return result;
}

Sv call(const char* function, std::initializer_list<SV*> arguments) {
  return call(MUTABLE_SV(get_cv(function, GV_ADD)), arguments);
}

bool attempt(const std::function<void()>& work) {
  try {
    try {
      work();
      return true;
    } catch (const std::exception& error) {
      const Sv object = error_object(facade::describe(error));
      sv_setsv(ERRSV, object);
    }
  } catch (const PerlError& error) {
    sv_setsv(ERRSV, error.thrown.get());
  }
  return false;
}

bool call_monitored(const std::function<void()>& work, bool endless) {
  return attempt([&] {
    for (const std::string& message : facade::monitored(work, heartbeat, endless ? pass_on_warning : nullptr))
      pass_on_warning(message);
  });
}

void connect_to_pdl() {
  if (const char* failure = mstore_pdl_connect()) throw Error(failure);
}

}  // namespace mstore::host
