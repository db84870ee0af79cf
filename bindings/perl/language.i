// Perl's macros break C++ headers, so those come first.
%begin %{
#include <utility>

#include "facade.hpp"
#include "graph_facade.hpp"
#include "host.hpp"
#include "transform_facade.hpp"
%}

%{
// SWIG's own would turn a reference that is not an object into text.
#define SWIG_croak_null() croak_sv(sv_mortalcopy(ERRSV))
%}

%define RETURNED(TYPE)
%typemap(out) TYPE {
  sv* made = nullptr;
  if (!mstore::host::attempt([&] { made = mstore::host::from_value(std::move($1)); })) SWIG_fail;
  $result = made;
  argvi++;
}
%enddef

// Perl leaves a failed call by longjmp, which runs no destructor.
%typemap(freearg) const mstore::Value&, const std::string&, const mstore::facade::Path& {
  std::exchange(converted$argnum, {});
}

%exception {
  if (!mstore::host::call_monitored([&] { $action })) SWIG_fail;
}

%extend mstore::facade::Tree {
  SV* unpack(SV* cache) { return mstore::host::from_value(std::move($self->value), cache); }
}
