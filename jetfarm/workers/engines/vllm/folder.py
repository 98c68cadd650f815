"""vLLM's ExampleConnector, made safe to serve with. It runs in the engine core, and in each of the model's processes.

The original finds pages by their tokens alone, so tenants would share them. It saves a prompt after its first step,
finished or not; ends the engine on a missing file; trusts a damaged one; and deletes nothing. Here each hand-over has
a file of its own for each of the model's processes, with a record for each block: a CRC-32, then every layer's page.
"""

import contextlib
import logging
import os
import secrets
import threading
import time
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorMetadata, KVConnectorTransferResults
from vllm.distributed.kv_transfer.kv_connector.v1.example_connector import ExampleConnector
from vllm.distributed.parallel_state import get_world_group

from jetfarm.workers.engines.vllm.jobs import HELD_TOKENS

log = logging.getLogger(f"vllm.{__name__}")  # only vLLM's logger has a handler in these processes

STEP_BYTES = 64 << 20  # about the most that is loaded between two of the decoder's steps
_CRC_BYTES = 4
_FILES = "jetfarm-*.kv"


@dataclass(slots=True)
class _File:
    """It holds a prompt's blocks from `first` to `stop`."""

    name: str
    first: int
    stop: int


@dataclass(slots=True)
class _Copy:
    file: _File
    blocks: list[tuple[int, int]]  # each one's place in the prompt, and in this engine's cache


@dataclass
class _Orders(KVConnectorMetadata):  # type: ignore[misc]
    """From the scheduler to the model's processes, for one step."""

    saves: list[_Copy] = field(default_factory=list)
    loads: dict[str, _Copy] = field(default_factory=dict)  # by request
    removals: list[_File] = field(default_factory=list)


