"""sgemm-bi for Hugging Face models."""

from sgemm_bi.transformers.models import prepare_model as prepare_model
