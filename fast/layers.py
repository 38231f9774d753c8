"""The forward passes of Florence-2's vision tower, encoder and decoder, on transformers' own
modules and weights, as a few blocks that can each be compiled and checkpointed.

A line that names `cpu` is a short cut for a CPU alone.
Shapes: B images, H x W = N positions of C channels, T target tokens, S encoder tokens, d features.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.modeling_outputs import BaseModelOutput, BaseModelOutputWithPooling

from decode.fast_path import Disagreement
from fast import cpu
from fast.compiling import compiled
from fast.packing import Grid

TOWER = "model.vision_tower"
ENCODER = "model.language_model.encoder"
DECODER = "model.language_model.decoder"


@dataclass(frozen=True)
class Runner:
    """Runs a block. Checkpointing keeps only its inputs, and the backward pass reruns it."""

    checkpointing: bool = False
    compile: bool = False

    def __call__(self, block: Callable[..., Any], *inputs: Any) -> Any:
        if self.compile:
            block = compiled(block)
        if self.checkpointing and torch.is_grad_enabled():
            return checkpoint(block, *inputs, use_reentrant=False)
        return block(*inputs)


Part = Callable[[Any, Runner, Tensor], Any]  # `vision_tower` or `encoder`


def call(method: Any, *inputs: Any) -> Any:
    """Any method as a block."""
    return method(*inputs)


# DaViT. Activations stay [B, H, W, C], which linear layers and channels-last convolutions read.


def convolve(conv: Any, x: Tensor) -> Tensor:
    return conv(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def patch_embedding(embed: Any, x: Tensor) -> Tensor:
    if embed.pre_norm:
        return convolve(embed.conv, embed.norm(x))
    return embed.norm(convolve(embed.conv, x))


def window_attention(attention: Any, x: Tensor) -> Tensor:
    batch, height, width, channels = x.shape
    side = attention.window_size
    rows, columns = math.ceil(height / side), math.ceil(width / side)
    if height % side or width % side:
        x = F.pad(x, (0, 0, 0, -width % side, 0, -height % side))
    x = x.reshape(batch * rows, side, columns, side, channels).transpose(1, 2)
    x = x.reshape(-1, side * side, channels)  # [windows, side², C]

    qkv = attention.qkv(x).unflatten(-1, (3, attention.num_heads, -1))
    q, k, v = (part.transpose(1, 2) for part in qkv.unbind(2))
    out = attention.proj(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
    out = out.view(batch * rows, columns, side, side, -1).transpose(1, 2)
    return out.reshape(batch, rows * side, columns * side, -1)[:, :height, :width]


def channel_attention(attention: Any, x: Tensor) -> Tensor:
    """Channels attend to the channels of their group, with the N positions as their features."""
    shape = x.shape
    x = x.flatten(1, 2)
    if cpu.can_fold(x):
        return cpu.folded_channel_attention(attention, x).view(shape)
    qkv = attention.qkv(x).unflatten(-1, (3, attention.groups, -1))
    q, k, v = (part.transpose(1, 2) for part in qkv.unbind(2))  # [B, groups, N, C / groups]
    q = q * x.shape[1] ** -0.5  # first, so that a sum over all positions fits half precision
    weights = (q.mT @ k).softmax(-1)
    return attention.proj((v @ weights.mT).transpose(1, 2).reshape(shape))


def drop_path_scales(block: Any, x: Tensor) -> Tensor:
    """For a block's two branches and each image, 0 or 1 / keep: [2, B, 1, 1, 1]. They are drawn
    outside the block, or each block's own rate would have it compiled anew."""
    scales = x.new_ones(2, len(x), 1, 1, 1)
    keep = 1 - getattr(block.drop_path1, "drop_prob", 0)
    if block.training and keep < 1:
        scales.bernoulli_(keep).div_(keep)
    return scales


def davit_block(block: Any, x: Tensor, scales: Tensor) -> Tensor:
    """A spatial or a channel block: they differ only in their attention."""
    x = x + convolve(block.conv1, x)
    if hasattr(block, "window_attn"):
        x = x.addcmul(window_attention(block.window_attn, block.norm1(x)), scales[0])
    else:
        x = x.addcmul(channel_attention(block.channel_attn, block.norm1(x)), scales[0])
    x = x + convolve(block.conv2, x)
    update = block.ffn.fc2(block.ffn.activation_fn(block.ffn.fc1(block.norm2(x))))
    return x.addcmul(update, scales[1])


