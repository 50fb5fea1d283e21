"""What every op needs: checks, launching, custom ops, cached calls and reports.

It is imported first, so it also explains a PyTorch that is missing or too old.
"""

try:
    import torch
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "this needs PyTorch 2.11 or later, which is the extra sgemm-bi[torch]: pip install torch",
        name=error.name,
    ) from error

if torch.__version__ < "2.11.dev0":
    raise ImportError(
        f"sgemm-bi needs PyTorch 2.11 or later, and this is {torch.__version__}: "
        "pip install --upgrade torch"
    )
