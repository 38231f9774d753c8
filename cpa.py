"""Complexity-Aware Pathway Aggregation (paper, Section 3.4; sizes from the supplement's Table 2).

CPA runs beside the model in training and adds two losses. It never changes what the model outputs,
so a checkpoint needs none of it. This file imports torch alone; copy it anywhere.

    out = CPA(768)(visual, text, text_mask)
    loss = detection_loss + 0.1 * out["align"].mean() + 0.01 * out["entropy"].mean()

V is the projected image tokens. T is the decoder's last states, and not the prompt, which is the
same for every image. docs/method.md gives each such choice.
Shapes: B images, N image tokens, L text tokens, d features, P pathways.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class SparsePathway(nn.Module):
    """Self-attention with a learned temperature, to pick out isolated objects."""

    def __init__(self, dim: int, heads: int = 8) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(dim, 3 * dim)
        self.attention_out = nn.Linear(dim, dim)
        self.linear = nn.Linear(dim, dim)
        self.log_temperature = nn.Parameter(torch.zeros(()))  # starts at 1, and stays positive

    def forward(self, visual: Tensor) -> Tensor:  # [B, N, d] -> [B, d]
        q, k, v = self.qkv(visual).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        q = q / self.log_temperature.exp()
        attended = F.scaled_dot_product_attention(q, k, v)  # [B, heads, N, d / heads]
        # A mean commutes with a linear layer, so each pathway pools first, which is cheaper.
        return self.linear(self.attention_out(attended.mean(2).flatten(1)))


class MediumPathway(nn.Module):
    """A strided convolution over regions of four tokens, with a residual."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.conv = nn.Conv1d(dim, dim // 4, kernel_size=4, stride=4)
        self.linear = nn.Linear(dim // 4, dim)

    def forward(self, visual: Tensor) -> Tensor:  # [B, N, d] -> [B, d]
        return visual.mean(1) + self.linear(self.conv(visual.mT).mean(2))


class DensePathway(nn.Module):
    """A linear layer with a learned scale."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.linear = nn.Linear(dim, dim)
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, visual: Tensor) -> Tensor:  # [B, N, d] -> [B, d]
        return self.scale * self.linear(visual.mean(1))


PATHWAYS = {"sparse": SparsePathway, "medium": MediumPathway, "dense": DensePathway}


def visual_statistics(visual: Tensor) -> Tensor:
    """Eq. 1's μ(V), σ(V) and max(V): [B, N, d] -> [B, d + 2]."""
    values = visual.float().flatten(1)
    mean = visual.float().mean(1)
    return torch.cat([mean, values.std(1, keepdim=True), values.amax(1, keepdim=True)], dim=1)


def text_statistics(text: Tensor, mask: Tensor) -> Tensor:
    """Eq. 1's μ(T) and σ(T), over real tokens only: [B, L, d], [B, L] -> [B, d + 1]."""
    padding = ~mask[..., None]
    tokens = mask.sum(1, keepdim=True)
    mean = text.float().masked_fill(padding, 0).sum(1) / tokens
    overall_mean = mean.mean(1)[:, None, None]
    centred = (text.float() - overall_mean).masked_fill(padding, 0).flatten(1)
    std = centred.norm(dim=1, keepdim=True) / (tokens * text.shape[-1] - 1).sqrt()
    return torch.cat([mean, std], dim=1)


def make_aligner(dim: int) -> nn.Module:
    return nn.Sequential(nn.Linear(dim, dim), nn.LayerNorm(dim), nn.ReLU(), nn.Linear(dim, dim))


def align(aligner: nn.Module, fused: Tensor, text_mean: Tensor) -> dict[str, Tensor]:
    """L_align for each image, with the one shared aligner on both sides. It is a mean over d
    where the paper prints a sum, which would swamp the detection loss."""
    aligned_visual, aligned_text = aligner(fused).float(), aligner(text_mean).float()
    loss = (aligned_visual - aligned_text).square().mean(1)
    return {"align": loss, "fused": fused.float(), "aligned": aligned_visual}


class CPA(nn.Module):
    def __init__(self, dim: int, dropout: float = 0.1) -> None:
        super().__init__()
        count = len(PATHWAYS)
        self.estimator = nn.Sequential(  # g_φ, Eq. 1
            nn.Linear(2 * dim + 3, 128), nn.ReLU(), nn.Dropout(dropout),
            nn.Linear(128, 64), nn.ReLU(),
            nn.Linear(64, count),
        )  # fmt: skip
        self.pathways = nn.ModuleDict({name: pathway(dim) for name, pathway in PATHWAYS.items()})
        self.gate = nn.Sequential(  # h_ψ, Eq. 2
            nn.Linear(count * dim + count, 256), nn.ReLU(),
            nn.Linear(256, 128), nn.ReLU(),
            nn.Linear(128, count),
        )  # fmt: skip
        self.aligner = make_aligner(dim)

    def forward(self, visual: Tensor, text: Tensor, text_mask: Tensor) -> dict[str, Tensor]:
        """Takes V [B, N, d], T [B, L, d] and a mask [B, L] that is true on real tokens.
        Returns, in fp32, the losses `align` and `entropy` [B], the routing `complexity` and
        `weights` [B, P], and the vectors `fused` and `aligned` [B, d]."""
        visual_stats = visual_statistics(visual)
        text_stats = text_statistics(text, text_mask)
        return self.route(visual_stats, text_stats, self.paths(visual))

    def paths(self, visual: Tensor) -> Tensor:
        """Eq. 2's V_p, one vector from each pathway: [B, N, d] -> [B, P, d]."""
        return torch.stack([pathway(visual).float() for pathway in self.pathways.values()], dim=1)

    def route(self, visual_stats: Tensor, text_stats: Tensor, paths: Tensor) -> dict[str, Tensor]:
        statistics = torch.cat([visual_stats, text_stats], dim=1)
        complexity = self.estimator(statistics).float().softmax(1)  # c, Eq. 1
        gate_input = torch.cat([paths.flatten(1), complexity], dim=1)
        log_weights = self.gate(gate_input).float().log_softmax(1)
        weights = log_weights.exp()  # w, Eq. 2
        fused = (weights[..., None] * paths).sum(1)  # V_fused, Eq. 2
        entropy = -(weights * log_weights).sum(1)  # L_reg; a saturated gate gives 0, not NaN
        routing = {"entropy": entropy, "complexity": complexity, "weights": weights}
        return align(self.aligner, fused, text_mean=text_stats[:, :-1]) | routing


class SinglePath(nn.Module):
    """The ablation of Section 4.3: one linear pathway and the aligner; no routing, no L_reg."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.linear = nn.Linear(dim, dim)
        self.aligner = make_aligner(dim)

    def forward(self, visual: Tensor, text: Tensor, text_mask: Tensor) -> dict[str, Tensor]:
        fused = self.linear(visual.mean(1))
        return align(self.aligner, fused, text_mean=text_statistics(text, text_mask)[:, :-1])
