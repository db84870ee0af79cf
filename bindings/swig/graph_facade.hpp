#pragma once

#ifdef SWIG
%newobject graph_from_json;
%newobject graph_from_file;
%newobject graph_from_packed;
%newobject graph_of;
%newobject mxnet_match;
%newobject subgraph;
%newobject without_amp_cast;
#else
#include <map>

#include "facade.hpp"
#endif

namespace mstore {
namespace facade {

#ifdef SWIG
// Each language.i has a typemap for `const Callback&` in, and one for `Instances` out.
struct Callback;
struct Instances;
#else
/// One strong reference to an object of the script. It is called and destroyed only on threads that are
/// inside a call from the script, and whatever it throws reaches that call unchanged.
class ScriptObject {
 public:
  virtual ~ScriptObject() = default;
  /// Calls the object itself with one argument.
  virtual std::shared_ptr<const ScriptObject> call(const Value& argument) const = 0;
  /// Calls a method with no arguments.
  virtual Value call_method(const std::string& name) const = 0;
};

struct Callback {
  std::shared_ptr<const ScriptObject> function;
};

/// What the factories returned, by node index. Each pointer also keeps its registration alive.
struct Instances {
  std::map<std::uint32_t, std::shared_ptr<const ScriptObject>> by_node;
};
#endif

class GraphHandle {
 public:
#ifndef SWIG
  explicit GraphHandle(Graph held) : graph(std::move(held)) {}
  Graph graph;
#endif

  /// `options` may have `remove_amp_cast`.
  std::string to_json(const Value& options) const;
  void save(const Path& path, const Value& options) const;
  std::string to_dot() const;
  /// Dicts of op, name, attrs, inputs, control_deps, outputs and the number of subgraphs.
  Value nodes() const;
  Value heads() const;
  Value attrs() const;
  Value summary(const Value& parameters) const;
  GraphHandle* subgraph(const Value& node, const Value& index) const;
  GraphHandle* without_amp_cast() const;
  Instances instantiate() const;
  Value equals(const GraphHandle& other) const;
  /// The exact graph as plain values: what the `graph` option of a save takes.
  Value packed() const;

 private:
  GraphHandle();
};

GraphHandle* graph_from_json(const std::string& text);
GraphHandle* graph_from_file(const Path& path);
/// Undoes `GraphHandle::packed`.
GraphHandle* graph_from_packed(const Value& packed);
/// Null, which is None or undef, if the model has no graph.
GraphHandle* graph_of(const ModelHandle& model);

void register_operator(const std::string& name, const Callback& factory, bool replace);
void unregister_operator(const std::string& name);
Value operator_names();

/// `options` may have epoch, remove_amp_cast, deduplicate, and symbol_path and params_path as bytes or
/// text. Returns the two paths as bytes; the first is None if the model has no graph.
Value mxnet_export(const ModelHandle& model, const Path& prefix, const Value& options);
/// `parameters` is a list of (paths, flat names); `options` may have allow_missing and ignore_extra.
Tree* mxnet_match(const ModelHandle& model, const Value& parameters, const Value& options);

}  // namespace facade
}  // namespace mstore
