"""Which PyTorch a feature needs."""

try:
    import torch
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "this needs PyTorch 2.4 or later, which is the extra sgemm-bi[torch]: pip install torch",
        name=error.name,
    ) from error


def has_torch(major: int, minor: int) -> bool:
    return tuple(map(int, torch.__version__.split(".")[:2])) >= (major, minor)


def require_torch(major: int, minor: int, feature: str) -> None:
    if not has_torch(major, minor):
        raise RuntimeError(
            f"{feature} needs PyTorch {major}.{minor} or later, and this is {torch.__version__}"
        )


require_torch(2, 4, "sgemm_bi.torch")
