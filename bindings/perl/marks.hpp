#pragma once

#include <string_view>

#include "mstore/dtype.hpp"

// What a load notes on its values, where Perl has no way to say it, so that a save gives the same model.

struct mgvtbl;

namespace mstore::host {

/// Keys of an ndarray's header.
namespace header {
/// The real dtype of raw bits.
inline constexpr std::string_view dtype = "mstore_dtype";
/// The real shape of a packed tensor whose rows are not whole bytes.
inline constexpr std::string_view shape = "mstore_shape";
inline constexpr std::string_view scalar = "mstore_scalar";
inline constexpr std::string_view torch = "mstore_torch";
inline constexpr std::string_view parameter = "mstore_parameter";
inline constexpr std::string_view requires_grad = "mstore_requires_grad";
}  // namespace header

/// Magic on an array that was a tuple.
extern const mgvtbl tuple_mark;
/// Magic on a hash whose keys were not sorted strings. Its object is an array of `DictMark`'s items.
extern const mgvtbl dict_mark;
enum DictMark : std::uint8_t { is_ordered, state_metadata, first_key };

/// The type that PDL holds a dtype in.
inline DType carrier_of(DType dtype) {
  const DTypeInfo& type = info(dtype);
  const bool raw = type.kind == DTypeKind::boolean || (type.kind == DTypeKind::floating && type.bits < 32);
  return !raw ? dtype : type.bits == 16 ? DType::uint16 : DType::uint8;
}

}  // namespace mstore::host
