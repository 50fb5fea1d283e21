from collections.abc import Callable
from typing import Any, TypedDict, final, type_check_only

@final
@type_check_only
class Handle:
    """Owns an SgbEngine."""

@type_check_only
class Info(TypedDict):
    name: str
    architecture: str
    arithmetic: str
    fp8_arithmetic: str
    verified: bool
    kernels: int

def create(
    device: int, threads: int, nvrtc_path: str | None, log: Callable[[str, int, int], None], /
) -> Handle:
    """Makes an engine with no scratch, which compiles kernels as calls need them."""

def delta_state_bytes(descriptor: bytes, /) -> int: ...
def info(engine: Handle, /) -> Info: ...
def layer(
    operation: int,
    tier: int,
    addresses: tuple[int, int, int, int],
    sizes: tuple[int, int, int],
    dtype: int,
    /,
) -> bytes:
    """The SgbProduct of one of a layer's GEMMs, from the fields of SgbGemm."""

def run(
    engine: Handle,
    call: tuple[str, bytes],
    stream: int,
    allocate: Callable[[int], tuple[object, int, int]] | None,
    pool: int = 0,
    /,
) -> None:
    """Plans and runs an operation, given as a function of `_c` gives it.

    `allocate` gets the workspace bytes that the plan wants, and gives an owner, an address and a
    size. The owner is dropped once the work is enqueued. A stream of 0 is CUDA's default stream.
    A `pool` is the address of GOMP_parallel, whose threads a CPU engine then uses.
    """

def unclaimed_kernels(engine: Handle, call: tuple[str, bytes], /) -> list[tuple[str, int, int]]:
    """Those of the call that nobody has begun to compile. Each starts with its name."""

def compile_ahead(engine: Handle, kernel: tuple[str, int, int], /) -> bool:
    """See sgb_compile_ahead() in loading.h."""

def sgb(*arguments: bytes) -> int:
    """Runs the command, which may also exit the process."""

def synchronize(engine: Handle, /) -> None: ...
def version() -> str: ...
def gated_kernel(functor: int, python: int, stock: int, /) -> int: ...
def named_tensor_kernel(python: int, has_names: int, find_stock: int, /) -> int:
    """See named_tensors.h."""

def read_memory(address: int, count: int, /) -> bytes:
    """Raises OSError where reading would crash, as the next two do."""

def read_stack(address: int, /) -> list[tuple[bool, int]]:
    """For each value of a boxed call, whether torch_stack.h takes it for a tensor, and its word."""

def probe_tensor() -> tuple[Any, int]:
    """Three bytes on the CPU from PyTorch's C interface, and the first word of their at::Tensor."""

def start_caching_calls(path: bytes, /) -> None:
    """Raises OSError if that PyTorch lacks a function. See cached_calls.h for the next ones too."""

def check_calls(checks: bool, /) -> None: ...
def take_repeated() -> list[Any] | None: ...
def forget_calls() -> None: ...
def do_not_cache() -> None:
    """Keeps every call that is under way on this thread from being cached."""

def caching_function(
    function: Callable[..., Any], tensor: type, parameter: type, dtype: type, seed: type, /
) -> Callable[..., Any]:
    """See cached_functions.h."""

def caching_kernel(python: int, plain_keys: int, /) -> int:
    """See cached_operators.h, for the next one also."""

def mark_for_caching(arguments: int, stock: int, /) -> None: ...
