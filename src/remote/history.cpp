#include "remote/history.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "remote/tables.hpp"

namespace mstore::remote {
namespace {

struct CommitRecord {
  std::uint64_t number;
  Digest id;
  std::int64_t created;
  std::uint64_t bytes_added;
  ModelRecord model;
};

/// Far above any real history, and leaves a store that pulls it room to go on counting.
constexpr std::uint64_t highest_number = std::uint64_t{1} << 53;

}  // namespace

RemoteHistory RemoteHistory::empty(const std::string& name, const std::string& location) {
  return {History::in_memory(name, location, 0, {}, {})};
}

RemoteHistory RemoteHistory::decode(const Object& object, const std::string& name,
                                    const std::string& location) {
  const auto& table = table_of<fb::RemoteHistory>(object);
  const auto require = [&](bool sound, const char* cause) {
    if (!sound) throw_damaged_object(object.origin(), cause);
  };
  require(table.name()->str() == name, "it is the history of another name");
  require(table.counter() <= highest_number, "its counter is out of range");

  std::vector<Commit> commits;
  std::unordered_map<Digest, ModelRecord> models;
  for (const CommitRecord& record : span_of<CommitRecord>(table.commits(), object.origin())) {
    require(record.number > (commits.empty() ? 0 : commits.back().number) && record.number <= table.counter(),
            "its versions are out of order");
    require(models.try_emplace(record.id, record.model).first->second.seal == record.model.seal,
            "it gives two models one id");
    commits.push_back({record.number, record.id, record.created, record.bytes_added});
  }
  std::map<std::string, std::uint64_t> tags;
  // Strings may overlap in a FlatBuffer, and copies of them would not.
  std::uint64_t text = 0;
  for (flatbuffers::uoffset_t i = 0; table.tags() != nullptr && i < table.tags()->size(); ++i) {
    const fb::Tag& tag = *table.tags()->Get(i);
    require((text += tag.name()->size()) <= object.bytes().size() && is_tag(tag.name()->str()) &&
                std::ranges::binary_search(commits, tag.number(), {}, &Commit::number) &&
                tags.emplace(tag.name()->str(), tag.number()).second,
            "one of its tags is malformed");
  }
  return {History::in_memory(name, location, table.counter(), std::move(commits), std::move(tags)),
          std::move(models)};
}

Object RemoteHistory::encode() {
  std::vector<CommitRecord> records;
  for (const Commit& commit : versions.commits())
    records.push_back({commit.number, commit.id, commit.created, commit.bytes_added, models.at(commit.id)});
  flatbuffers::FlatBufferBuilder out(records.size() * sizeof(CommitRecord) + 1024);
  std::vector<flatbuffers::Offset<fb::Tag>> tags;
  for (const auto& [tag, number] : versions.tags())
    tags.push_back(fb::CreateTag(out, out.CreateString(tag), number));
  const auto tag_vector = out.CreateVector(tags);
  const auto commit_vector = write_structs<fb::RemoteCommit>(out, records);
  out.Finish(fb::CreateRemoteHistory(out, out.CreateString(versions.name()), versions.counter(),
                                     commit_vector, tag_vector));
  return Object::wrap(Kind::history, out);
}

ParsedRef RemoteHistory::unsealed(const ParsedRef& ref) {
  if (ref.kind != ParsedRef::Kind::seal) return ref;
  const std::vector<Commit>& commits = versions.commits();
  const auto found = std::find_if(commits.rbegin(), commits.rend(), [&](const Commit& commit) {
    return models.at(commit.id).seal == ref.seal;
  });
  if (found == commits.rend()) versions.throw_no_such_seal(ref.seal);
  return {ref.name, ParsedRef::Kind::number, found->number, cat("v", found->number)};
}

}  // namespace mstore::remote
