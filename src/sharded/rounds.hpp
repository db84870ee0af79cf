#pragma once

#include "sharded/link.hpp"
#include "sharded/orders.hpp"
#include "sharded/target.hpp"

namespace mstore::sharded {

/// Does one rank's part. What fails is left with `party`.
void carry_out(const Orders& orders, std::uint32_t rank, Party& party, Target& target);

}  // namespace mstore::sharded
