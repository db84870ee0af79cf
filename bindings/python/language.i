%{
#include "devices.hpp"
#include "facade.hpp"
#include "host.hpp"
#include "sharded_facade.hpp"
#include "spark_facade.hpp"
%}

%define RETURNED(TYPE)
%typemap(out) TYPE {
  if (!mstore::host::attempt([&] { $result = mstore::host::from_value(std::move($1)); })) SWIG_fail;
}
%enddef

namespace mstore { namespace facade { struct Callback; struct Instances; } }
%typemap(in) const mstore::facade::Callback& (mstore::facade::Callback converted) {
  if (!mstore::host::attempt([&] { converted = mstore::host::to_callback($input); })) SWIG_fail;
  $1 = &converted;
}
namespace mstore { namespace facade { struct ScriptBus; } }
%typemap(in) const mstore::facade::ScriptBus& (mstore::facade::ScriptBus converted) {
  if (!mstore::host::attempt([&] { converted = mstore::host::to_bus($input); })) SWIG_fail;
  $1 = &converted;
}
namespace mstore { class Supply; }
%typemap(in) const mstore::Supply& (mstore::Supply converted) {
  if (!mstore::host::attempt([&] { converted = mstore::host::to_supply($input); })) SWIG_fail;
  $1 = &converted;
}
%feature("novaluewrapper") mstore::facade::Instances;
%typemap(out) mstore::facade::Instances {
  if (!mstore::host::attempt([&] { $result = mstore::host::from_instances($1); })) SWIG_fail;
}

%exception {
  if (!mstore::host::call_without_gil([&] { $action })) SWIG_fail;
}

%exception advance {
  if (!mstore::host::call_without_gil([&] { $action }, true)) SWIG_fail;
}

// A remote or a cache may ask the network, which is neither brief nor to be repeated.
%define BRIEF_IF(NAME, CONDITION)
%exception NAME {
  const auto work = [&] { $action };
  if (!(CONDITION ? mstore::host::call_briefly(work) : mstore::host::call_without_gil(work))) SWIG_fail;
}
%enddef
BRIEF_IF(mstore::facade::PlaceHandle::load, arg1->is_store())
BRIEF_IF(mstore::facade::PlaceHandle::open, arg1->is_store())
BRIEF_IF(mstore::facade::PlaceHandle::resolve, arg1->is_store())
BRIEF_IF(mstore::facade::PlaceHandle::metadata, arg1->is_store())
BRIEF_IF(mstore::facade::ModelHandle::tree, arg1->only_maps())
BRIEF_IF(mstore::facade::load_file, true)
BRIEF_IF(mstore::facade::open_file, true)

%exception mstore::facade::ModelHandle::get {
  const auto work = [&] { $action };
  if (!(arg1->only_maps() ? mstore::host::attempt(work) : mstore::host::call_without_gil(work))) SWIG_fail;
}

// These never wait, and getting the GIL back from a busy thread would cost far more than they do.
%define QUICK(NAME)
%exception NAME {
  if (!mstore::host::attempt([&] { $action })) SWIG_fail;
}
%enddef
QUICK(contains)
QUICK(count)
QUICK(info)
QUICK(unpack)
QUICK(path)
QUICK(StoreHandle)
QUICK(mstore::facade::ModelHandle::format)
QUICK(mstore::facade::ModelHandle::names)
QUICK(mstore::facade::ModelHandle::version)
QUICK(~Tree)
QUICK(~CacheHandle)
QUICK(~CheckpointerHandle)
QUICK(~GraphHandle)
QUICK(~ModelHandle)
QUICK(~RemoteHandle)
QUICK(~SaveHandle)
QUICK(~StoreHandle)
QUICK(~UploadHandle)
QUICK(~WatchHandle)
QUICK(~WriterHandle)

%extend mstore::facade::Tree {
  PyObject* unpack(PyObject* loader) { return mstore::host::from_value($self->value, loader); }
}

// SWIG 4.3 warns as it makes each of its types, and would make this one at exit, where nothing can filter that.
%init %{
  SWIG_globals();
%}
