#include <algorithm>
#include <cstring>
#include <map>

#include "base/text.hpp"
#include "host.hpp"
#include "marks.hpp"
#include "ndarray.h"
#include "tree/names.hpp"
#include "tree/records.hpp"
#include "tree_walk.hpp"

#include "scalar.hpp"

namespace mstore::host {
namespace {

/// A string's characters, whichever way Perl holds them. It must not be a reference.
std::string utf8_of(SV* scalar) {
  STRLEN size = 0;
  const char* data = SvPV_nomg(scalar, size);
  if (SvUTF8(scalar) || size == 0 || is_utf8_invariant_string(reinterpret_cast<const U8*>(data), size))
    return {data, size};
  const Sv upgraded(newSVpvn(data, size));
  data = SvPVutf8(upgraded.get(), size);
  return {data, size};
}

/// A literal without `use utf8`, or a line or an argument that was not decoded. Taken as characters, as Perl
/// does, it would be saved garbled.
bool is_undecoded(SV* scalar) {
  STRLEN size = 0;
  const auto* data = reinterpret_cast<const U8*>(SvPV_nomg(scalar, size));
  return !SvUTF8(scalar) && size > 0 && !is_utf8_invariant_string(data, size) &&
         is_strict_utf8_string(data, size);
}

std::string undecoded_advice(SV* scalar) {
  STRLEN size = 0;
  const char* data = SvPV_nomg(scalar, size);
  return cat(quote({data, size}),
             " is UTF-8 bytes, not characters; add 'use utf8', or call utf8::decode on it");
}

std::string kind_of(SV* scalar) {
  if (!SvROK(scalar)) return SvOK(scalar) ? "a glob" : "undef";
  const std::string name = printable(sv_reftype(SvRV(scalar), TRUE));
  return sv_isobject(scalar) ? cat("an object of class ", name) : cat("a ", name, " reference");
}

SV* item_of(AV* array, SSize_t index) {
  SV** found = av_fetch(array, index, 0);
  return found != nullptr ? *found : &PL_sv_undef;
}

/// From the header of the ndarray, or else of the nearest one that it is a view of.
SV* inherited(SV* ndarray, std::string_view key) {
  SV* found = nullptr;
  for (int generation = 0; mstore_pdl_header(ndarray, generation, &found); ++generation) {
    if (SV* value = field(hash_in(found), key)) return value;
  }
  return nullptr;
}

class Encoder : facade::TreeWalk {
 public:
  Value encode(SV* scalar) {
    count_value();
    if (scalar == nullptr) return {};
    // A tied value runs Perl code, which may die, so Perl is the one to read it.
    if (SvGMAGICAL(scalar)) return encode(call("MStore::Values::_fetched", {scalar}));
    if (SvROK(scalar)) return referent(scalar);
    if (!SvOK(scalar)) return {};
    if (SvIsBOOL(scalar)) return static_cast<bool>(SvTRUE_nomg(scalar));
    if (SvPOK(scalar)) return text(scalar);
    if (SvIOK(scalar)) return SvIsUV(scalar) ? Value(SvUVX(scalar)) : Value(SvIVX(scalar));
    if (SvNOK(scalar)) return static_cast<double>(SvNVX(scalar));
    refuse_kind(scalar);
  }

  Value child(const Key& key, SV* scalar) {
    return descend(key, [&] { return encode(scalar); });
  }

 private:
  [[noreturn]] void refuse_kind(SV* scalar) const {
    refuse(cat("mstore does not hold ", kind_of(scalar), "; convert it to ndarrays or plain values"));
  }

  std::string text(SV* scalar) const {
    if (is_undecoded(scalar)) refuse(undecoded_advice(scalar));
    std::string encoded = utf8_of(scalar);
    if (!is_utf8(encoded)) refuse("a string holds a character that UTF-8 cannot; save it as MStore::Bytes");
    return encoded;
  }

  Value referent(SV* reference) {
    SV* target = SvRV(reference);
    if (SvOBJECT(target)) return object(reference);
    if (SvTYPE(target) != SVt_PVHV && SvTYPE(target) != SVt_PVAV) refuse_kind(reference);
    if (SvRMAGICAL(target) && mg_find(target, PERL_MAGIC_tied) != nullptr)
      return encode(call("MStore::Values::_untied", {reference}));
    const Sv held = Sv::borrow(target);
    if (SvTYPE(target) == SVt_PVHV) return dict(MUTABLE_HV(target));
    std::vector<Value> items;
    for (SSize_t i = 0; i <= av_top_index(MUTABLE_AV(target)); ++i)
      items.push_back(child(std::int64_t{i}, item_of(MUTABLE_AV(target), i)));
    if (mark(target, tuple_mark) != nullptr) return Tuple{std::move(items)};
    return List{std::move(items)};
  }

