#include "graph/custom.hpp"

#include "base/fork.hpp"
#include "base/text.hpp"
#include "mstore/error.hpp"

namespace mstore {
namespace {

using Registration = std::shared_ptr<const ops::Factory>;

struct Registry {
  ForkSafeMutex mutex;
  std::map<std::string, Registration> factories;
};

/// Never destroyed: at exit, a factory may belong to an interpreter that has gone.
Registry& registry() {
  static auto* const only = new Registry;
  return *only;
}

Registration find_registration(const std::string& name) {
  const std::lock_guard lock(registry().mutex);
  const auto found = registry().factories.find(name);
  return found != registry().factories.end() ? found->second : nullptr;
}

/// The instance is destroyed first.
struct RegisteredInstance {
  Registration registration;
  std::unique_ptr<ops::Operator> instance;
};

}  // namespace

void ops::register_operator(const std::string& name, Factory factory, bool replace) {
  if (name.empty()) throw ArgumentError("a custom operator needs a name");
  if (!factory) throw ArgumentError(cat("the custom operator ", quote(name), " needs a factory"));
  // Declared before the lock, so that whichever factory it ends up with is destroyed after the lock.
  Registration registration = std::make_shared<const Factory>(std::move(factory));
  const std::lock_guard lock(registry().mutex);
  Registration& slot = registry().factories[name];
  if (slot && !replace) {
    throw ConflictError(cat("the custom operator ", quote(name),
                            " is registered already; ask to replace it, or unregister it"));
  }
  slot.swap(registration);
}

void ops::unregister(const std::string& name) {
  decltype(Registry::factories)::node_type removed;
  {
    const std::lock_guard lock(registry().mutex);
    removed = registry().factories.extract(name);
  }
  if (!removed)
    throw NotFoundError(cat("no custom operator ", quote(name), " is registered", suggestion(name, names())));
}

std::vector<std::string> ops::names() {
  const std::lock_guard lock(registry().mutex);
  std::vector<std::string> all;
  for (const auto& registered : registry().factories) all.push_back(registered.first);
  return all;
}

std::shared_ptr<ops::Operator> graph::try_create(const GraphNode& node) {
  const std::string name = attribute_of(node, "op_type");
  const auto held = std::make_shared<RegisteredInstance>();
  held->registration = find_registration(name);
  if (!held->registration) return nullptr;
  ops::Attributes attributes = node.attrs;
  attributes.erase("op_type");
  held->instance = (*held->registration)(attributes);
  if (!held->instance)
    throw ArgumentError(cat("the factory of ", quote(name), " gave no instance for ", quote(node.name)));
  return {held, held->instance.get()};
}

std::string graph::unregistered_text(std::size_t index, const GraphNode& node) {
  const std::string name = attribute_of(node, "op_type");
  return cat(node_text(index, node), " needs the custom operator ", quote(name), "; register it first",
             suggestion(name, ops::names()));
}

graph::Signature graph::signature_of(const ops::Operator& instance) {
  Signature signature{instance.list_arguments()};
  const std::vector<std::string> states = instance.list_auxiliary_states();
  signature.inputs.insert(signature.inputs.end(), states.begin(), states.end());
  signature.auxiliary = states.size();
  return signature;
}

std::map<std::uint32_t, std::shared_ptr<ops::Operator>> Graph::instantiate() const {
  std::map<std::uint32_t, std::shared_ptr<ops::Operator>> instances;
  for (std::uint32_t i = 0; i < nodes().size(); ++i) {
    if (!nodes()[i].is_custom()) continue;
    instances[i] = graph::try_create(nodes()[i]);
    if (!instances[i]) throw NotFoundError(graph::unregistered_text(i, nodes()[i]));
  }
  return instances;
}

}  // namespace mstore
