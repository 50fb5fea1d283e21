"""QR with PyTorch's shapes and modes, and bits that depend on each matrix alone."""

from sgemm_bi.torch.qr import geqrf, ormqr, qr

__all__ = ["geqrf", "ormqr", "qr"]
