#include <algorithm>
#include <cstring>

#include "base/text.hpp"
#include "host.hpp"
#include "marks.hpp"
#include "ndarray.h"
#include "packed_tensor.hpp"
#include "tree/names.hpp"
#include "tree/records.hpp"

#include "scalar.hpp"

void mstore_pdl_release(void* owner) {
  delete static_cast<std::shared_ptr<const void>*>(owner);
}

namespace mstore::host {

const MGVTBL tuple_mark{};
const MGVTBL dict_mark{};

namespace {

void check(const char* failure) {
  if (failure != nullptr) throw Error(cat("PDL cannot make an ndarray: ", failure));
}

Sv byte_string(std::string_view value) {
  return Sv(newSVpvn(value.empty() ? "" : value.data(), value.size()));
}

Sv new_hash() {
  return Sv(newRV_noinc(MUTABLE_SV(newHV())));
}

void push(SV* array, Sv item) {
  av_push(MUTABLE_AV(SvRV(array)), item.release());
}

Sv blessed(Sv reference, const char* package) {
  sv_bless(reference, gv_stashpv(package, GV_ADD));
  return reference;
}

/// A tensor as PDL is to see it.
struct Layout {
  explicit Layout(const TensorView& tensor)
      : type(info(carrier_of(tensor.dtype())).name),
        dims(tensor.shape().rbegin(), tensor.shape().rend()),
        strides(tensor.strides().rbegin(), tensor.strides().rend()),
        data(const_cast<std::byte*>(tensor.data())) {}

  mstore_ndarray view() const {
    return {type.c_str(), data, nullptr, std::ssize(dims), dims.data(), strides.data()};
  }

  std::string type;
  Dims dims;
  Dims strides;
  void* data;
};

Sv wrapped(const TensorView& contiguous) {
  const Layout layout(contiguous);
  const mstore_ndarray view = layout.view();
  Sv made(newSV(0));
  check(mstore_pdl_wrap(made, &view, new std::shared_ptr(contiguous.buffer().owner)));
  return made;
}

Sv view_of(SV* parent, std::int64_t offset, const TensorView& tensor) {
  const Layout layout(tensor);
  const mstore_ndarray view = layout.view();
  Sv made(newSV(0));
  check(mstore_pdl_view(made, parent, offset, &view));
  // Once a parent has lost its scalar, PDL examines all of its views whenever one goes.
  sv_magicext(SvRV(made.get()), SvRV(parent), PERL_MAGIC_ext, nullptr, nullptr, 0);
  return made;
}

class Decoder {
 public:
  explicit Decoder(SV* cache) : cache_(cache != nullptr ? Sv::borrow(cache) : Sv()) {}

  Sv decode(const Value& value) {
    return std::visit([&](const auto& held) { return make(held); }, value.variant());
  }

 private:
  static Sv make(std::monostate /*none*/) { return Sv(newSV(0)); }
  static Sv make(bool value) { return Sv(newSVsv(boolSV(value))); }
  static Sv make(std::int64_t value) { return Sv(newSViv(value)); }
  static Sv make(double value) { return Sv(newSVnv(value)); }
  static Sv make(const std::string& value) { return text_scalar(value); }
  static Sv make(const Key& key) {
    return std::visit([](const auto& held) { return make(held); }, key);
  }
  static Sv make(const Bytes& value) {
    return blessed(Sv(newRV_noinc(byte_string(value.view()).release())), "MStore::Bytes");
  }
  static Sv make(const BigInt& value) {
    return call("MStore::Values::_integer_from", {byte_string(value.bytes)});
  }
  static Sv make(const DTypeValue& value) {
    Sv made = new_hash();
    set_field(hash_in(made), "name", text_scalar(info(value.dtype).name));
    if (value.torch) set_field(hash_in(made), "torch", make(true));
    return blessed(std::move(made), "MStore::DType");
  }
  Sv make(const Scalar& value) {
    const TensorView element = TensorView::borrow(value.bytes.data(), value.dtype, {}).clone();
    Sv made = wrapped(element);
    annotate(made, element, true);
    return made;
  }

