#include "host.hpp"

#include "scalar.hpp"

// Perl has a macro of this name.
#undef call_method

namespace mstore::host {
namespace {

/// What a factory returned. It lives within one call, so only its own interpreter sees it.
class Instance final : public facade::ScriptObject {
 public:
  explicit Instance(Sv object) : object_(std::move(object).share()) {}

  std::shared_ptr<const ScriptObject> call(const Value& /*argument*/) const override {
    throw ArgumentError("an operator's instance is not a factory");
  }
  Value call_method(const std::string& name) const override {
    return to_value(host::call("MStore::Ops::_ask", {get(), text_scalar(name)}));
  }
  SV* get() const { return object_.get(); }

 private:
  std::shared_ptr<SV> object_;
};

/// The registry belongs to the process, and code to one interpreter. So this holds only a token, and the
/// interpreter that calls it finds its own copy of the code.
class Factory final : public facade::ScriptObject {
 public:
  explicit Factory(std::string token) : token_(std::move(token)) {}

  std::shared_ptr<const ScriptObject> call(const Value& argument) const override {
    return std::make_shared<Instance>(
        host::call("MStore::Ops::_create", {text_scalar(token_), from_value(argument)}));
  }
  Value call_method(const std::string& /*name*/) const override {
    throw ArgumentError("an operator's factory has no methods");
  }

 private:
  std::string token_;
};

}  // namespace

facade::Callback to_callback(SV* token) {
  return {std::make_shared<Factory>(to_text(token))};
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): the wrapper's copy is not destroyed if Perl dies.
SV* from_instances(facade::Instances instances) {
  HV* hash = newHV();
  SV* reference = sv_2mortal(newRV_noinc(MUTABLE_SV(hash)));
  for (const auto& [node, instance] : instances.by_node)
    set_field(hash, std::to_string(node), Sv(newSVsv(dynamic_cast<const Instance&>(*instance).get())));
  return reference;
}

}  // namespace mstore::host
