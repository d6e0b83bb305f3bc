"""The names, types and shapes in a checkpoint's safetensors files."""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Annotated

import msgspec

from stallscope.errors import InputError
from stallscope.models import store as stores
from stallscope.models.store import MAX_HEADER_BYTES, MAX_SHARDS, Store

SUFFIX = ".safetensors"

_SINGLE_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"
# A second copy of the weights in another layout, and weights that are not the model's.
_OTHERS = ("consolidated", "adapter")
_MAX_TENSORS = 2_000_000
_READERS = 8
_BITS = {
    "F4": 4,
    **dict.fromkeys(("F6_E2M3", "F6_E3M2"), 6),
    **dict.fromkeys(("BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0"), 8),
    **dict.fromkeys(("F8_E4M3FNUZ", "F8_E5M2FNUZ"), 8),
    **dict.fromkeys(("U16", "I16", "F16", "BF16"), 16),
    **dict.fromkeys(("U32", "I32", "F32"), 32),
    **dict.fromkeys(("U64", "I64", "F64"), 64),
}

Extent = Annotated[int, msgspec.Meta(ge=0, le=2**48)]


class Tensor(msgspec.Struct, frozen=True, gc=False):
    dtype: str
    shape: Annotated[tuple[Extent, ...], msgspec.Meta(max_length=8)]
    data_offsets: tuple[Extent, Extent]

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def size_bytes(self) -> int:
        return self.data_offsets[1] - self.data_offsets[0]


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def checkpoint_files(store: Store) -> list[str]:
    """Empty if there is no checkpoint. Files in folders, such as `original/`, are copies."""
    names = [name for name in store.names() if "/" not in name]
    if _SINGLE_FILE in names:
        return [_SINGLE_FILE]
    if indexed := indexed_files(store):
        return indexed
    found = [name for name in names if name.endswith(SUFFIX) and not name.startswith(_OTHERS)]
    return sorted({shard for name in found for shard in stores.shards_of(name)})


def indexed_files(store: Store) -> list[str]:
    if _INDEX_FILE not in store.names():
        return []
    document = stores.read_json(store, _INDEX_FILE, MAX_HEADER_BYTES)
    return sorted(set(stores.checked(document, _Index, _INDEX_FILE).weight_map.values()))


def read_tensors(store: Store, files: list[str]) -> tuple[dict[str, Tensor], list[str]]:
    """All tensors by name, and caveats."""
    if len(files) > MAX_SHARDS:
        raise InputError(f"it has {len(files):,} shards; the limit is {MAX_SHARDS:,}")
    stores.require_shards(store, files, "; name config.json itself to use the config alone")
    tensors: dict[str, Tensor] = {}
    caveats: list[str] = []
    pool = ThreadPoolExecutor(_READERS)
    try:
        for found, said in pool.map(partial(_read_header, store), files):
            if twice := tensors.keys() & found.keys():
                raise InputError(f"two files hold {min(twice)[:200]}; name the one to read")
            tensors |= found
            caveats += said
            if len(tensors) > _MAX_TENSORS:
                raise InputError(f"it has more tensors than the limit of {_MAX_TENSORS:,}")
    finally:
        pool.shutdown(cancel_futures=True)
    return tensors, caveats


def _read_header(store: Store, name: str) -> tuple[dict[str, Tensor], list[str]]:
    with store.open(name) as file:
        length = int.from_bytes(file.read(8), "little")
        if not 2 <= length <= MAX_HEADER_BYTES:
            raise InputError(
                f"{name} is not a safetensors file, or its header is larger than the limit of "
                f"{MAX_HEADER_BYTES >> 20} MiB"
            )
        header = file.read(length)
    if len(header) < length:
        raise InputError(f"{name} is cut off inside its header; download it again")
    tensors = _parse(header, name)
    data_bytes = max((tensor.data_offsets[1] for tensor in tensors.values()), default=0)
    return tensors, stores.cut_short(store, name, 8 + length + data_bytes)


def _parse(header: bytes, name: str) -> dict[str, Tensor]:
    decoder = msgspec.json.Decoder(Tensor)
    try:
        entries = msgspec.json.decode(header, type=dict[str, msgspec.Raw])
        entries.pop("__metadata__", None)
        tensors = {key: decoder.decode(entry) for key, entry in entries.items()}
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{name} has a damaged header: {error}") from error
    for key, tensor in tensors.items():
        if tensor.dtype not in _BITS:
            raise InputError(f"{name}: the type {tensor.dtype[:20]} is not understood")
        if tensor.elements * _BITS[tensor.dtype] != 8 * tensor.size_bytes:
            raise InputError(f"{name} has a damaged header: {key[:200]} does not fit its shape")
    return tensors
