"""Draft trees, from SGLang's form to a batch's."""

import torch


def parents_of(first_child: torch.Tensor, next_sibling: torch.Tensor) -> torch.Tensor:
    """Each node's parent, flattened. Both arguments are `[requests, nodes]`, and -1 is none in all three."""
    requests, nodes = first_child.shape
    own = torch.arange(nodes + 1, device=first_child.device).expand(requests, -1)  # -1 is sent to the spare column
    eldest = own.scatter(1, next_sibling % (nodes + 1), own[:, :nodes])
    for _ in range((nodes - 1).bit_length()):
        eldest = eldest.gather(1, eldest)
    parents = torch.full_like(eldest, -1).scatter_(1, first_child % (nodes + 1), own[:, :nodes])
    return parents.gather(1, eldest[:, :nodes]).flatten()
