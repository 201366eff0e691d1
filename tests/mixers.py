"""The mixers of the `transformers` package, with the keywords that load each as our block."""

import torch
from transformers import Mamba2Config, MambaConfig, Qwen3NextConfig
from transformers.models.mamba.modeling_mamba import MambaMixer
from transformers.models.mamba2.modeling_mamba2 import Mamba2Mixer
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextGatedDeltaNet

import lodtensor as lt


def mamba(width, **options):
    mixer = MambaMixer(MambaConfig(hidden_size=width, num_hidden_layers=1, **options), 0)
    return mixer, lambda: lt.nn.Mamba.from_state_dict(mixer.state_dict())


def mamba2(width, head_dim, n_groups, **options):
    heads = 2 * width // head_dim
    config = Mamba2Config(
        hidden_size=width, num_heads=heads, head_dim=head_dim, n_groups=n_groups, **options
    )
    mixer, given = (
        Mamba2Mixer(config, 0),
        {"n_groups": n_groups, "time_step_limit": config.time_step_limit},
    )
    return mixer, lambda: lt.nn.Mamba2.from_state_dict(mixer.state_dict(), **given)


def gated_delta_net(width, keys, values, **given):
    """`keys` and `values` are (heads, width of one)."""
    config = Qwen3NextConfig(
        hidden_size=width,
        linear_num_key_heads=keys[0],
        linear_key_head_dim=keys[1],
        linear_num_value_heads=values[0],
        linear_value_head_dim=values[1],
    )
    mixer = Qwen3NextGatedDeltaNet(config, 0)
    return mixer, lambda: lt.nn.GatedDeltaNet.from_state_dict(mixer.state_dict(), **given)


def pair(make, *arguments, **options):
    """A mixer in which no two weights are alike, and our block with the same ones."""
    torch.manual_seed(0)
    mixer, load = make(*arguments, **options)
    with torch.no_grad():
        for weight in mixer.parameters():
            weight += 0.1 * torch.randn_like(weight)
    return mixer.eval(), load()