  Sv make(const List& value) { return array(value.items); }
  Sv make(const Tuple& value) {
    Sv made = array(value.items);
    sv_magicext(SvRV(made.get()), nullptr, PERL_MAGIC_ext, &tuple_mark, nullptr, 0);
    return made;
  }
  Sv array(std::span<const Value> items) {
    Sv made(newRV_noinc(MUTABLE_SV(newAV())));
    for (const Value& element : items) push(made, decode(element));
    return made;
  }

  Sv make(const RecordView& value) {
    Sv state = value.state != nullptr ? decode(*value.state) : Sv(newSV(0));
    if (value.members_are == RecordView::Members::state) {
      // The keys first, so that the hash remembers their order.
      Dict keys;
      for (const Member* member : value.members) keys.append(member->key, {});
      state = make(keys);
    }
    Sv items = array({});
    Sv pairs = array({});
    for (std::size_t i = 0; i < value.members.size(); ++i) {
      const Key& key = value.members[i]->key;
      Sv member = decode(value.members[i]->value);
      if (value.members_are == RecordView::Members::state) {
        hv_store_ent(hash_in(state), make(key), member.release(), 0);
      } else if (value.members_are == RecordView::Members::items) {
        push(items, std::move(member));
      } else {
        Sv pair = array({});
        push(pair, value.keys[i] != nullptr ? decode(*value.keys[i]) : make(key));
        push(pair, std::move(member));
        push(pairs, std::move(pair));
      }
    }
    Sv made = new_hash();
    set_field(hash_in(made), "type", text_scalar(value.type));
    set_field(hash_in(made), "form", text_scalar(form_name(value.form)));
    set_field(hash_in(made), "args", array(value.args));
    set_field(hash_in(made), "state", std::move(state));
    set_field(hash_in(made), "items", std::move(items));
    set_field(hash_in(made), "pairs", std::move(pairs));
    return blessed(std::move(made), "MStore::Record");
  }

  Sv make(const Dict& value) {
    // Python's kinds of dict are hashes, which remember their heads.
    if (const std::optional<RecordView> record = is_dict_record(value) ? std::nullopt : view_record(value))
      return make(*record);
    Sv made = new_hash();
    HV* hash = hash_in(made);
    bool sorted_text = true;
    const Key* previous = nullptr;
    for (const Member& member : value.members) {
      const Sv key = make(member.key);
      if (hv_exists_ent(hash, key, 0)) {
        throw UnsupportedError(cat("a dict has ", quote(key_text(member.key)),
                                   " both as a number and as text, ",
                                   "which are one key in Perl; leave one out with 'select'"));
      }
      hv_store_ent(hash, key, decode(member.value).release(), 0);
      sorted_text &= member.key.index() == 0 && (previous == nullptr || *previous < member.key);
      previous = &member.key;
    }
    if (!sorted_text || value.ordered || value.state_metadata) remember(hash, value);
    return made;
  }
  void remember(HV* hash, const Dict& value) {
    const Sv held(MUTABLE_SV(newAV()));
    AV* notes = MUTABLE_AV(held.get());
    av_store(notes, is_ordered, make(value.ordered).release());
    av_store(notes, state_metadata,
             value.state_metadata ? newRV_noinc(decode(*value.state_metadata).release()) : newSV(0));
    for (const Member& member : value.members) av_push(notes, make(member.key).release());
    sv_magicext(MUTABLE_SV(hash), held, PERL_MAGIC_ext, &dict_mark, nullptr, 0);
  }

  Sv make(const Composite& value) {
    Sv made = new_hash();
    set_field(hash_in(made), "kind", make(value.kind));
    set_field(hash_in(made), "parts", make(value.parts));
    set_field(hash_in(made), "attrs", make(value.attrs));
    return blessed(std::move(made), "MStore::Composite");
  }

