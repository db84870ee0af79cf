#pragma once

#include <string>

namespace mstore::test {

/// A location that nothing has used, on this process's MinIO. The first call starts the server and sets the
/// environment for it, so make it on the main thread, before any other runs. The server ends with the
/// process. Throws if `tools/check` has not installed it.
std::string fresh_s3_location();

/// For a test to skip by. Never in CI, where it must fail.
bool may_skip_minio();

}  // namespace mstore::test
