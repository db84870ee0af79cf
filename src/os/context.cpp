#include "os/context.hpp"

#include <utility>

#include "base/report.hpp"
#include "base/threads.hpp"

namespace mstore {
namespace {

thread_local const EnvironmentScope* innermost_scope = nullptr;

}  // namespace

EnvironmentScope::EnvironmentScope(const Environment& environment)
    : environment_(environment), outer_(std::exchange(innermost_scope, this)) {}

EnvironmentScope::~EnvironmentScope() {
  innermost_scope = outer_;
}

Environment EnvironmentScope::innermost() {
  return innermost_scope != nullptr ? innermost_scope->environment_ : Environment();
}

Context Context::begin() {
  Environment environment = EnvironmentScope::innermost();
  if (environment.threads == 0) environment.threads = threads_asked_for();
  return Context(environment);
}

void Context::report(const Progress& progress) const {
  throw_if_cancelled();
  try {
    report_progress(progress);
  } catch (...) {
    cancel();
    throw;
  }
}

void Context::throw_if_cancelled() const {
  if (*cancelled_) throw Cancelled();
}

void Context::parallel_for(std::size_t count, std::uint64_t bytes,
                           const std::function<void(std::size_t)>& work) const {
  mstore::parallel_for(count, bytes, work, environment_.threads);
}

}  // namespace mstore
