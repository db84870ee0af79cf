#include "host.hpp"

namespace mstore::host {
namespace {

class PythonObject final : public facade::ScriptObject {
 public:
  explicit PythonObject(Object object) : object_(std::move(object).share()) {}

  std::shared_ptr<const ScriptObject> call(const Value& argument) const override {
    const Gil gil;
    return std::make_shared<PythonObject>(host::call(get(), Object(from_value(argument))));
  }

  Value call_method(const std::string& name) const override {
    const Gil gil;
    return to_value(host::call(attribute(get(), name.c_str())));
  }

  PyObject* get() const { return object_.get(); }

 private:
  std::shared_ptr<PyObject> object_;
};

}  // namespace

facade::Callback to_callback(PyObject* object) {
  return {std::make_shared<PythonObject>(Object::borrow(object))};
}

Supply to_supply(PyObject* object) {
  return [function = Object::borrow(object).share()](const std::string& part) {
    const Gil gil;
    return to_value(call(function.get(), Object(from_value(part)))).as<Bytes>();
  };
}

PyObject* from_instances(const facade::Instances& instances) {
  Object dict(PyDict_New());
  for (const auto& [node, instance] : instances.by_node)
    check(PyDict_SetItem(dict, integer(node), dynamic_cast<const PythonObject&>(*instance).get()));
  return dict.release();
}

}  // namespace mstore::host
