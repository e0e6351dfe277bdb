"""AlphaFold's outgoing triangle update, forward only."""

# EVOLVE-BLOCK-START
import torch
import torch.nn.functional as F


def custom_kernel(
    data: tuple[torch.Tensor, torch.Tensor, dict[str, torch.Tensor], dict[str, int]],
) -> torch.Tensor:
    """From x [B, N, N, D] in fp32 and a mask [B, N, N] of zeros and ones to [B, N, N, D]."""
    x, mask, weights, config = data

    def norm(name: str, values: torch.Tensor, width: int) -> torch.Tensor:
        return F.layer_norm(values, (width,), weights[f"{name}.weight"], weights[f"{name}.bias"])

    def linear(name: str, values: torch.Tensor) -> torch.Tensor:
        return F.linear(values, weights[f"{name}.weight"])

    z = norm("norm", x, config["dim"])
    left = linear("left_proj", z) * mask[..., None] * linear("left_gate", z).sigmoid()
    right = linear("right_proj", z) * mask[..., None] * linear("right_gate", z).sigmoid()
    pairs = norm("to_out_norm", torch.einsum("bikh,bjkh->bijh", left, right), config["hidden_dim"])
    return linear("to_out", pairs * linear("out_gate", z).sigmoid())


# EVOLVE-BLOCK-END