class FolderConnector(ExampleConnector):  # type: ignore[misc]
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._orders = _Orders()
        self._saving: dict[str, tuple[Any, _File]] = {}  # by request
        self._saved: dict[str, int] = {}
        self._loading: dict[str, Iterator[int]] = {}

    # The scheduler's side

    def on_new_request(self, request: Any) -> None:
        if (parameters := request.kv_transfer_params) and parameters.get("do_remote_decode"):
            # The decoder must compute the last token, and takes only whole blocks.
            first, stop = (count // self._block_size for count in (parameters[HELD_TOKENS], request.num_tokens - 1))
            self._saving[request.request_id] = (request, _File(secrets.token_hex(16), first, stop))
            self._saved[request.request_id] = first

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int, bool]:
        file = _offered(request)
        if file and file.first <= num_computed_tokens // self._block_size < file.stop:
            # Between steps, so that no step runs on a page that then fails its check.
            return file.stop * self._block_size - num_computed_tokens, True
        return 0, False

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        if file := _offered(request):
            request.kv_transfer_params = None
            if num_external_tokens:
                start = file.stop - num_external_tokens // self._block_size
                places = list(enumerate(blocks.blocks[0]))[start : file.stop]
                # Those behind a sliding window are all one placeholder.
                wanted = [(place, block.block_id) for place, block in places if not block.is_null]
                self._orders.loads[request.request_id] = _Copy(file, wanted)
            else:
                self._orders.removals.append(file)

    def build_connector_meta(self, scheduler_output: Any) -> _Orders:
        for name, (request, file) in self._saving.items():
            if scheduled := scheduler_output.num_scheduled_tokens.get(name):
                start, stop = self._saved[name], (request.num_computed_tokens + scheduled) // self._block_size
                if start < (stop := min(stop, file.stop)):
                    places = list(enumerate(self._kv_cache_manager.get_block_ids(name)[0]))
                    self._orders.saves.append(_Copy(file, places[start:stop]))
                    self._saved[name] = stop
        orders, self._orders = self._orders, _Orders()
        return orders

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, dict[str, Any] | None]:
        file = _offered(request)
        if request.request_id in self._saving:
            file = self._saving.pop(request.request_id)[1]
            del self._saved[request.request_id]
            if request.num_output_tokens:
                return False, {"do_remote_prefill": True, "file": [file.name, file.first, file.stop]}
        if file:
            self._orders.removals.append(file)
        return False, None

    # The model's side

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        # Whole blocks are copied, since what lies where in one is the attention backend's affair.
        blocks = self._kv_cache_config.num_blocks
        layers = [kv_caches[name].view(torch.uint8) for name in sorted(kv_caches)]
        self._layers = [torch.unflatten(layer, 0, (blocks, -1)) for layer in layers]
        self._sizes = [layer[0].numel() for layer in self._layers]
        self._record_bytes = _CRC_BYTES + sum(self._sizes)
        backends = sorted(backend.get_name() for backend in get_current_attn_backends(self._vllm_config))
        self._form = zlib.crc32(repr([backends, [layer.shape[1:] for layer in self._layers]]).encode())
        self._rank = get_world_group().rank
        threading.Thread(target=self._sweep, name="jetfarm-sweeper", daemon=True).start()

    def save_kv_layer(self, *args: Any, **kwargs: Any) -> None:
        """All layers are saved at once, after the step."""

    def wait_for_save(self) -> None:
        orders = self._get_connector_metadata()
        for copy in orders.saves:
            try:
                self._save(copy)
            except FileNotFoundError:
                pass  # it failed at an earlier step
            except OSError as error:
                log.error("Cannot save a prompt's pages, so its decoder will compute them: %s", error)
                self._remove(copy.file)
        for file in orders.removals:
            self._remove(file)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        self._loading |= {name: self._load(copy) for name, copy in self._get_connector_metadata().loads.items()}

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        """A load fails whole. vLLM could go on from a bad block, but a sliding window would then lack earlier ones."""
        results, room = KVConnectorTransferResults(), STEP_BYTES
        for name, load in list(self._loading.items()):
            try:
                for size in load:
                    if (room := room - size) <= 0:
                        return results
            except OSError as error:
                log.error("Cannot load a prompt's pages, so they are computed here: %s", error)
                results.failed_recving.add(name)
            results.finished_recving.add(name)
            del self._loading[name]
        return results

    def _save(self, copy: _Copy) -> None:
        path, begins = self._path(copy.file), copy.blocks[0][0] == copy.file.first
        size = (copy.file.stop - copy.file.first) * self._record_bytes
        flags = os.O_WRONLY | os.O_NOFOLLOW | (os.O_CREAT | os.O_EXCL) * begins
        with open(os.open(path, flags, 0o600), "wb") as file:
            if begins:
                file.truncate(size)  # before the count, so that two workers cannot both take the last room
                limit_mb = self._kv_transfer_config.kv_connector_extra_config["max_storage_mb"]
                if sum(status.st_size for _, status in self._files()) > limit_mb << 20:
                    raise OSError(f"{path.parent} would hold over {limit_mb:,} MiB. Raise `max_storage_mb`.")
            file.seek((copy.blocks[0][0] - copy.file.first) * self._record_bytes)
            for place, block in copy.blocks:
                pages = torch.cat([layer[block].flatten() for layer in self._layers]).cpu().numpy().data
                file.write(self._crc(copy.file, place, pages))
                file.write(pages)

    def _load(self, copy: _Copy) -> Iterator[int]:
        """Yields each block's size. Raises OSError."""
        record = bytearray(self._record_bytes)
        pages = torch.split(torch.frombuffer(record, dtype=torch.uint8)[_CRC_BYTES:], self._sizes)
        try:
            with self._path(copy.file).open("rb") as file:
                for place, block in copy.blocks:
                    file.seek((place - copy.file.first) * len(record))
                    whole = file.readinto(record) == len(record)
                    if not whole or record[:_CRC_BYTES] != self._crc(copy.file, place, memoryview(record)[_CRC_BYTES:]):
                        raise OSError(f"block {place} of {file.name} is damaged")
                    for layer, page in zip(self._layers, pages, strict=True):
                        layer[block].copy_(page.view(layer.shape[1:]))
                    yield len(record)
        finally:
            self._remove(copy.file)

    def _crc(self, file: _File, place: int, pages: memoryview) -> bytes:
        """It also fails for a record of another file, place or attention backend."""
        return zlib.crc32(pages, zlib.crc32(f"{file.name} {place}".encode(), self._form)).to_bytes(_CRC_BYTES)

    def _path(self, file: _File) -> Path:
        return Path(self._storage_path, _FILES.replace("*", f"{file.name}-{self._rank}"))

    def _remove(self, file: _File) -> None:
        with contextlib.suppress(OSError):
            self._path(file).unlink()

    def _files(self) -> Iterator[tuple[Path, os.stat_result]]:
        for path in Path(self._storage_path).glob(_FILES):
            with contextlib.suppress(FileNotFoundError):
                yield path, path.stat()

    def _sweep(self) -> None:
        """For the files of workers that died, and of jobs that were cancelled."""
        lease_s = self._kv_transfer_config.kv_connector_extra_config["kv_lease_duration"]
        while True:
            with contextlib.suppress(OSError):
                for path, status in self._files():
                    if status.st_mtime + lease_s < time.time():
                        with contextlib.suppress(OSError):
                            path.unlink()
            time.sleep(lease_s / 30)


def _offered(request: Any) -> _File | None:
    parameters = request.kv_transfer_params
    return _File(*parameters["file"]) if parameters and "file" in parameters else None
