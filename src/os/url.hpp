#pragma once

#include <string_view>

namespace mstore::os {

/// Whether it starts as "s3://bucket" does, or as "s3:/bucket", which is what a path library makes of that.
bool is_url(std::string_view path);

/// Throws `ArgumentError` for a URL, which the kernel would take for a folder named after its scheme.
void refuse_url(std::string_view path);

}  // namespace mstore::os
