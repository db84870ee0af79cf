#include <algorithm>
#include <set>

#include "formats/torch/rebuilder.hpp"
#include "mstore/limits.hpp"

// A whole module, pickled or in TorchScript, as a record whose state is its state dict.
namespace mstore::torch {
namespace {

bool is_name(const PickleNode& node) {
  return (node.kind == PickleNode::Kind::text || node.kind == PickleNode::Kind::text_or_bytes) &&
         node.text.size() < limits::name_bytes && is_utf8(std::string(node.text));
}

bool is_mapping(const PickleNode& node) {
  return node.kind == PickleNode::Kind::dict || is_call(node, "collections.OrderedDict");
}

/// Every module has a dozen empty dicts for its hooks.
bool is_unused_hook(std::string_view name, const PickleNode& value) {
  return name.starts_with('_') && name.find("hook") != std::string_view::npos && value.items.empty() &&
         (value.kind == PickleNode::Kind::none || is_mapping(value));
}

const PickleNode* name_node(std::string_view name) {
  return new PickleNode{.kind = PickleNode::Kind::text, .text = name};
}

/// Their `state_dict` unpacks weights that the pickle has only in packed objects.
bool is_quantized_layer(std::string_view type) {
  return (type.starts_with("torch.ao.nn.") || type.starts_with("torch.nn.")) &&
         type.find(".quantized.") != std::string_view::npos;
}

/// Whether one of a module's hooks for `state_dict` may give other names than `add_module` does.
bool may_rename(const PickleNode& hook) {
  constexpr std::string_view unwrapping = "_post_state_dict_hook";
  constexpr std::string_view wrapper =
      "torch.distributed.algorithms._checkpoint.checkpoint_wrapper.ActivationWrapper";
  // Before protocol 4, a class's function is pickled as a call of getattr.
  if (is_call(hook, "builtins.getattr") && argument_count(hook) == 2)
    return argument(hook, 0).text != wrapper || argument(hook, 1).text != unwrapping;
  return hook.text != cat(wrapper, ".", unwrapping) &&
         hook.text != "torch.nn.utils.spectral_norm.SpectralNormStateDictHook";
}

}  // namespace

std::optional<Rebuilder::ModuleMembers> Rebuilder::module_members(const PickleNode& call) {
  if (call.kind != Kind::call) return {};
  if (script_ != nullptr) return script_members(call);
  if (call.text == "torch._dynamo.eval_frame.OptimizedModule" && call.state == nullptr &&
      argument_count(call) == 2) {
    static const PickleNode* const original = name_node("_orig_mod");
    static const PickleNode* const context = name_node("dynamo_ctx");
    return ModuleMembers{.modules = {{original, &argument(call, 0)}},
                         .attributes = {{context, &argument(call, 1)}}};
  }
  if (is_quantized_layer(call.text))
    shortfall_.changes.insert(
        "quantised layers with their weights packed, and not under their state_dict names");
  const bool traced = call.text == "torch.fx.graph_module.reduce_graph_module" && argument_count(call) > 0;
  const PickleNode* state = traced ? &argument(call, 0) : call.state;
  if (state == nullptr || state->kind != Kind::dict) return {};

  std::map<std::string_view, const PickleNode*> groups = {
      {"_parameters", nullptr}, {"_buffers", nullptr}, {"_modules", nullptr}};
  std::set<std::string_view> transient;
  ModuleMembers members;
  for (const auto& [key, value] : entries_of(*state)) {
    if (!is_name(*key)) return {};
    if (groups.contains(key->text) && is_mapping(*value)) {
      groups[key->text] = value;
    } else if (key->text == "_non_persistent_buffers_set") {
      const bool listed = is_call(*value, "builtins.set") && argument_count(*value) > 0;
      const PickleNode& names = listed ? argument(*value, 0) : *value;
      for (const PickleNode* name : names.items) {
        spend(1 + name->text.size() / bytes_per_value);
        transient.insert(name->text);
      }
    } else if (!is_unused_hook(key->text, *value)) {
      members.attributes.emplace_back(key, value);
      if (key->text == "_state_dict_hooks" && is_mapping(*value)) {
        for (const auto& [id, hook] : entries_of(*value)) members.hooks.push_back(hook);
      }
    }
  }
  for (const std::string_view group : {"_parameters", "_buffers", "_modules"}) {
    if (groups[group] == nullptr) return {};
    for (const auto& [key, value] : entries_of(*groups[group])) {
      if (!is_name(*key)) return {};
      const bool unsaved =
          value->kind == Kind::none || (group == "_buffers" && transient.contains(key->text));
      (unsaved               ? members.attributes
       : group == "_modules" ? members.modules
                             : members.tensors)
          .emplace_back(key, value);
    }
  }
  return members;
}

std::optional<Rebuilder::ModuleMembers> Rebuilder::script_members(const PickleNode& call) {
  const ScriptModule* declared = script_->find(call.text);
  if (declared == nullptr || call.state == nullptr || call.state->kind != Kind::dict) return {};
  ModuleMembers members;
  NodePairs buffers;
  for (const auto& entry : entries_of(*call.state)) {
    const auto& [key, value] = entry;
    if (!is_name(*key)) return {};
    const bool is_object = value->kind == Kind::call;
    const bool is_tensor = is_object && value->text.starts_with("torch._utils._rebuild_");
    if (is_tensor && declared->parameters.contains(key->text)) {
      members.tensors.push_back(entry);
    } else if (is_tensor && (!declared->buffers || declared->buffers->contains(key->text))) {
      buffers.push_back(entry);
    } else if (is_object && script_->find(value->text) != nullptr) {
      members.modules.push_back(entry);
    } else if (!is_unused_hook(key->text, *value)) {
      members.attributes.push_back(entry);
    }
  }
  members.tensors.insert(members.tensors.end(), buffers.begin(), buffers.end());
  return members;
}

void Rebuilder::add_module(const ModuleMembers& members, const std::string& prefix,
                           const std::string& saved_prefix, ModuleParts& parts) {
  const auto name_of = [&](const PickleNode& key) {
    spend((prefix.size() + key.text.size()) / bytes_per_value);
    return cat(prefix, key.text);
  };
  if (std::ranges::any_of(members.hooks, [](const PickleNode* hook) { return may_rename(*hook); }))
    shortfall_.changes.insert("modules without running their state_dict hooks, so names may differ");
  for (const auto& [key, tensor] : members.tensors)
    parts.state_dict.append(saved_prefix + name_of(*key).substr(prefix.size()), build(*tensor));
  for (const auto& [key, value] : members.attributes) {
    // A recurrent layer lists its parameters a second time.
    if (key->text != "_flat_weights") parts.attributes.append(name_of(*key), build(*value));
  }
  for (const auto& [key, child] : members.modules) {
    const std::string name = name_of(*key);
    const bool only_referred_to = is_open(*child) || is_repeated_too_often(*child);
    const std::optional<ModuleMembers> inner = only_referred_to ? std::nullopt : module_members(*child);
    parts.attributes.append(name, inner ? name_record(child->text) : build(*child));
    if (!inner) continue;
    enter(*child);
    // The hook of a wrapper for activation checkpointing takes this name out.
    const bool is_hidden = key->text == "_checkpoint_wrapped_module" && !members.hooks.empty();
    add_module(*inner, name + ".", is_hidden ? saved_prefix : cat(saved_prefix, key->text, "."), parts);
    leave();
  }
}

Rebuilder::Made Rebuilder::module(const PickleNode& call) {
  const std::optional<ModuleMembers> members = module_members(call);
  if (!members) return {};
  ModuleParts parts;
  add_module(*members, "", "", parts);
  Record made{
      .type = std::string(call.text), .state = std::move(parts.state_dict), .form = Record::Form::module};
  made.args.emplace_back(std::move(parts.attributes));
  return record(std::move(made));
}

}  // namespace mstore::torch