def davit(tower: Any, images: Tensor, run: Runner) -> Tensor:
    """[B, 3, H, W] -> [B, C, H / 32, W / 32]."""
    x = images.permute(0, 2, 3, 1).contiguous()
    for embed, stage in zip(tower.convs, tower.blocks, strict=True):
        x = run(patch_embedding, embed, x)
        for pair in stage:
            for block in (pair.spatial_block, pair.channel_block):
                x = run(davit_block, block, x, drop_path_scales(block, x))
    return x.permute(0, 3, 1, 2)


def vision_tower(florence: Any, run: Runner, images: Tensor) -> Any:
    tower = florence.get_submodule(TOWER)
    features: Any
    if cpu.on_plain_cpu(images) and not run.compile:
        features = cpu.few_images_at_a_time(lambda few: davit(tower, few, run), images)
    else:
        features = davit(tower, images, run)
    return BaseModelOutputWithPooling(features)


# BART. The encoder's tokens are [B, S, d]. The decoder's are packed as [T, d], and have a Grid.


def dropout(x: Tensor, chance: float, training: bool) -> Tensor:
    if training and chance and cpu.on_plain_cpu(x):
        return cpu.dropout(x, chance)
    return F.dropout(x, chance, training)


def attention(module: Any, x: Tensor, source: Tensor, grid: Grid | None) -> Tensor:
    """x attends to `source`. Padding needs no mask: it lies at a row's end, where causal attention
    does not look, and the encoder has none."""

    def heads(tokens: Tensor) -> Tensor:  # -> [B, heads, L or S, d / heads]
        if grid is not None and tokens.ndim == 2:
            tokens = grid.spread(tokens)
        return tokens.unflatten(-1, (module.num_heads, -1)).transpose(1, 2)

    q = heads(module.q_proj(x))
    k = heads(module.k_proj(source))
    v = heads(module.v_proj(source))
    chance = module.dropout if module.training else 0.0
    if chance and cpu.on_plain_cpu(q):
        lengths = grid.lengths if grid else None
        out = cpu.attend_with_dropout(q, k, v, chance, module.is_causal, lengths)
    else:
        out = F.scaled_dot_product_attention(q, k, v, dropout_p=chance, is_causal=module.is_causal)
    out = out.transpose(1, 2).flatten(2)
    return module.out_proj(out if grid is None else grid.pack(out))


def bart_layer(layer: Any, x: Tensor, memory: Tensor | None, grid: Grid | None) -> Tensor:
    """An encoder layer or, given the encoder's output as `memory`, a decoder layer."""

    def add(x: Tensor, update: Tensor) -> Tensor:
        return x + dropout(update, layer.dropout, layer.training)

    x = layer.self_attn_layer_norm(add(x, attention(layer.self_attn, x, x, grid)))
    if memory is not None:
        x = layer.encoder_attn_layer_norm(add(x, attention(layer.encoder_attn, x, memory, grid)))
    hidden = dropout(layer.activation_fn(layer.fc1(x)), layer.activation_dropout, layer.training)
    return layer.final_layer_norm(add(x, layer.fc2(hidden)))


def add_positions(stack: Any, embeds: Tensor, positions: Tensor) -> Tensor:
    if stack.training and stack.layerdrop:
        raise Disagreement("the model has LayerDrop")
    table = stack.embed_positions
    x = stack.layernorm_embedding(embeds + F.embedding(positions + table.offset, table.weight))
    return dropout(x, stack.dropout, stack.training)


def encoder(florence: Any, run: Runner, embeds: Tensor) -> Any:
    """[B, S, d] -> [B, S, d]."""
    stack = florence.get_submodule(ENCODER)
    x: Any = add_positions(stack, embeds, torch.arange(embeds.shape[1], device=embeds.device))
    for layer in stack.layers:
        x = run(bart_layer, layer, x, None, None)
    return BaseModelOutput(x)


def decoder(florence: Any, run: Runner, grid: Grid, tokens: Tensor, memory: Tensor) -> Any:
    """Tokens [B, L] -> the last states [B, L, d]. Those of the padding mean nothing."""
    stack = florence.get_submodule(DECODER)
    longest = tokens.shape[1]
    packed = grid.pack(F.pad(tokens, (0, grid.mask.shape[1] - longest)))
    x = add_positions(stack, stack.embed_tokens(packed), grid.positions())
    for layer in stack.layers:
        x = run(bart_layer, layer, x, memory, grid)
    states: Any = grid.spread(x)[:, :longest]
    return BaseModelOutput(states)
