"""The adapter to torch.distributed.checkpoint, or DCP."""

import torch

from mstore._releases import require_release

require_release(torch, "2.7", "mstore.distributed")
