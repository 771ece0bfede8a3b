"""DTensor support. Its modules import ``torch.distributed.tensor``, so they are loaded only after
something else has."""
