#pragma once

#include <functional>
#include <string>

#include "graph_facade.hpp"

struct sv;

// Perl's side of the shared interface.
namespace mstore::host {

/// Its tensors keep their ndarrays alive.
Value to_value(sv* scalar);
/// As `to_value`, with a name for a refusal to give.
Value to_member(const std::string& name, sv* scalar);
std::string to_text(sv* scalar);
facade::Path to_path(sv* scalar);

/// A mortal. `cache` refers to a hash, in which shared storages and tied tensors are kept between calls.
sv* from_value(Value value, sv* cache = nullptr);

/// `token` names a registration to `MStore::Ops`.
facade::Callback to_callback(sv* token);
/// A mortal.
sv* from_instances(facade::Instances instances);

/// These return false with `$@` set, if `work` throws. Dying would skip the destructors of C++.
bool attempt(const std::function<void()>& work);
/// Also passes on signals, progress and warnings. An `endless` call's warnings do not wait for it to return.
bool call_monitored(const std::function<void()>& work, bool endless = false);

/// Call once PDL is loaded.
void connect_to_pdl();

}  // namespace mstore::host
