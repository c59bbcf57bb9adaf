"""A pickled checkpoint's tensors and containers, with nothing that it names imported or run."""

import io
import pickle
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from types import SimpleNamespace
from typing import IO, Any

import torch

SYSTEM_MODULES = ("os", "posix", "nt", "sys")


class SystemCallError(Exception):
    """No checkpoint has an honest reason to reach for the operating system."""


class Inert(dict[Any, Any]):
    """Takes the place of whatever a pickle asks for beside tensors. It only keeps items."""

    __hash__ = object.__hash__  # type: ignore[assignment]
    is_module = False
    dtype = torch.uint8  # torch asks this of the type that stands for an untyped storage.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __call__(self, *args: Any) -> "Inert":
        return Inert()

    def __setstate__(self, state: Any) -> None:
        self.is_module = isinstance(state, dict) and "_parameters" in state

    def extend(self, items: list[Any]) -> None:
        self.update(enumerate(items, len(self)))


def unpickle(file: IO[bytes]) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            # It also refuses the archives (TorchScript, tar) that torch would otherwise open.
            return torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            # torch's restricted loader knows few types, and only protocol 2.
            is_archive = zipfile.is_zipfile(file)
            file.seek(0)
            content = torch.serialization.MAGIC_NUMBER if is_archive else _Unpickler(file).load()
            if content != torch.serialization.MAGIC_NUMBER:
                return content
            file.seek(0)
            return torch.load(file, "cpu", _PICKLE, weights_only=False)


_BUILDERS: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": OrderedDict,
    "torch._utils._rebuild_tensor": torch._utils._rebuild_tensor,
    "torch._utils._rebuild_tensor_v2": torch._utils._rebuild_tensor_v2,
    "torch._utils._rebuild_tensor_v3": torch._utils._rebuild_tensor_v3,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": lambda tensor, *_: tensor,
    "torch._tensor._rebuild_from_type_v2": lambda build, _, arguments, __: build(*arguments),
    # How `pickle.dump` stores a tensor. Protocol 2 has no bytes, and spells them as text.
    "torch.storage._load_from_bytes": lambda stored: unpickle(io.BytesIO(stored)),
    "_codecs.encode": lambda text, _: str.encode(text, "latin1"),
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module in SYSTEM_MODULES:
            raise SystemCallError(f"{module}.{name}")
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        # A pickle can set attributes on a function that it is handed, but not on such a class.
        build = _BUILDERS.get(f"{module}.{name}")
        return type("StandIn", (Inert,), {"__new__": lambda _, *a: build(*a)} if build else {})


_PICKLE = SimpleNamespace(
    __name__=__name__, Unpickler=_Unpickler, load=lambda file, **how: _Unpickler(file, **how).load()
)
