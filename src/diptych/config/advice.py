"""A file that asks for something slow or surprising is obeyed, with a word on what would be better."""

from collections.abc import Mapping

from diptych.config.layer import OPTION, OVERRIDE, STAGE_CONFIGS, ConfigEntries
from diptych.config.notes import Notes
from diptych.config.options import Phase

# The value, what it costs, and the flag that undoes it.
_SLOW = {
    "enforce_eager": (True, "turns CUDA graphs off, which makes decoding several times slower", "--no-enforce-eager"),
    "enable_prefix_caching": (False, "has each request read the system prompt again", "--enable-prefix-caching"),
    "kv_reuse": (False, "has each phase and guidance branch read the prompt again", "--kv-reuse"),
    "max_num_seqs": (1, "runs requests one at a time, though decoding many costs little more", "--max-num-seqs 16"),
    "vae_use_tiling": (True, "saves memory but slows the VAE", "--no-vae-use-tiling"),
    "guidance_scale": (
        0,
        "turns guidance off, which suits only distilled models",
        "--guidance-scale 5 (GLM-Image: 1.5)",
    ),
}


def advise(phases: Mapping[Phase, ConfigEntries], notes: Notes) -> None:
    for name, (value, cost, flag) in _SLOW.items():
        for entries in phases.values():
            entry = entries.get(name)
            if entry and entry.value == value and entry.strength not in (OPTION, OVERRIDE):
                firm = entry.strength >= STAGE_CONFIGS and name != "guidance_scale"
                better = f"pass the file as --deploy-config with {flag}" if firm else f"pass {flag}"
                notes.warn(f"{entry} {cost}. Remove it, or {better}.")
                break
