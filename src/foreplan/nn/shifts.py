"""Random shifts of images, so that a network cannot learn where things lay by heart."""

import torch
from torch import Tensor


def shifted(images: Tensor, reach: int, source: torch.Generator) -> Tensor:
    """Each of [batch, height, width, channels] moves by up to `reach`, and its edge repeats."""
    (count, height, width, _), device = images.shape, images.device
    down, right = torch.randint(-reach, reach + 1, (2, count, 1), generator=source, device=device)
    rows = (torch.arange(height, device=device) + down).clamp(0, height - 1)
    columns = (torch.arange(width, device=device) + right).clamp(0, width - 1)
    each = torch.arange(count, device=device)[:, None, None]
    pixels = ((each * height + rows[:, :, None]) * width + columns[:, None]).flatten()
    return images.flatten(0, 2).index_select(0, pixels).view_as(images)
