#include "remote/root.hpp"

#include "base/text.hpp"
#include "remote/tables.hpp"
#include "store/ref_syntax.hpp"

namespace mstore::remote {

Root Root::decode(const Object& object) {
  const auto& table = table_of<fb::Root>(object);
  Root root{.identity = load_unaligned<Digest>(table.identity()),
            .counter = table.counter(),
            .tokens = copy_of<std::uint64_t>(table.tokens(), object),
            .collections = table.collections(),
            .floor = table.floor(),
            .probed = copy_of<std::uint64_t>(table.probed(), object),
            .indexes = copy_of<Reference>(table.indexes(), object),
            .retired = copy_of<Retired>(table.retired(), object),
            .writer_version = table.writer_version()};
  // Strings may overlap in a FlatBuffer, and copies of them would not.
  std::uint64_t text = 0;
  for (flatbuffers::uoffset_t i = 0; table.names() != nullptr && i < table.names()->size(); ++i) {
    const fb::Name& entry = *table.names()->Get(i);
    const std::string name = entry.name()->str();
    if ((text += name.size()) > object.bytes().size() || !is_name(name) ||
        !root.names
             .try_emplace(name,
                          Name{load_unaligned<Reference>(entry.history()), entry.versions(), entry.counter()})
             .second)
      throw_damaged_object(object.origin(), cat("it lists the name ", quote(name)));
  }
  return root;
}

Object Root::encode() const {
  flatbuffers::FlatBufferBuilder out;
  std::vector<flatbuffers::Offset<fb::Name>> entries;
  for (const auto& [name, entry] : names) {
    const auto* history = reinterpret_cast<const fb::Reference*>(&entry.history);
    entries.push_back(fb::CreateName(out, out.CreateString(name), history, entry.versions, entry.counter));
  }
  const auto name_vector = out.CreateVector(entries);
  const auto token_vector = write_vector<std::uint64_t>(out, tokens);
  const auto probed_vector = write_vector<std::uint64_t>(out, probed);
  const auto index_vector = write_structs<fb::Reference>(out, indexes);
  const auto retired_vector = write_structs<fb::Retired>(out, retired);
  const fb::Digest id = to_schema(identity);
  out.Finish(fb::CreateRoot(out, &id, counter, token_vector, collections, floor, probed_vector, name_vector,
                            index_vector, retired_vector, writer_version));
  if (out.GetSize() >= most_bytes - 1024)
    throw UnsupportedError(cat("a remote's root holds at most ", most_bytes, " bytes; use another remote"));
  return Object::wrap(Kind::root, out);
}

std::vector<std::string> Root::live_names() const {
  std::vector<std::string> live;
  for (const auto& [name, entry] : names) {
    if (entry.versions > 0) live.push_back(name);
  }
  return live;
}

}  // namespace mstore::remote
