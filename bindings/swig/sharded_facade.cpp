#include "sharded_facade.hpp"

#include <future>

#include "api/plain.hpp"
#include "api/remote_access.hpp"
#include "options.hpp"
#include "sharded/box_reader.hpp"
#include "sharded/save.hpp"

namespace mstore::facade {
namespace {

const std::vector<Value>& fields_of(const Value& sequence) {
  const std::vector<Value>* items = items_of(sequence);
  return items != nullptr ? *items : sequence.as<List>().items;
}

std::uint64_t whole_number_of(const Value& number) {
  return static_cast<std::uint64_t>(number.as<std::int64_t>());
}

Dims lengths_of(const Value& sequence) {
  Dims dims;
  for (const Value& length : fields_of(sequence)) dims.push_back(length.as<std::int64_t>());
  return dims;
}

class ScriptLink final : public sharded::Link {
 public:
  ScriptLink(const Value& seat, const Callback& exchange)
      : Link(static_cast<std::uint32_t>(lengths_of(seat).at(0)),
             static_cast<std::uint32_t>(lengths_of(seat).at(1))),
        exchange_(exchange) {}

  void exchange(std::span<const Message> sends, std::span<const Message> receives) override {
    // On this thread, a signal's handler could raise halfway through, and leave the ranks out of step.
    std::async(std::launch::async, [&] {
      exchange_.function->call(Tuple{{listed(sends), listed(receives)}});
    }).get();
  }

 private:
  static List listed(std::span<const Message> messages) {
    List list;
    for (const Message& message : messages) {
      list.items.emplace_back(Tuple{
          {message.peer, reinterpret_cast<std::uintptr_t>(message.bytes.data()), message.bytes.size()}});
    }
    return list;
  }

  const Callback& exchange_;
};

sharded::Holding holding_of(const std::vector<Value>& fields, const Value& value) {
  sharded::Holding holding{.value = value, .is_replica = fields.at(1).as<bool>()};
  for (const Value& key : fields_of(fields.at(0))) {
    const auto* position = key.get_if<std::int64_t>();
    holding.path.push_back(position != nullptr ? Key(*position) : Key(key.as<std::string>()));
  }
  if (!fields.at(2).is_none()) holding.position = {lengths_of(fields.at(2)), lengths_of(fields.at(3))};
  return holding;
}

}  // namespace

Value save_sharded(const HistoryHandle& target, const std::string& name, const Value& holdings,
                   const Value& values, const Value& metadata, const Value& options, const Value& seat,
                   const Callback& exchange) {
  sharded::Request request = Options::read(options, [&](const Options& given) {
    return sharded::Request{name, {}, given.attachments(metadata), given.for_committing()};
  });
  for (std::size_t i = 0; const Member& member : values.as<Dict>().members)
    request.holdings.push_back(holding_of(fields_of(fields_of(holdings).at(i++)), member.value));
  const auto* store = std::get_if<Store>(&target.place);
  const std::unique_ptr<sharded::Target> opened =
      store != nullptr ? sharded::store_target(store->path())
                       : sharded::remote_target(RemoteAccess::client(std::get<Remote>(target.place)));
  ScriptLink link(seat, exchange);
  return plain(sharded::save(link, *opened, request));
}

void withdraw_from_save(const std::string& cause, const Value& seat, const Callback& exchange) {
  ScriptLink link(seat, exchange);
  sharded::withdraw(link, cause);
}

OutlineHandle::OutlineHandle(const ModelHandle& model)
    : source_(ModelAccess::source(model.model)), outline_(source_) {}

Value OutlineHandle::items() const {
  const Description& description = source_->description();
  List all;
  for (const sharded::Outline::Item& item : outline_.items()) {
    Tuple path;
    for (const Key& key : item.path)
      std::visit([&](const auto& held) { path.items.emplace_back(held); }, key);
    Tuple fields{{std::move(path), item.is_value, item.is_container, Value(), Value()}};
    if (item.entry) {
      const TensorRecord record = description.tensor(description.entry(*item.entry).tensor());
      fields.items[3] = static_cast<int>(record.dtype);
      fields.items[4] = plain(Dims(record.shape.begin(), record.shape.end()));
    }
    all.items.emplace_back(std::move(fields));
  }
  return all;
}

Tree* OutlineHandle::values(const Value& positions) const {
  std::vector<std::uint64_t> numbers;
  for (const Value& position : fields_of(positions)) numbers.push_back(whole_number_of(position));
  return new Tree{List{outline_.values(numbers)}};
}

std::uint32_t OutlineHandle::entry_at(const Value& position) const {
  return outline_.items().at(whole_number_of(position)).entry.value();
}

void OutlineHandle::read_into(const Value& reads) const {
  std::vector<sharded::BoxRead> boxes;
  for (const Value& read : fields_of(reads)) {
    const std::vector<Value>& fields = fields_of(read);
    const std::span out(reinterpret_cast<std::byte*>(whole_number_of(fields.at(3))),
                        whole_number_of(fields.at(4)));
    boxes.push_back({entry_at(fields[0]), lengths_of(fields[1]), lengths_of(fields[2]), out});
  }
  sharded::read_boxes(*source_, boxes);
}

Tree* OutlineHandle::mapped(const Value& position) const {
  return new Tree{source_->view(entry_at(position))};
}

}  // namespace mstore::facade
