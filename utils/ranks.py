"""The processes of a job that torchrun started. Alone, a process is the only rank of its own."""

import hashlib
import logging
import os
import re
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import distributed

from utils.messages import UserError, first_line, log

Value = TypeVar("Value")

START_SECONDS = 1800
LOST_PEER = re.compile(r"Connection (closed|reset) by peer|Broken pipe|Timed out waiting")


def rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def world_size() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def job_id() -> str | None:
    """The same in each of torchrun's attempts, and another for each launch."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    logs = os.environ.get("TORCHELASTIC_ERROR_FILE", "").partition("attempt_")[0]
    return hashlib.sha256(f"{os.getppid()} {logs}".encode()).hexdigest()[:16]


def _fresh_name(store: distributed.Store, own: int, world: int) -> str:
    """One that all ranks agree on. After a restart, the store still has the dead ranks' addresses,
    and machines need not have counted the restarts alike.
    """
    name = uuid.uuid4().hex
    if own:
        store.set(f"frcnn/asks/{own}", name)
        agreed = store.get(f"frcnn/answer/{name}").decode()
        store.add(agreed, 1)
        return agreed
    deadline = time.monotonic() + START_SECONDS
    while store.add(name, 0) < world - 1:
        if time.monotonic() > deadline:
            raise UserError("the job's other processes did not start")
        for other in range(1, world):
            asker = store.get(f"frcnn/asks/{other}").decode()
            store.set(f"frcnn/answer/{asker}", name)
        time.sleep(0.05)
    return name


@contextmanager
def joined(device: torch.device) -> Iterator[None]:
    """Meet the job's other processes, if it has any. Only the first one then logs."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    store, own, world = next(distributed.rendezvous("env://"))
    store = distributed.PrefixStore(_fresh_name(store, own, world), store)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, store=store, rank=own, world_size=world)
    if own:
        log.setLevel(logging.ERROR)
    try:
        yield
    except RuntimeError as error:
        known = LOST_PEER.search(str(error))
        if not (known or isinstance(error, distributed.DistError)):
            raise
        cause = known[0] if known else first_line(error)
        raise UserError(f"rank {own} lost another process of the job: {cause}") from None
    distributed.destroy_process_group()


def gather(value: Value) -> list[Value]:
    """Every rank's value, on every rank."""
    values: list[Any] = [value] * world_size()
    if len(values) > 1:
        distributed.all_gather_object(values, value)
    return values


def on_first(work: Callable[[], Value]) -> Value:
    """The first rank does the work, and all get its result."""
    return gather(None if rank() else work())[0]  # type: ignore[return-value]


def on_any(*conditions: bool) -> list[bool]:
    """Whether each holds on some rank. It never waits for a GPU."""
    votes = torch.tensor(conditions, dtype=torch.int32)
    if world_size() > 1:
        distributed.all_reduce(votes)
    return votes.bool().tolist()
