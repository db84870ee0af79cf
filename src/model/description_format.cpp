#include "model/description_format.hpp"

#include "base/text.hpp"
#include "mstore/limits.hpp"

namespace mstore {

void throw_damaged(const std::string& path, const std::string& cause) {
  throw CorruptError(cat(quote(path), " is damaged: ", cause, "; restore it from a copy"));
}

Description read_description(const fb::Model& model, std::uint64_t chunks, const std::string& origin) {
  Description description{{.tree = span_of<fb::Node>(model.tree(), origin),
                           .metadata = span_of<fb::Node>(model.metadata(), origin),
                           .entries = span_of<fb::Entry>(model.entries(), origin),
                           .sorted = span_of<std::uint32_t>(model.sorted(), origin),
                           .text = text_of(span_of<std::byte>(model.text(), origin)),
                           .origin = origin},
                          span_of<fb::Tensor>(model.tensors(), origin),
                          span_of<std::int64_t>(model.dims(), origin),
                          span_of<fb::Storage>(model.storages(), origin),
                          span_of<fb::File>(model.files(), origin),
                          chunks};
  if (const fb::Graph* graph = model.graph()) {
    description.graph = {span_of<fb::GraphScope>(graph->scopes(), origin),
                         span_of<fb::GraphAttr>(graph->attrs(), origin),
                         span_of<fb::GraphNode>(graph->nodes(), origin),
                         span_of<fb::GraphEntry>(graph->entries(), origin),
                         span_of<std::uint32_t>(graph->control_deps(), origin),
                         span_of<std::int64_t>(graph->integers(), origin),
                         span_of<std::uint32_t>(graph->strings(), origin),
                         text_of(span_of<std::byte>(graph->text(), origin))};
  }
  if (description.sorted.size() != description.entries.size() ||
      description.entries.size() > limits::tensors || description.tree.size() > limits::tree_nodes ||
      description.files.size() > description.storages.size()) {
    description.damaged("its tables disagree");
  }
  return description;
}

flatbuffers::FlatBufferBuilder builder_for(const Description& description, std::uint64_t more) {
  const std::uint64_t size = description.tree.size_bytes() + description.metadata.size_bytes() +
                             description.entries.size_bytes() + description.sorted.size_bytes() +
                             description.tensors.size_bytes() + description.dims.size_bytes() +
                             description.storages.size_bytes() + description.files.size_bytes() +
                             description.text.size() + description.graph.size_bytes() + more + 1024;
  if (size >= FLATBUFFERS_MAX_BUFFER_SIZE)
    throw UnsupportedError("the model's manifest would pass 2 GiB; split the model");
  return flatbuffers::FlatBufferBuilder(size);
}

flatbuffers::Offset<fb::Model> write_description(flatbuffers::FlatBufferBuilder& out,
                                                 const Description& description) {
  // Each on its own line, since the order of arguments is the compiler's choice and the bytes must not be.
  flatbuffers::Offset<fb::Graph> graph;
  if (const GraphTables& tables = description.graph; !tables.empty()) {
    const auto characters = write_vector(out, tables.text);
    const auto strings = write_vector(out, tables.strings);
    const auto integers = write_vector(out, tables.integers);
    const auto control_deps = write_vector(out, tables.control_deps);
    const auto edges = write_vector(out, tables.entries);
    const auto nodes = write_vector(out, tables.nodes);
    const auto attrs = write_vector(out, tables.attrs);
    const auto scopes = write_vector(out, tables.scopes);
    graph = fb::CreateGraph(out, scopes, attrs, nodes, edges, control_deps, integers, strings, characters);
  }
  const auto text = write_vector(out, description.text);
  const auto files = write_vector(out, description.files);
  const auto storages = write_vector(out, description.storages);
  const auto dims = write_vector(out, description.dims);
  const auto tensors = write_vector(out, description.tensors);
  const auto sorted = write_vector(out, description.sorted);
  const auto entries = write_vector(out, description.entries);
  const auto metadata = write_vector(out, description.metadata);
  const auto tree = write_vector(out, description.tree);
  return fb::CreateModel(out, tree, metadata, entries, sorted, tensors, dims, storages, files, text, graph);
}

}  // namespace mstore
