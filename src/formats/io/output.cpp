#include "formats/io/output.hpp"

#include <algorithm>
#include <unordered_set>

#include "base/report.hpp"
#include "base/text.hpp"
#include "formats/folder/layout.hpp"
#include "formats/io/json.hpp"
#include "formats/numpy/odd_arrays.hpp"
#include "tree/names.hpp"
#include "tree/records.hpp"
#include "tree/subtree.hpp"

namespace mstore {
namespace {

struct Losses {
  std::vector<std::string> values;
  std::vector<std::string> composites;
  /// A module's tensors that its state dict lacks, such as buffers that are not persistent.
  std::unordered_set<const Value*> unsaved;
  bool nested = false;
};

/// Other tools load it strictly, so only its state dict is written.
bool is_module_with_state(const Dict& dict) {
  const std::optional<RecordView> record = view_record(dict);
  return record && record->form == Record::Form::module && !record->members.empty();
}

/// What `for_each_leaf` does not show: composites, empty containers and nesting itself.
void find_losses(const Value& value, const std::string& name, bool root, Losses& losses) {
  const std::vector<Value>* items = items_of(value);
  const auto* dict = value.get_if<Dict>();
  const std::string prefix = root ? "" : name + "/";
  if (value.get_if<Composite>() != nullptr) {
    losses.composites.push_back(name);
  } else if (items != nullptr) {
    losses.nested = true;
    if (items->empty()) losses.values.push_back(name);
    for (std::size_t i = 0; i < items->size(); ++i) find_losses((*items)[i], cat(prefix, i), false, losses);
  } else if (dict != nullptr) {
    if (const std::string* type = record_type(*dict)) {
      losses.values.push_back(root ? *type : name);
    } else {
      if (dict->members.empty() && !root) losses.values.push_back(name);
      if (dict->state_metadata) losses.values.push_back(prefix + "_metadata");
    }
    const bool is_module = is_module_with_state(*dict);
    for (const Member& member : dict->members) {
      if (is_module && member.key == Key("@args")) {
        for_each_leaf(member.value,
                      [&](const std::string& /*name*/, const Value& leaf) { losses.unsaved.insert(&leaf); });
        continue;
      }
      losses.nested |= !root || std::holds_alternative<std::int64_t>(member.key);
      find_losses(member.value, prefix + key_text(member.key), false, losses);
    }
  } else if (value.get_if<TensorView>() == nullptr) {
    losses.values.push_back(name);
  }
}

}  // namespace

void OutputFile::expect(std::uint64_t bytes) {
  expected_ = size() + bytes;
  out_.expect(bytes);
}

void OutputFile::write(std::string_view bytes) {
  out_.append(bytes_of(bytes));
}

void OutputFile::write(const TensorView& tensor) {
  constexpr std::uint64_t step = 1 << 20;
  for (std::uint64_t offset = 0; offset < tensor.nbytes(); offset += step) {
    const std::size_t length = std::min(step, tensor.nbytes() - offset);
    if (tensor.contiguous() && !tensor.reader()) {
      out_.append({tensor.data() + offset, length});
    } else {
      scratch_.resize(length);
      tensor.read(offset, scratch_);
      out_.append(scratch_);
    }
    report_progress({"exporting", size(), expected_});
  }
}

void OutputFile::finish() {
  out_.finish();
  staged_.sync();
  finished_ = true;
}

void OutputFile::publish() {
  if (!finished_) finish();
  staged_.publish();
  staged_.file_system().sync_directory(os::parent_of(staged_.destination()));
}

std::vector<NamedTensor> flatten_for(std::string_view format, const Value& tree) {
  std::vector<NamedTensor> tensors;
  std::unordered_set<std::string> names;
  std::vector<std::string> unsaved;
  Losses losses;
  find_losses(tree, "", true, losses);
  for_each_leaf(tree, [&](const std::string& name, const Value& leaf) {
    const auto* tensor = leaf.get_if<TensorView>();
    if (tensor == nullptr) return;
    if (losses.unsaved.contains(&leaf)) return unsaved.push_back(name);
    if (!names.insert(name).second) {
      throw UnsupportedError(cat("two tensors have the flat name ", quote(name), ", which ", format,
                                 " cannot tell apart; rename one, or export to .mstore"));
    }
    tensors.push_back({name, *tensor});
  });
  warn_dropped(format, "values that are not tensors", losses.values);
  warn_dropped(format, "the kind and attributes of the composites", losses.composites);
  if (!unsaved.empty()) {
    report_warning(cat("a module is written as its state dict, which lacks ", quote_some(unsaved),
                       "; a .mstore file keeps those too"));
  }
  if (losses.nested) {
    const std::string part = likeliest_state_dict(tree);
    report_warning(
        cat(format, " has no nesting, so tensors are written under their flat names",
            part.empty() ? ""
                         : cat(", as in ", quote(part + "/..."), "; for that part under its own names, give ",
                               "--subtree ", printable(part), " or subtree=", quote(part))));
  }
  return tensors;
}

std::vector<std::string> exported_keys(const Dict& metadata) {
  std::vector<std::string> keys;
  for (const Member& member : metadata.members) keys.push_back(key_text(member.key));
  std::erase(keys, FolderLayout::metadata_key);
  std::erase(keys, npy::string_types_key);
  return keys;
}

Dict metadata_as_text(std::string_view format, const Dict& metadata) {
  Dict strings;
  std::vector<std::string> converted;
  for (const Member& member : metadata.members) {
    const std::string key = key_text(member.key);
    if (key == FolderLayout::metadata_key || key == npy::string_types_key) continue;
    const bool is_string = member.value.get_if<std::string>() != nullptr;
    strings.append(key, is_string ? member.value : Value(to_json(member.value)));
    if (!is_string) converted.push_back(key);
  }
  if (!converted.empty())
    report_warning(
        cat(format, " metadata holds only strings; written as JSON text: ", quote_some(converted)));
  return strings;
}

void warn_dropped(std::string_view format, std::string_view what, const std::vector<std::string>& names) {
  if (!names.empty()) report_warning(cat(format, " cannot hold ", what, "; left out: ", quote_some(names)));
}

}  // namespace mstore
