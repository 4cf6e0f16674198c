"""The baseline for HunyuanImage-3.0: transformers' layer of the same shapes, with grouped experts and a dense mask."""

from collections.abc import Iterator
from types import SimpleNamespace

import torch
from torch import Tensor

from diptych.bench.figures import Figure, import_baseline, time_calls
from diptych.models.hunyuan_image3.config import Config, at_layer


@torch.no_grad()
def baseline(config: Config, prefix: int, image_tokens: int, device: torch.device) -> Iterator[Figure]:
    """Time one bfloat16 layer and multiply by the number of layers, since the whole model does not fit on one GPU."""
    transformers = import_baseline("transformers")
    from transformers.models.hunyuan_v1_moe.modeling_hunyuan_v1_moe import HunYuanMoEV1DecoderLayer

    reference_config = transformers.HunYuanMoEV1Config(
        hidden_size=config.hidden_size,
        intermediate_size=at_layer(config.moe_intermediate_size, 0),
        num_attention_heads=config.num_attention_heads,
        num_key_value_heads=config.num_key_value_heads,
        head_dim=config.attention_head_dim,
        num_experts=config.num_experts,
        moe_topk=at_layer(config.moe_topk, 0),
        attn_implementation="sdpa",
        experts_implementation="grouped_mm",
    )
    with device:
        layer = HunYuanMoEV1DecoderLayer(reference_config, 0).to(torch.bfloat16).eval()
    layer.mlp.gate.float()
    for weight in layer.parameters():
        if weight.ndim > 1:
            weight.normal_(std=weight.shape[-1] ** -0.5)

    def randn(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=device)

    def layer_ms(rows: int, tokens: int) -> list[float]:
        x, angles = randn(rows, tokens, config.hidden_size), randn(rows, tokens, config.attention_head_dim)
        prefix_kv = randn(rows, config.num_key_value_heads, prefix, config.attention_head_dim)
        cache = SimpleNamespace(
            update=lambda k, v, *_, **__: (torch.cat([prefix_kv, k], 2), torch.cat([prefix_kv, v], 2))
        )
        mask = torch.ones(rows, 1, tokens, prefix + tokens, dtype=torch.bool, device=device)
        arguments = {
            "attention_mask": mask,
            "past_key_values": cache,
            "position_embeddings": (angles.cos(), angles.sin()),
        }
        return [1e3 * seconds for seconds in time_calls(lambda: layer(x, **arguments), 20, device)]

    step, layers = layer_ms(2, 1 + image_tokens), config.num_hidden_layers
    yield Figure("transformers: one layer of a guided step", "ms", step)
    yield Figure(f"transformers: guided step (layer x {layers})", "ms", [layers * ms for ms in step])
    yield Figure(f"transformers: AR token (layer x {layers})", "ms", [layers * ms for ms in layer_ms(1, 1)])
