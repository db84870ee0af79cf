#include "api/part.hpp"

#include "api/sources.hpp"
#include "base/report.hpp"
#include "base/text.hpp"
#include "formats/folder/narrowing.hpp"
#include "formats/foreign_source.hpp"
#include "tree/edit.hpp"
#include "tree/names.hpp"
#include "tree/subtree.hpp"

namespace mstore {
namespace {

/// Keeps the file's model open.
class FileOfWhole final : public ByteReader {
 public:
  FileOfWhole(std::shared_ptr<Source> source, const std::string& name)
      : source_(std::move(source)), data_(source_->data(source_->description().find_file(name).storage())) {}
  void read(std::uint64_t offset, std::span<std::byte> out) const override { data_.read(offset, out); }

 private:
  std::shared_ptr<Source> source_;
  StorageData data_;
};

}  // namespace

Globs globs_within(const Model& model, const std::string& subtree, const Globs& select) {
  return Subtree(ModelAccess::source(model)->description(), subtree).widen(select);
}

Model part_of(const Model& whole, const std::string& subtree, const Dict& metadata) {
  if (subtree.empty() && metadata.members.empty()) return whole;
  const std::shared_ptr<Source>& source = ModelAccess::source(whole);
  const Description& description = source->description();
  const Subtree part(description, subtree);
  // The part gets hashes of its own, which would hide any damage. A remote checks all that it fetches.
  if (source->digests() && !source->is_remote()) require_sound(whole, part.widen({}));

  Contents contents{whole.format(), tree_to_write(whole, subtree), {whole.metadata(), {}}};
  const Value& tree = contents.tree;
  if (!subtree.empty() && tree.get_if<TensorView>() == nullptr && items_of(tree) == nullptr &&
      members_of(tree) == nullptr) {
    throw ArgumentError(cat("the subtree ", quote(subtree), " of ", description.subject(), " is a single ",
                            tree.type_name(), ", and no model; name a part that holds tensors"));
  }
  for (const auto& [name, former] :
       narrow_folder(part.name(), contents.attachments.metadata, whole.file_names()))
    contents.unread_files[name] = {whole.file_size(former), nullptr,
                                   std::make_shared<FileOfWhole>(source, former)};
  set_members(contents.attachments.metadata, metadata);
  if (subtree.empty()) {
    contents.attachments.graph = whole.graph();
  } else if (!description.graph.empty()) {
    report_warning(cat("the graph goes by the whole model's names, so it is left out of ", quote(subtree)));
  }
  return ModelAccess::make(
      make_foreign_source(Inputs(), std::move(contents), description.origin, Mode::readonly));
}

}  // namespace mstore
