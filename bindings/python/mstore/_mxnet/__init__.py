"""What `mstore.mxnet` is made of."""
