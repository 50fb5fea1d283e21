"""Records a training run, and replays any steps of it: `python -m sgemm_bi.audit --help`."""
