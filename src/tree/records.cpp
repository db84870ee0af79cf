#include "tree/records.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <map>
#include <set>

#include "base/text.hpp"
#include "tensor/numbers.hpp"
#include "tree/names.hpp"

namespace mstore {
namespace {

using Pairs = std::vector<std::pair<Value, Value>>;

constexpr std::array<std::string_view, 4> form_names = {"object", "call", "name", "module"};
constexpr std::size_t longest_label = 100;

/// A head holds no tensor, so a part that has one is a member, under such a key.
bool is_part_key(const Key& key) {
  const auto* text = std::get_if<std::string>(&key);
  return text != nullptr && (*text == "@args" || *text == "@state" || *text == "@keys");
}

bool fits_in_head(const Value& value) {
  if (value.get_if<TensorView>() != nullptr || value.get_if<Composite>() != nullptr) return false;
  if (const std::vector<Value>* items = items_of(value)) return std::ranges::all_of(*items, fits_in_head);
  const auto* dict = value.get_if<Dict>();
  return dict == nullptr || std::ranges::all_of(dict->members, fits_in_head, &Member::value);
}

/// What the mark is set to, if the value starts as a head does.
const Value* mark_in(const Value* metadata) {
  const Dict* head = metadata != nullptr ? metadata->get_if<Dict>() : nullptr;
  if (head == nullptr || head->members.empty()) return nullptr;
  const auto* key = std::get_if<std::string>(&head->members[0].key);
  return key != nullptr && *key == record_mark ? &head->members[0].value : nullptr;
}

const Value* record_part(const Dict& dict, const std::string& name) {
  const Value* part = dict.state_metadata->as<Dict>().find(name);
  return part != nullptr ? part : dict.find("@" + name);
}

std::string_view word_in_head(const Dict& dict, const std::string& name) {
  const Value* word = dict.state_metadata->as<Dict>().find(name);
  return word != nullptr && word->get_if<std::string>() != nullptr ? word->as<std::string>()
                                                                   : std::string_view();
}

std::optional<Key> plain_key(const Value& key) {
  if (const auto* text = key.get_if<std::string>()) return *text;
  if (const auto* number = key.get_if<std::int64_t>()) return *number;
  return {};
}

std::string label_of_items(const std::vector<Value>& items) {
  std::string label;
  for (std::size_t i = 0; i < items.size() && label.size() <= longest_label; ++i)
    label += cat(i > 0 ? ", " : "", key_label(items[i]));
  return cat("(", label, ")");
}

/// Adds each value under its key or else under a label, and returns the keys that the labels stand for.
Dict add_pairs(Dict& dict, Pairs pairs) {
  std::set<std::string> taken = {"@args", "@state", "@keys"};
  for (const auto& pair : pairs) {
    if (const std::optional<Key> key = plain_key(pair.first)) taken.insert(key_text(*key));
  }
  Dict keys;
  for (auto& [key, value] : pairs) {
    if (std::optional<Key> plain = plain_key(key); plain && !is_part_key(*plain)) {
      dict.append(std::move(*plain), std::move(value));
      continue;
    }
    std::string label = key_label(key);
    if (label.size() > longest_label) label = key.type_name();
    while (!taken.insert(label).second) label += cat("#", dict.members.size());
    dict.append(label, std::move(value));
    keys.append(std::move(label), std::move(key));
  }
  return keys;
}

bool can_be_members(const Value& state) {
  const auto* dict = state.get_if<Dict>();
  return dict != nullptr && !dict->ordered && !dict->state_metadata &&
         std::ranges::none_of(dict->members, is_part_key, &Member::key);
}

class RecordFinder {
 public:
  RecordFinder(RecordSearch search, const std::function<void(const std::string&, const Dict&)>& visit)
      : search_(search), visit_(visit) {}

