"""The adapter to torch.distributed.checkpoint, or DCP."""
