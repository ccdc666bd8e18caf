"""Where a server reads new weights from, and the check that it has taken them."""

import hashlib
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import mkdtemp

import psutil
import torch
from safetensors import safe_open

from fgrpo.errors import FgrpoError
from fgrpo.storage.files import discard

SHARED_MEMORY = Path("/dev/shm")
_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_EMPTY = hashlib.sha256().hexdigest()  # of a layer that a CPU has packed away


@contextmanager
def staging_folder(on_disk: Path, size: int, shared_memory: bool) -> Iterator[Path]:
    """Yield a folder for `size` bytes, which is removed afterwards. It is in shared memory if they fit."""
    folder, prefix = on_disk, f"fgrpo-{hashlib.sha256(bytes(on_disk)).hexdigest()[:12]}-"
    with suppress(OSError):
        for remnant in SHARED_MEMORY.glob(f"{prefix}*") if shared_memory else ():  # of a run that was killed
            shutil.rmtree(remnant, ignore_errors=True)
        # The weights are in this process's memory too while they are written, and other runs need room.
        if (
            shared_memory
            and 3 * size < psutil.virtual_memory().available
            and 1.5 * size < shutil.disk_usage(SHARED_MEMORY).free
        ):
            folder = Path(mkdtemp(prefix=prefix, dir=SHARED_MEMORY))
    discard(on_disk)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def file_checksums(folder: Path) -> dict[str, str]:
    """Return the SHA-256 of each saved tensor, with the layers that vLLM fuses joined under its names."""
    files: dict[str, Path] = {}
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            files |= dict.fromkeys(file.keys(), path)
    parts = {name: [name] for name in files}
    for fused, layers in _FUSED.items():
        for name in [name for name in files if f".{layers[0]}." in name]:
            if {*(joined := [name.replace(layers[0], layer) for layer in layers])} <= files.keys():
                parts = {key: own for key, own in parts.items() if key not in joined}
                parts[name.replace(layers[0], fused)] = joined

    def checksum(names: list[str]) -> str:
        digest = hashlib.sha256()
        for name in names:
            with safe_open(files[name], "pt") as file:
                digest.update(file.get_tensor(name).reshape(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()

    with ThreadPoolExecutor(8) as pool:
        return dict(zip(parts, pool.map(checksum, parts.values()), strict=True))


class SyncCheck:
    """A server may shard, pad, pack or quantize a weight, so each sync shows which it holds as sent."""

    def __init__(self) -> None:
        self._as_sent: set[str] = set()
        self._sent: Mapping[str, str] = {}
        self._served: Mapping[str, str] = {}

    def check(self, sent: Mapping[str, str], served: Mapping[str, str]) -> None:
        """Stop if a weight that once matched does not, or if ours have changed and a replica's have not."""
        names = {key: re.sub(r"^(\w+:)*", "", key) for key in served}
        equal = {key for key, name in names.items() if served[key] == sent.get(name)}
        stale = sorted(self._as_sent - equal)
        by_replica = defaultdict(list)
        for key, name in names.items() if self._sent and sent != self._sent else ():
            moved = name not in sent or sent[name] != self._sent[name]
            if moved and served[key] != _EMPTY:
                by_replica[key.removesuffix(name).partition(":")[0]].append(key)
        for keys in by_replica.values():
            known = any(names[key] in sent for key in keys) or not self._as_sent
            stale += keys * (known and all(served[key] == self._served.get(key) for key in keys))
        if stale:
            raise FgrpoError(
                f"The vLLM server is not sampling from the weights that were sent to it: after a reload, "
                f"{len(set(stale))} "
                f"of its checksums are wrong, such as that of {stale[0]}. Check its log, restart it and "
                f"resume."
            )
        self._as_sent, self._sent, self._served = self._as_sent | equal, sent, served