  static const MAGIC* mark(SV* container, const MGVTBL& which) {
    return SvMAGICAL(container) ? mg_findext(container, PERL_MAGIC_ext, &which) : nullptr;
  }

  Dict dict(HV* hash) {
    std::map<std::string, Sv> sorted;
    hv_iterinit(hash);
    while (HE* entry = hv_iternext(hash))
      sorted.emplace(text(Sv(newSVhek(HeKEY_hek(entry)))), Sv::borrow(HeVAL(entry)));

    Dict result;
    const auto add = [&](const Key& key, SV* value) { result.append(key, child(key, value)); };
    if (const MAGIC* loaded = mark(MUTABLE_SV(hash), dict_mark)) {
      AV* notes = MUTABLE_AV(loaded->mg_obj);
      result.ordered = SvTRUE(item_of(notes, is_ordered));
      if (SV* metadata = item_of(notes, state_metadata); SvROK(metadata))
        result.state_metadata = std::make_shared<Value>(child(std::string("_metadata"), SvRV(metadata)));
      for (SSize_t i = first_key; i <= av_top_index(notes); ++i) {
        SV* noted = item_of(notes, i);
        const Key key = SvPOK(noted) ? Key(text(noted)) : Key(std::int64_t{SvIV(noted)});
        if (const auto member = sorted.extract(key_text(key))) add(key, member.mapped());
      }
    }
    for (const auto& [key, value] : sorted) add(key, value);
    return result;
  }

  Value object(SV* reference) {
    const auto is = [&](const char* name) { return sv_derived_from(reference, name); };
    if (is("PDL")) return ndarray(reference);
    HV* fields = hash_in(reference);
    if (SvTYPE(SvRV(reference)) <= SVt_PVMG && !SvROK(SvRV(reference))) {
      if (is("MStore::Bytes")) return bytes(SvRV(reference));
      if (is("JSON::PP::Boolean")) return static_cast<bool>(SvTRUE_nomg(SvRV(reference)));
    }
    if (is("MStore::Composite")) {
      const auto member = [&](const char* name) { return encode(field(fields, name)); };
      return Composite{member("kind").as<std::string>(), member("parts").as<Dict>(),
                       member("attrs").as<Dict>()};
    }
    if (is("MStore::Record")) return record(fields);
    if (is("MStore::DType"))
      return DTypeValue{dtype(field(fields, "name")), field(fields, "torch") != nullptr};
    if (is("Math::BigInt") && !is("Math::BigFloat")) {
      const Sv lowered = call("MStore::Values::_lower_integer", {reference});
      if (!SvOK(lowered.get())) refuse("it is not a finite integer");
      return SvPOK(lowered.get()) ? BigInt{std::string(bytes(lowered).view())} : encode(lowered);
    }
    refuse_kind(reference);
  }

  Value record(HV* fields) {
    const auto part = [&](const char* name) { return child(cat("@", name), field(fields, name)); };
    const auto sequence = [&](Value&& value) {
      if (items_of(value) == nullptr) refuse("a record's args, items, pairs and each pair must be arrays");
      return std::move(const_cast<std::vector<Value>&>(*items_of(value)));
    };
    const std::optional<Record::Form> form = form_named(part("form").as<std::string>());
    if (!form) refuse("a record's form must be 'object', 'call', 'name' or 'module'");
    Record made{part("type").as<std::string>(), sequence(part("args")), part("state"), *form,
                sequence(part("items"))};
    for (Value& pair : sequence(part("pairs"))) {
      std::vector<Value> halves = sequence(std::move(pair));
      if (halves.size() != 2) refuse("each of a record's pairs must be a key and a value");
      made.pairs.emplace_back(std::move(halves[0]), std::move(halves[1]));
    }
    return record_value(std::move(made));
  }

