#pragma once

#include <algorithm>
#include <chrono>
#include <cmath>
#include <functional>
#include <string>
#include <vector>

#include "base/text.hpp"
#include "mstore/mstore.hpp"
#include "packed_graph.hpp"
#include "tree/names.hpp"
#include "tree/records.hpp"

namespace mstore::facade {

/// Reads the options that a script passed, naming any that has the wrong type.
class Options {
 public:
  /// The only way to an `Options`. Returns what `take` makes of them, and refuses any that it did not ask
  /// for, even one that is None. So `take` only reads, and the call's work comes afterwards.
  template <typename Take>
  static auto read(const Value& options, const Take& take) {
    const Options given(options);
    auto taken = std::invoke(take, given);
    given.refuse_unread();
    return taken;
  }

  template <typename T>
  static const T& typed(const Value& value, std::string_view name, std::string_view expected) {
    if (const Dict* dict = value.get_if<Dict>(); dict != nullptr && !is_keyed_plainly(*dict)) {
      throw UnsupportedError(cat(quote(name), " must be ", expected, ", not ",
                                 is_dict_record(*dict) ? "one with keys other than text and whole numbers"
                                                       : quote(*record_type(*dict))));
    }
    if (const T* held = value.get_if<T>()) return *held;
    throw ArgumentError(cat(quote(name), " must be ", expected, ", not ", value.type_name()));
  }

  /// One string stands for a list of one. Perl may hand over a name as a number.
  static std::vector<std::string> strings(const Value& value, std::string_view name) {
    if (value.is_none()) return {};
    const std::vector<Value>* items = items_of(value);
    if (items == nullptr) return {text(value, name)};
    std::vector<std::string> all;
    for (const Value& item : *items) all.push_back(text(item, name));
    return all;
  }

  static std::uint64_t natural(const Value& value, std::string_view name) {
    const std::int64_t number = typed<std::int64_t>(value, name, "a whole number");
    if (number < 0) throw ArgumentError(cat(quote(name), " must not be negative"));
    return static_cast<std::uint64_t>(number);
  }

  static Globs globs(const Value& value) {
    Globs all = strings(value, "select");
    if (all.empty() && !value.is_none())
      throw ArgumentError("'select' is empty; leave it out to take everything");
    return all;
  }

  const Value& operator[](const std::string& name) const {
    if (!was_read(name)) read_.push_back(name);
    const Value* found = options_.find(name);
    return found != nullptr ? *found : none_;
  }

  bool flag(const std::string& name, bool otherwise = false) const {
    return (*this)[name].is_none() ? otherwise : typed<bool>((*this)[name], name, "true or false");
  }
  std::optional<std::string> string(const std::string& name) const {
    return (*this)[name].is_none() ? std::nullopt : std::optional(text((*this)[name], name));
  }
  std::optional<std::uint64_t> count(const std::string& name) const {
    return (*this)[name].is_none() ? std::nullopt : std::optional(natural((*this)[name], name));
  }
  /// From seconds. Beyond thirty years or so, all are the same.
  std::optional<std::chrono::milliseconds> duration(const std::string& name) const {
    const Value& given = (*this)[name];
    if (given.is_none()) return {};
    const auto* whole = given.get_if<std::int64_t>();
    const double seconds =
        whole != nullptr ? static_cast<double>(*whole) : typed<double>(given, name, "seconds");
    if (!(seconds >= 0)) throw ArgumentError(cat(quote(name), " must not be negative"));
    return std::chrono::milliseconds(std::llround(std::min(seconds, 1e9) * 1000));
  }
  /// Empty if the path is to decide.
  std::string format() const { return string("format").value_or(""); }
  Globs select() const { return globs((*this)["select"]); }

  OpenOptions for_opening() const {
    const std::string mode = string("mode").value_or("private");
    if (mode != "private" && mode != "readonly" && mode != "copy") {
      throw ArgumentError(cat("there is no mode ", quote(mode), "; choose 'private', 'readonly' or 'copy'"));
    }
    return {mode == "private" ? Mode::private_
            : mode == "copy"  ? Mode::copy
                              : Mode::readonly,
            flag("verify")};
  }

  std::string subtree() const { return string("subtree").value_or(""); }

  struct Loading {
    OpenOptions opening;
    Globs select;
    std::string subtree;
    std::optional<DType> dtype;

    Value finish(Value tree) const { return dtype ? cast(std::move(tree), *dtype) : std::move(tree); }
  };
  Loading for_loading() const { return {for_opening(), select(), subtree(), dtype()}; }

  std::optional<DType> dtype() const {
    const std::optional<std::string> name = string("dtype");
    if (!name) return {};
    const std::optional<DType> named = dtype_named(*name);
    if (!named)
      throw ArgumentError(
          cat("there is no dtype ", quote(*name), "; choose float16, bfloat16, float32 or float64"));
    // Refused before a model is fetched for it.
    cast(Value(), *named);
    return named;
  }

  ImportOptions for_taking() const { return {strings((*this)["exclude"], "exclude"), subtree(), {}}; }

  Expect expect() const {
    const Value& given = (*this)["expect"];
    if (given.is_none()) return {};
    if (given == Value(false)) return Expect::absent();
    typed<Dict>(given, "expect", "a Version, or false for a name or tag that must not exist");
    return version(given);
  }

  CommitOptions for_committing() const {
    return {strings((*this)["tags"], "tags"), expect(), flag("direct")};
  }

  Attachments attachments(const Value& metadata) const {
    Attachments all;
    if (!metadata.is_none()) all.metadata = typed<Dict>(metadata, "metadata", "a dict");
    if (!(*this)["graph"].is_none()) all.graph = unpack_graph((*this)["graph"]);
    if ((*this)["files"].is_none()) return all;
    for (const Member& file : typed<Dict>((*this)["files"], "files", "a dict of names to bytes").members) {
      all.files[key_text(file.key)] = typed<Bytes>(file.value, key_text(file.key), "the file's bytes");
    }
    return all;
  }

  static Version version(const Value& fields) {
    return {.name = text(fields["name"], "name"),
            .number = static_cast<std::uint64_t>(fields["number"].as<std::int64_t>()),
            .id = text(fields["id"], "id")};
  }

  static std::string text(const Value& value, std::string_view name) {
    if (const auto* number = value.get_if<std::int64_t>()) return cat(*number);
    return typed<std::string>(value, name, "text");
  }

 private:
  explicit Options(const Value& options) : options_(options.as<Dict>()) {}

  bool was_read(const std::string& name) const { return std::ranges::find(read_, name) != read_.end(); }

  void refuse_unread() const {
    for (const Member& member : options_.members) {
      if (const std::string name = key_text(member.key); !was_read(name))
        throw ArgumentError(cat("there is no option ", quote(name), "; choose from ", quote_some(read_)));
    }
  }

  const Dict& options_;
  Value none_;
  mutable std::vector<std::string> read_;
};

}  // namespace mstore::facade
