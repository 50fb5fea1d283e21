"""sgemm-bi for Hugging Face models."""

from sgemm_bi.transformers.models import prepare_model as prepare_model
from sgemm_bi.transformers.trainers import prepare_trainer as prepare_trainer
