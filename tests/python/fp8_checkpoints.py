"""FP8 checkpoints in the form in which Qwen and DeepSeek publish theirs."""

import json
import re

import safetensors.torch
import sgemm_bi
import torch

_QUANTISED = re.compile(r"model\..*(_proj\w*|\.w[123])\.weight")


def publish(folder, scales_dtype=torch.float32, by_blocks=True, **settings):
    """Rewrites what `save_pretrained` has stored there. Each expert's matrices lie apart."""
    path, tensors = f"{folder}/model.safetensors", {}
    for name, each in safetensors.torch.load_file(path).items():
        if each.ndim == 2 and _QUANTISED.fullmatch(name):
            q = sgemm_bi.quantize(each, "fp8_block" if by_blocks else "fp8_tensor")
            scales = q.scales if by_blocks else q.scales[0].clone()
            tensors[f"{name}_scale_inv"] = scales.to(scales_dtype)
            each = q.codes.view(torch.float8_e4m3fn)
        tensors[name] = each
    safetensors.torch.save_file(tensors, path, {"format": "pt"})
    with open(f"{folder}/config.json", "r+") as file:
        config = json.load(file)
        config["quantization_config"] = {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128] if by_blocks else None,
            **settings,
        }
        file.seek(0)
        json.dump(config, file, indent=4)
    return folder