  void find(const Value& value, bool root = false) {
    if (const std::vector<Value>* items = items_of(value)) {
      for (std::size_t i = 0; i < items->size(); ++i) find_under(cat(i), (*items)[i], root);
    } else if (const auto* composite = value.get_if<Composite>()) {
      if (search_ == RecordSearch::members_and_heads) find_among(composite->attrs, "@", root);
    } else if (const auto* dict = value.get_if<Dict>()) {
      const bool is_record = record_type(*dict) != nullptr;
      if (is_record) visit_(name_, *dict);
      if (search_ == RecordSearch::members_and_heads && dict->state_metadata) {
        is_record ? find_among(dict->state_metadata->as<Dict>(), "@", root)
                  : find_under("_metadata", *dict->state_metadata, root);
      }
      find_among(*dict, "", root);
    }
  }

 private:
  void find_among(const Dict& dict, std::string_view prefix, bool root) {
    for (const Member& member : dict.members)
      find_under(cat(prefix, key_text(member.key)), member.value, root);
  }

  void find_under(std::string_view key, const Value& value, bool root) {
    const std::size_t length = name_.size();
    name_.append(root ? "" : "/").append(key);
    find(value);
    name_.resize(length);
  }

  RecordSearch search_;
  const std::function<void(const std::string&, const Dict&)>& visit_;
  std::string name_;
};

}  // namespace

std::string_view form_name(Record::Form form) {
  return form_names.at(static_cast<std::size_t>(form));
}

std::optional<Record::Form> form_named(std::string_view name) {
  const auto* found = std::ranges::find(form_names, name);
  if (found == form_names.end()) return {};
  return static_cast<Record::Form>(found - form_names.begin());
}

const std::string* record_type(const Dict& dict) {
  const Value* mark = mark_in(dict.state_metadata.get());
  return mark != nullptr ? mark->get_if<std::string>() : nullptr;
}

bool is_dict_record(const Dict& dict) {
  const std::string* type = record_type(dict);
  return type != nullptr && word_in_head(dict, "form") == "call" &&
         (*type == "builtins.dict" || *type == "collections.OrderedDict" || *type == "collections.Counter" ||
          *type == "collections.defaultdict");
}

bool is_keyed_plainly(const Dict& dict) {
  return record_type(dict) == nullptr || (is_dict_record(dict) && record_part(dict, "keys") == nullptr);
}

Dict record_value(Record record) {
  if (!record.items.empty() && !record.pairs.empty())
    throw ArgumentError(cat("the record ", quote(record.type), " has both items and pairs; give it one"));
  Dict head{{std::string(record_mark), std::move(record.type)},
            {"form", std::string(form_name(record.form))}};
  Dict dict;
  dict.ordered = true;
  Dict keys;
  if (!record.items.empty()) {
    head.append("members", "items");
    for (Value& item : record.items) dict.append(std::ssize(dict.members), std::move(item));
  } else if (!record.pairs.empty()) {
    head.append("members", "pairs");
    keys = add_pairs(dict, std::move(record.pairs));
  } else if (can_be_members(record.state)) {
    head.append("members", "state");
    dict.members = std::move(record.state.as<Dict>().members);
    record.state = {};
  }
  const auto add_part = [&](const std::string& name, Value part) {
    fits_in_head(part) ? head.append(name, std::move(part)) : dict.append("@" + name, std::move(part));
  };
  if (!record.args.empty()) add_part("args", Tuple{std::move(record.args)});
  if (!record.state.is_none()) add_part("state", std::move(record.state));
  if (!keys.members.empty()) add_part("keys", std::move(keys));
  dict.state_metadata = std::make_shared<const Value>(std::move(head));
  return dict;
}

std::optional<RecordView> view_record(const Dict& dict) {
  const std::string* type = record_type(dict);
  if (type == nullptr) return {};
  RecordView view{.type = *type,
                  .form = form_named(word_in_head(dict, "form")).value_or(Record::Form::object),
                  .state = record_part(dict, "state")};
  if (const Value* args = record_part(dict, "args"))
    view.args = items_of(*args) != nullptr ? std::span(*items_of(*args)) : std::span(args, 1);
  if (word_in_head(dict, "members") == "items") view.members_are = RecordView::Members::items;
  if (word_in_head(dict, "members") == "state") view.members_are = RecordView::Members::state;
  std::map<Key, const Value*> labelled;
  if (const Value* keys = record_part(dict, "keys"); keys != nullptr && keys->get_if<Dict>() != nullptr) {
    for (const Member& key : keys->as<Dict>().members) labelled.emplace(key.key, &key.value);
  }
  for (const Member& member : dict.members) {
    if (is_part_key(member.key)) continue;
    view.members.push_back(&member);
    // Each once, or a damaged tree could repeat a large key without end.
    const auto key = labelled.extract(member.key);
    view.keys.push_back(key ? key.mapped() : nullptr);
  }
  return view;
}

std::optional<Record> as_record(const Dict& dict) {
  const std::optional<RecordView> view = view_record(dict);
  if (!view) return {};
  Record record{std::string(view->type), {view->args.begin(), view->args.end()}, {}, view->form};
  if (view->state != nullptr) record.state = *view->state;
  if (view->members_are == RecordView::Members::state) record.state = Dict();
  for (std::size_t i = 0; i < view->members.size(); ++i) {
    const Member& member = *view->members[i];
    if (view->members_are == RecordView::Members::state) {
      record.state.as<Dict>().members.push_back(member);
    } else if (view->members_are == RecordView::Members::items) {
      record.items.push_back(member.value);
    } else {
      const auto own = [](const auto& key) { return Value(key); };
      record.pairs.emplace_back(view->keys[i] != nullptr ? *view->keys[i] : std::visit(own, member.key),
                                member.value);
    }
  }
  return record;
}

std::optional<Record> as_record(const Value& value) {
  const auto* dict = value.get_if<Dict>();
  return dict != nullptr ? as_record(*dict) : std::nullopt;
}

std::string key_label(const Value& key) {
  if (const std::optional<Key> plain = plain_key(key)) return key_text(*plain);
  if (const auto* flag = key.get_if<bool>()) return *flag ? "True" : "False";
  if (const auto* scalar = key.get_if<Scalar>()) return key_label(plain_number(*scalar));
  if (const auto* real = key.get_if<double>()) {
    std::array<char, 32> digits{};
    return {digits.data(), std::to_chars(digits.begin(), digits.end(), *real).ptr};
  }
  if (const std::vector<Value>* items = items_of(key)) return label_of_items(*items);
  const auto* dict = key.get_if<Dict>();
  if (dict == nullptr || record_type(*dict) == nullptr) return std::string(key.type_name());
  const Value* args = record_part(*dict, "args");
  return *record_type(*dict) + (args != nullptr ? key_label(*args) : "");
}

Dict dict_of(Pairs pairs, bool ordered, std::optional<Value> metadata) {
  const auto is_plain = [](const auto& pair) {
    return pair.first.template get_if<std::string>() != nullptr ||
           pair.first.template get_if<std::int64_t>() != nullptr;
  };
  if (!std::ranges::all_of(pairs, is_plain)) {
    return record_value({.type = ordered ? "collections.OrderedDict" : "builtins.dict",
                         .state = metadata ? Value(Dict{{"_metadata", std::move(*metadata)}}) : Value(),
                         .form = Record::Form::call,
                         .pairs = std::move(pairs)});
  }
  Dict dict;
  dict.ordered = ordered;
  dict.members.reserve(pairs.size());
  for (auto& [key, value] : pairs) {
    auto* text = key.get_if<std::string>();
    dict.append(text != nullptr ? Key(std::move(*text)) : Key(key.as<std::int64_t>()), std::move(value));
  }
  if (metadata) set_state_metadata(dict, std::move(*metadata));
  return dict;
}

void set_state_metadata(Dict& dict, Value metadata) {
  if (mark_in(&metadata) != nullptr) metadata = Dict{{std::string(record_mark), Tuple{{metadata}}}};
  dict.state_metadata = std::make_shared<const Value>(std::move(metadata));
}

const Value* state_metadata_of(const Dict& dict) {
  const Value* mark = mark_in(dict.state_metadata.get());
  const Tuple* wrapped = mark != nullptr ? mark->get_if<Tuple>() : nullptr;
  return wrapped != nullptr && wrapped->items.size() == 1 ? wrapped->items.data() : dict.state_metadata.get();
}

void for_each_record(const Value& tree, RecordSearch search,
                     const std::function<void(const std::string&, const Dict&)>& visit) {
  RecordFinder(search, visit).find(tree, true);
}

}  // namespace mstore
