#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "mstore/model.hpp"
#include "os/block_writer.hpp"
#include "os/context.hpp"
#include "os/staged_file.hpp"

namespace mstore {

/// A foreign file being written. It appears whole, or not at all.
class OutputFile {
 public:
  explicit OutputFile(const std::string& path)
      : staged_(os::StagedFile::beside(Context::begin().file_system(), path)), out_(staged_, true) {}

  std::uint64_t size() const { return out_.size(); }
  /// For the progress report, and to allocate ahead.
  void expect(std::uint64_t bytes);
  void write(std::string_view bytes);
  /// In C order, through a bounded buffer.
  void write(const TensorView& tensor);
  template <typename T>
  void write_number(T value) {
    write({reinterpret_cast<const char*>(&value), sizeof value});
  }
  void pad_to(std::uint64_t alignment) { out_.pad_to(alignment); }
  /// Ends the writing and syncs, for files that should appear together. `publish` does this if need be.
  void finish();
  void publish();

 private:
  os::StagedFile staged_;
  os::BlockWriter out_;
  std::vector<std::byte> scratch_;
  std::uint64_t expected_ = 0;
  bool finished_ = false;
};

struct NamedTensor {
  std::string name;
  TensorView tensor;
};

/// The tensors of a tree under their flat names, for a format with no nesting. Warns of what that loses.
std::vector<NamedTensor> flatten_for(std::string_view format, const Value& tree);

/// The keys of the metadata, less those that only steer an export.
std::vector<std::string> exported_keys(const Dict& metadata);

/// Those keys with their values, for a format that has only strings. Others become JSON, with a warning.
Dict metadata_as_text(std::string_view format, const Dict& metadata);

/// Warns that `format` has no place for `what`, if there are any.
void warn_dropped(std::string_view format, std::string_view what, const std::vector<std::string>& names);

}  // namespace mstore
