"""Times the installed sgemm_bi package beside PyTorch. Run it as `python -m tools.bench`."""
