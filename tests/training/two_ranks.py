"""A training job for `torchrun`. Its argument names the scene; rank 1 gets the bad batch."""

import contextlib
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import tensor_contracts as tc
from tests.expect import violation
from tests.training.networks import Around, Signs, sgd, train


def ddp(model):
    return DistributedDataParallel(model)


def fsdp(model):
    mesh = init_device_mesh("cpu", (2,))
    for layer in model.children():
        if isinstance(layer, nn.Linear):
            fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def made(function=torch.tanh):
    torch.manual_seed(0)
    model = Around(function)
    model.first.bias.requires_grad_(False).zero_()
    return model


def batches(bad=None):
    generator = torch.Generator().manual_seed(dist.get_rank())
    found = [torch.randn(6, 4, generator=generator) for _ in range(3)]
    if bad is not None and dist.get_rank() == 1:
        found[1] = bad
    return found


def fit(model, bad=None, context=tc.watch, given=True):
    optimizer = sgd(model)
    with context(model, optimizer if given else None):
        return train(model, optimizer, batches(bad))


def survivable():
    """Every check after which both ranks can go on, in one job."""
    rank = dist.get_rank()
    contracted = tc.contract("self.dtype[b 4] @self finite", returns="float[b 3] finite")
    for wrap in (ddp, fsdp):
        expected = fit(wrap(made()), context=lambda *_: contextlib.nullcontext())
        assert fit(wrap(contracted(made()))) == expected
        assert fit(wrap(made()), given=False) == expected
        for function, bad, says in (
            (torch.tanh, torch.full((6, 4), torch.nan), "input x holds NaN"),
            (lambda x: torch.log(x + 50), torch.full((6, 4), 1e4), "body.middle"),
            (lambda x: x.abs().sqrt(), torch.zeros(6, 4), "body.middle"),
        ):
            for given in (True, False) if says == "body.middle" and not bad.any() else (True,):
                told = [f"at step 2 on rank {rank}", says if rank else "came from rank 1"]
                with violation("", says=told):
                    fit(wrap(made(function)), bad, given=given)
                dist.barrier()

    model = fsdp(Signs())
    with violation("Signs", "shape", "4 rows into 16"), tc.watch(model), torch.no_grad():
        for _ in range(2):
            model(torch.rand(4, 3, 52, 52))
    model = ddp(Signs())
    with violation("Signs", "shape", "4 rows into 16"), tc.watch(model), torch.no_grad():
        model(torch.rand(4, 3, 52, 52))

    weight = fsdp(made()).first.weight
    assert weight.to_local().shape == (4, 4)
    tc.check(weight, "float32[8 4] @cpu finite")
    with violation("value", "shape", [f"on rank {rank}", "float32[8 4]"]):
        tc.check(weight, "float32[4 4]")
    rows = distribute_tensor(torch.ones(6, 4), weight.device_mesh, [Shard(0)])
    assert tc.contract("float[6 d]", returns="float[6 d] in [0, 1]")(lambda x: x / 2)(
        rows
    ).shape == (6, 4)
    print(f"rank {rank} passed", flush=True)


SCENES = {
    "survivable": survivable,
    "ddp-watch": lambda: fit(ddp(made()), torch.zeros(6, 5)),
    "fsdp-contract": lambda: fit(fsdp(tc.contract("float[b 4]")(made())), torch.zeros(6, 5)),
}

if __name__ == "__main__":
    dist.init_process_group("gloo")
    SCENES[sys.argv[1]]()
    dist.destroy_process_group()
