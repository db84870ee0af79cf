"""What `mstore.diffusers` and `mstore.sentence_transformers` are made of: models of several parts, each in a folder."""