  Bytes bytes(SV* scalar) const {
    // Perl shares the buffer with this copy until one of them changes.
    Sv copy(newSVsv_nomg(scalar));
    if (!SvOK(copy.get()) || !sv_utf8_downgrade(copy, TRUE))
      refuse("bytes must be defined, with no character above 255; encode the text first");
    STRLEN size = 0;
    const char* data = SvPV_nomg(copy.get(), size);
    return {{data, size}, std::move(copy).share()};
  }

  DType dtype(SV* name) {
    const std::string spelling = encode(name).as<std::string>();
    const std::optional<DType> found = dtype_named(spelling);
    if (!found) refuse(cat("there is no dtype ", quote(spelling)));
    return *found;
  }

  Value ndarray(SV* reference) {
    mstore_ndarray layout{};
    if (const char* failure = mstore_pdl_describe(reference, &layout)) refuse(failure);
    if (layout.type == nullptr) refuse("mstore has no long double; convert it to double or cdouble");
    // Signal handlers, progress callbacks and tied values run Perl in the middle of a save.
    std::shared_ptr<SV> pin = Sv(mstore_pdl_pin(reference)).share();
    const DType carrier = dtype_named(layout.type).value_or(DType::uint8);
    const auto reversed = [&](const std::int64_t* dims) {
      return Dims(std::reverse_iterator(dims + layout.rank), std::reverse_iterator(dims));
    };
    Dims shape = reversed(layout.dims);
    Dims strides = reversed(layout.strides);

    SV* own = nullptr;
    mstore_pdl_header(reference, 0, &own);
    const auto flag = [&](std::string_view key) { return field(hash_in(own), key) != nullptr; };
    SV* noted = inherited(reference, header::dtype);
    // An ndarray that was converted in place no longer holds the bits that its header speaks of.
    const DType type = noted != nullptr && carrier_of(dtype(noted)) == carrier ? dtype(noted) : carrier;
    if (flag(header::scalar) && shape.empty()) {
      Scalar element{type};
      std::memcpy(element.bytes.data(), layout.data, info(type).size());
      return element;
    }
    if (info(type).packed()) {
      shape = packed_shape(TensorView::borrow(layout.data, carrier, shape, strides), type, hash_in(own));
      strides.clear();
    }
    TensorView view = TensorView::borrow(layout.data, type, std::move(shape), std::move(strides),
                                         std::move(pin), layout.allocation);
    view.set_traits({flag(header::torch), flag(header::parameter), flag(header::requires_grad)});
    return view;
  }

  Dims packed_shape(const TensorView& raw, DType type, HV* notes) {
    if (raw.rank() == 0 || !raw.contiguous())
      refuse("a packed tensor must be contiguous, with at least one dimension");
    if (SV* noted = field(notes, header::shape)) {
      const Value lengths = encode(noted);
      Dims shape;
      for (const Value& length : lengths.as<List>().items) shape.push_back(length.as<std::int64_t>());
      if (TensorView::borrow(raw.data(), type, shape).nbytes() == raw.nbytes()) return shape;
    }
    Dims shape = raw.shape();
    if (shape.back() * 8 % info(type).bits != 0)
      refuse(cat("a row of ", shape.back(), " bytes is not a whole number of ", info(type).name));
    shape.back() = shape.back() * 8 / info(type).bits;
    return shape;
  }
};

}  // namespace

Value to_value(SV* scalar) {
  return Encoder().encode(scalar);
}

Value to_member(const std::string& name, SV* scalar) {
  return Encoder().child(name, scalar);
}

std::string to_text(SV* scalar) {
  if (!SvOK(scalar) || SvROK(scalar))
    throw ArgumentError(
        cat("a name must be a string, not ", kind_of(scalar), "; check the order of the arguments"));
  if (is_undecoded(scalar)) throw ArgumentError(undecoded_advice(scalar));
  return utf8_of(scalar);
}

facade::Path to_path(SV* scalar) {
  if (!SvOK(scalar) || SvROK(scalar))
    throw ArgumentError(
        cat("a path must be a string, not ", kind_of(scalar), "; check the order of the arguments"));
  // The bytes that Perl's own `open` would use.
  STRLEN size = 0;
  const char* data = SvPV_nomg(scalar, size);
  std::string path(data, size);
  if (path.find('\0') != std::string::npos)
    throw ArgumentError(cat("the path ", quote(path), " holds a NUL"));
  return {std::move(path)};
}

}  // namespace mstore::host
