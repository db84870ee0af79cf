// The one interface for both languages. Each gives, in its language.i, a header that defines
// `host::to_value`, `to_member`, `to_text`, `to_path`, `from_value` and `attempt`, and says how a call
// is wrapped.
%include "language.i"

%{
#include "checkpoint_facade.hpp"
#include "graph_facade.hpp"
#include "place_facade.hpp"
#include "transform_facade.hpp"
%}

%define CONVERTED(TYPE, CONVERT)
%typemap(in) const TYPE& (TYPE converted) {
  if (!mstore::host::attempt([&] { converted = mstore::host::CONVERT($input); })) SWIG_fail;
  $1 = &converted;
}
%typemap(typecheck, precedence=SWIG_TYPECHECK_STRING) const TYPE& "$1 = 1;"
%enddef

namespace std { class string; }
namespace mstore { class Value; }
namespace mstore { namespace facade { struct Path; } }
%feature("novaluewrapper") mstore::Value;
%feature("novaluewrapper") std::string;

CONVERTED(mstore::Value, to_value)
CONVERTED(std::string, to_text)
CONVERTED(mstore::facade::Path, to_path)
// It follows its name, the first argument after the object.
%typemap(in) const mstore::Value& member (mstore::Value converted) {
  if (!mstore::host::attempt([&] { converted = mstore::host::to_member(*arg2, $input); })) SWIG_fail;
  $1 = &converted;
}
RETURNED(mstore::Value)
RETURNED(std::string)

%nodefaultctor mstore::facade::Tree;
%newobject get;
%newobject get_copy;
%newobject decode_safetensors;
%newobject rows;
%newobject tree;
%newobject writer;
%newobject open;
%newobject load;
%newobject open_file;
%newobject reopen;
%newobject load_file;
%newobject to_float;

%include "facade.hpp"
%include "graph_facade.hpp"
%include "place_facade.hpp"
%include "checkpoint_facade.hpp"
%include "transform_facade.hpp"

#ifdef SWIGPERL
%include "extras.i"
#else
%include "device_facade.hpp"
%include "sharded_facade.hpp"
%include "spark_facade.hpp"
#endif
