"""BART's decoder layer for one token a row, over keys and values that are allocated once.

Shapes: R rows, each with an image of its own, S encoder tokens, d features.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import cpu, cuda


def weight_of(linear: Any) -> Tensor:
    """A linear layer's weight, with its LoRA update if peft has wrapped it."""
    if hasattr(linear, "lora_A"):
        return linear.weight + linear.get_delta_weight("default")
    return linear.weight


class Projection(nn.Module):
    """A linear layer whose weights are cast once, where autocast would do it for every token."""

    def __init__(self, weight: Tensor, bias: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = nn.Buffer(weight.detach().to(dtype))
        self.bias = nn.Buffer(bias.detach().to(dtype))

    @classmethod
    def of(cls, dtype: torch.dtype, *layers: Any) -> "Projection":
        """Several layers that read one input become one."""
        weights = [weight_of(layer) for layer in layers]
        weight = weights[0] if len(layers) == 1 else torch.cat(weights)
        return cls(weight, torch.cat([layer.bias for layer in layers]), dtype)

    def forward(self, x: Tensor) -> Tensor:
        return cpu.linear(x.to(self.weight.dtype), self.weight, self.bias)


class CachedLayer(nn.Module):
    """Each cache is [R, heads, tokens, d / heads]. They are buffers, so that a CUDA graph may
    write to them, and start as zeros, since what a mask hides must still be finite."""

    def __init__(
        self, layer: Any, rows: int, sources: int, length: int, dtype: torch.dtype
    ) -> None:
        super().__init__()
        own, cross = layer.self_attn, layer.encoder_attn
        self.layer = layer
        self.heads = own.num_heads
        self.qkv = Projection.of(dtype, own.q_proj, own.k_proj, own.v_proj)
        self.out = Projection.of(dtype, own.out_proj)
        self.cross_q = Projection.of(dtype, cross.q_proj)
        self.cross_kv = Projection.of(dtype, cross.k_proj, cross.v_proj)
        self.cross_out = Projection.of(dtype, cross.out_proj)
        self.fc1 = Projection.of(dtype, layer.fc1)
        self.fc2 = Projection.of(dtype, layer.fc2)

        def cache(tokens: int) -> Tensor:
            return nn.Buffer(self.qkv.weight.new_zeros(rows, self.heads, tokens, own.head_dim))

        self.keys, self.values = cache(length), cache(length)
        self.cross_keys, self.cross_values = cache(sources), cache(sources)
        self.has_flash_attention = cuda.has_flash_attention(self.keys)

    def start(self, rows: Tensor, memory: Tensor) -> None:
        """Give some rows new images, as the encoder's output [rows, S, d]."""
        keys, values = self.cross_kv(memory).unflatten(-1, (2, self.heads, -1)).unbind(2)
        self.cross_keys[rows] = keys.transpose(1, 2)
        self.cross_values[rows] = values.transpose(1, 2)

    def forward(self, x: Tensor, rows: Tensor, position: Tensor, seen: Tensor) -> Tensor:
        """The first R rows' tokens [R, d] -> [R, d]. `seen` [R, 1, 1, length] is true on the part
        of the cache that each row has written."""
        count, length, layer = len(x), seen.shape[-1], self.layer
        query, key, value = self.qkv(x).view(count, 3, self.heads, -1).unbind(1)
        self.keys[rows, :, position] = key
        self.values[rows, :, position] = value
        keys, values = self.keys[:count], self.values[:count]
        if self.has_flash_attention:
            attended = cuda.attend_to_written(query, keys, values, position)
        else:
            keys, values = keys[:, :, :length], values[:, :, :length]
            attended = F.scaled_dot_product_attention(query[:, :, None], keys, values, seen)
        x = layer.self_attn_layer_norm(x + self.out(attended.flatten(1)))

        query = self.cross_q(x).view(count, self.heads, 1, -1)
        keys, values = self.cross_keys[:count], self.cross_values[:count]
        attended = F.scaled_dot_product_attention(query, keys, values)
        x = layer.encoder_attn_layer_norm(x + self.cross_out(attended.flatten(1)))

        hidden = layer.activation_fn(self.fc1(x))
        return layer.final_layer_norm(x + self.fc2(hidden))

    def move_row(self, source: int, target: int, length: int) -> None:
        for cache in (self.keys, self.values):
            cache[target, :, :length] = cache[source, :, :length]
        for cache in (self.cross_keys, self.cross_values):
            cache[target] = cache[source]
