"""Programs of other libraries, called as their manuals call them, under the defaults.

Each gives the same bits on both devices, and what stock PyTorch gives to within rounding.
"""

import copy
import importlib

import numpy as np
import pytest
import sgemm_bi
import torch
import transformers
from architectures import distance, tiny
from support import assert_all_same, assert_same
from torch import nn

PICTURES = list(np.random.default_rng(0).integers(256, size=(3, 50, 70, 3), dtype=np.uint8))


def with_gradients(model, y):
    weights = [each for each in model.parameters() if each.requires_grad]
    grads = torch.autograd.grad(y.float().square().mean(), weights, materialize_grads=True)
    return y.detach(), torch.cat([each.flatten() for each in grads])


def check(device, model, run):
    """`run` takes the model, and what moves a tensor to it."""

    def results(device, dtype):
        twin = copy.deepcopy(model).to(device, dtype)
        return with_gradients(
            twin, run(twin, lambda x: x.to(device, dtype if x.is_floating_point() else None))
        )

    exact = results("cpu", torch.float64)
    with sgemm_bi.set_batch_invariant_mode():
        ours = results(device, torch.float32)
        if device != "cpu":
            assert_all_same(ours, results("cpu", torch.float32))
    for mine, theirs in zip(ours, exact, strict=True):
        assert distance(mine.cpu(), theirs) < 1e-3


def test_a_timm_resnet_d(device):
    import timm
    from PIL import Image

    model = timm.create_model(
        "resnet10t", channels=(8, 8, 16, 16), stem_type="deep", num_classes=5, zero_init_last=False
    )
    transform = timm.data.create_transform(input_size=64, interpolation="bicubic")
    check(
        device,
        model,
        lambda model, to: model(
            to(torch.stack([transform(Image.fromarray(each)) for each in PICTURES]))
        ),
    )


def test_dinov2_with_its_image_processor(device):
    processor = transformers.BitImageProcessor(
        size={"shortest_edge": 44}, crop_size={"height": 40, "width": 40}
    )
    model = tiny("dinov2", "", dtype=torch.float32)
    check(
        device,
        model,
        lambda model, to: model(to(processor(PICTURES, return_tensors="pt").pixel_values))[0],
    )


class Augmented(torch.utils.data.Dataset):
    def __len__(self):
        return len(PICTURES)

    def __getitem__(self, index):
        return augmentation()(torch.from_numpy(PICTURES[index]).permute(2, 0, 1))


def augmentation():
    v2 = importlib.import_module("torchvision.transforms.v2")
    return v2.Compose(
        [
            v2.RandomResizedCrop(32),
            v2.RandomHorizontalFlip(),
            v2.ColorJitter(0.4, 0.4, 0.4, 0.1),
            v2.RandomAffine(20, shear=5, interpolation=v2.InterpolationMode.BILINEAR),
            v2.RandAugment(8),
            v2.GaussianBlur(5),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize([0.5] * 3, [0.2] * 3),
            v2.RandomErasing(1, value="random"),
        ]
    )


@pytest.mark.filterwarnings("ignore:.*fork")
def test_torchvision_augments_in_workers(mode):
    batches = []
    for method in "fork", "forkserver":
        torch.manual_seed(0)
        batches += torch.utils.data.DataLoader(
            Augmented(), 3, num_workers=1, multiprocessing_context=method
        )
    assert_same(*batches)
    assert batches[0].std() > 0.1


def test_a_diffusers_unet_with_its_scheduler(device):
    import diffusers

    unet = diffusers.UNet2DModel(
        sample_size=12,
        block_out_channels=(8, 16),
        layers_per_block=1,
        norm_num_groups=4,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )
    noise = torch.randn(2, 3, 12, 12)

    def denoise(unet, to):
        scheduler, x = diffusers.DDIMScheduler(clip_sample=False), to(noise)
        scheduler.set_timesteps(2)
        for step in scheduler.timesteps:
            x = scheduler.step(unet(x, step).sample, step, x).prev_sample
        return x

    check(device, unet, denoise)


def test_whisper_with_its_feature_extractor(device):
    extractor = transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1)
    model = tiny("whisper", "", dtype=torch.float32, max_source_positions=50)
    sounds = list(np.random.default_rng(0).normal(size=(2, 9000)).astype(np.float32))

    def transcribe(model, to):
        heard = extractor(
            sounds, sampling_rate=16000, return_tensors="pt", device=model.device.type
        )
        return model(to(heard.input_features), decoder_input_ids=to(torch.arange(8).view(2, 4)))[0]

    check(device, model, transcribe)


def ppo(device):
    torch.manual_seed(0)
    lstm, head = nn.LSTM(4, 16, device=device), nn.Linear(16, 3, device=device)
    weights = [*lstm.parameters(), *head.parameters(), nn.Parameter(torch.zeros(2, device=device))]
    for each in weights:
        nn.init.orthogonal_(each) if each.ndim == 2 else nn.init.zeros_(each)
    assert (
        distance(head.weight.detach() @ head.weight.detach().T, torch.eye(3, device=device)) < 1e-5
    )
    generator, optimizer = np.random.default_rng(0), torch.optim.Adam(weights, 1e-2)
    states, rewards = (
        torch.from_numpy(generator.normal(size=each)).to(device) for each in ((9, 5, 4), (9, 5))
    )

    def policy():
        out = head(lstm(states.float())[0])
        normal = torch.distributions.Independent(
            torch.distributions.Normal(out[..., :2], weights[-1].exp()), 1
        )
        return torch.distributions.TransformedDistribution(
            normal, torch.distributions.TanhTransform()
        ), out[..., 2]

    with torch.no_grad():
        actions = policy()[0].sample().clamp(-0.99, 0.99)
        old = policy()[0].log_prob(actions)
    discounts = 0.99 ** torch.arange(9, dtype=torch.float64, device=device)[:, None]
    returns = (rewards * discounts).flip(0).cumsum(0).flip(0) / discounts
    advantages, losses = (returns - returns.mean()) / (returns.std() + 1e-8), []
    for _ in range(3):
        distribution, values = policy()
        ratio = (distribution.log_prob(actions) - old).exp()
        assert losses or ratio.eq(1).all()
        gain = torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
        losses.append((values - returns).square().mean() - gain)
        optimizer.zero_grad()
        losses[-1].backward()
        nn.utils.clip_grad_norm_(weights, 0.5)
        optimizer.step()
    assert losses[-1] < losses[0]
    return weights


def test_ppo_with_an_lstm_policy(device, mode):
    assert_all_same(ppo(device), ppo("cpu"))


def test_resizing_the_token_embeddings(device, mode):
    def resized(device):
        torch.manual_seed(0)
        model = tiny("llama", device=device, dtype=torch.float32)
        return model.resize_token_embeddings(130).weight

    weight = resized(device)
    assert_same(weight, resized("cpu"))
    torch.testing.assert_close(weight[125], weight[:120].mean(0), atol=1e-4, rtol=0)
