#pragma once

// The library is built with hidden symbols; this marks the ones that it offers.
#define MSTORE_API __attribute__((visibility("default")))
