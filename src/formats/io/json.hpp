#pragma once

#include <string>
#include <string_view>

#include "mstore/value.hpp"

namespace mstore {

/// Objects keep their order. A repeated key is an error, since either reading of it could be wrong.
/// `origin` is what a `FormatError` names.
Value parse_json(std::string_view text, const std::string& origin);

/// What JSON lacks becomes a string: bytes in hexadecimal, a dtype by name, NaN and the infinities.
/// `indent` is the width of one level; 0 gives one line.
std::string to_json(const Value& value, unsigned indent = 0);

std::string json_string(std::string_view text);

}  // namespace mstore
