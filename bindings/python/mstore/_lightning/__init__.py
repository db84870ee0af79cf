"""The parts of `mstore.lightning`."""