  Sv make(const TensorView& tensor) {
    if (!tensor.buffer().shared || tensor.size() == 0) return fresh(tensor);
    // Tied names give one object, in one call or in several.
    const TensorTraits& traits = tensor.traits();
    Dims key{reinterpret_cast<std::int64_t>(tensor.data()), static_cast<std::int64_t>(tensor.dtype()),
             traits.torch, traits.parameter, traits.requires_grad};
    key.insert(key.end(), tensor.shape().begin(), tensor.shape().end());
    key.insert(key.end(), tensor.strides().begin(), tensor.strides().end());
    return cached(key, [&] { return fresh(tensor); });
  }

  template <typename Make>
  Sv cached(const Dims& key, Make&& create) {
    if (cache_.get() == nullptr) cache_ = new_hash();
    const std::string_view name = text_of(std::as_bytes(std::span(key)));
    if (SV* known = field(hash_in(cache_), name)) return Sv(newSVsv(known));
    Sv created = create();
    set_field(hash_in(cache_), name, Sv(newSVsv(created)));
    return created;
  }

  Sv fresh(const TensorView& tensor) {
    // PDL would crash on writing to read-only memory, and could outlive memory that has no owner.
    const bool usable = tensor.buffer().writable && tensor.buffer().owner;
    TensorView view = usable ? tensor : tensor.clone();
    if (info(view.dtype()).packed()) view = facade::packed_bytes(view);
    Sv made = placed(view, tensor.dtype());
    annotate(made, tensor, false);
    return made;
  }

  /// Views of one storage get one parent, through which PDL tells each about writes to the others.
  Sv placed(const TensorView& tensor, DType real) {
    const Buffer& buffer = tensor.buffer();
    if (tensor.size() == 0 || (tensor.contiguous() && !buffer.shared)) return wrapped(tensor);
    const std::uint64_t size = info(tensor.dtype()).size();
    const std::uint64_t lead = tensor.offset() % size;
    const TensorView flat(buffer, lead, tensor.dtype(),
                          {static_cast<std::int64_t>((buffer.size - lead) / size)});
    const auto offset = static_cast<std::int64_t>(tensor.offset() / size);
    if (!buffer.shared) return view_of(wrapped(flat), offset, tensor);

    const Dims key{reinterpret_cast<std::int64_t>(flat.data()), static_cast<std::int64_t>(real)};
    bool is_parent = false;
    Sv parent = cached(key, [&] {
      is_parent = tensor.contiguous() && tensor.nbytes() == buffer.size;
      return wrapped(is_parent ? tensor : flat);
    });
    return is_parent ? std::move(parent) : view_of(parent, offset, tensor);
  }

  void annotate(SV* ndarray, const TensorView& tensor, bool is_scalar) {
    const DTypeInfo& type = info(tensor.dtype());
    const bool raw = carrier_of(type.dtype) != type.dtype;
    if (!raw && !is_scalar && tensor.traits() == TensorTraits()) return;
    Sv notes = new_hash();
    const auto flag = [&](std::string_view key, bool set) {
      if (set) set_field(hash_in(notes), key, make(true));
    };
    flag(header::scalar, is_scalar);
    flag(header::torch, tensor.traits().torch);
    flag(header::parameter, tensor.traits().parameter);
    flag(header::requires_grad, tensor.traits().requires_grad);
    if (raw) set_field(hash_in(notes), header::dtype, text_scalar(type.name));
    if (type.packed() && !facade::has_whole_rows(tensor))
      set_field(hash_in(notes), header::shape,
                array(std::vector<Value>(tensor.shape().begin(), tensor.shape().end())));
    mstore_pdl_set_header(ndarray, notes.release());
  }

  Sv cache_;
};

}  // namespace

// NOLINTNEXTLINE(performance-unnecessary-value-param): the wrapper's copy is not destroyed if Perl dies.
SV* from_value(Value value, SV* cache) {
  return sv_2mortal(Decoder(cache).decode(value).release());
}

}  // namespace mstore::host
