"""One of two CPU ranks that split the backbone. Prints its largest error on a reference case's logits."""

import gc
import sys

import torch
import torch.distributed as dist

from diptych.layers.backend import Backend
from diptych.layers.batch import Row, SpanBatch
from diptych.layers.loading import load
from diptych.models import open_family
from diptych.models.hunyuan_image3.sequence import Tokens
from diptych.options import Options
from diptych.parallel import Group, Layout
from support import Case, difference


def error(folder, group):
    checkpoint, build = open_family(folder, Options())
    model, cpu = build(Backend(layout=Layout(group))), torch.device("cpu")
    load(model.destinations(), checkpoint.tensors(), cpu)
    backbone, case = model.networks.requires_grad_(False).backbone, Case("t2t")
    assert backbone.layers[0].mlp.down.values.shape == (9, 64, 16)

    tokens = Tokens(tuple(case.text["prompt_ids"]))
    hidden = backbone(backbone.embed(torch.tensor(tokens.ids)), SpanBatch.pack([Row(tokens.positions())], cpu))
    return difference(backbone.logits(hidden[-1:])[0], case.tensors["text.prefill_logits"])


rank, folder, rendezvous = int(sys.argv[1]), sys.argv[2], sys.argv[3]
dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)
print(error(folder, Group(rank, 2, dist.group.WORLD)))
# Gloo's threads run until nothing refers to their group, and every layer does. A thread that frees
# its last tensor while the interpreter shuts down aborts the process.
gc.collect()
dist.destroy_process_group()
