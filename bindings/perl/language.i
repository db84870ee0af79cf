// Perl's macros break C++ headers, so those come first.
%begin %{
#include <utility>

#include "checkpoint_facade.hpp"
#include "facade.hpp"
#include "graph_facade.hpp"
#include "host.hpp"
#include "place_facade.hpp"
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

%typemap(in) const mstore::facade::Callback& (mstore::facade::Callback converted) {
  if (!mstore::host::attempt([&] { converted = mstore::host::to_callback($input); })) SWIG_fail;
  $1 = &converted;
}
%feature("novaluewrapper") mstore::facade::Instances;
%typemap(out) mstore::facade::Instances {
  $result = mstore::host::from_instances(std::move($1));
  argvi++;
}

// Perl leaves a failed call by longjmp, which runs no destructor.
%typemap(freearg) const mstore::Value&, const std::string&, const mstore::facade::Path&,
                  const mstore::facade::Callback& {
  std::exchange(converted$argnum, {});
}

%exception {
  if (!mstore::host::call_monitored([&] { $action })) SWIG_fail;
}

%exception advance {
  if (!mstore::host::call_monitored([&] { $action }, true)) SWIG_fail;
}

%extend mstore::facade::Tree {
  SV* unpack(SV* cache) { return mstore::host::from_value(std::move($self->value), cache); }
}
