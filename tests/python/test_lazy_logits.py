"""A loss that never holds all the logits has the bits of one that does. They can still be read."""

import copy
import io
import pickle

import pytest
import sgemm_bi
import torch
from architectures import VOCABULARY, sequences_of, tiny
from sgemm_bi import prepare_model
from sgemm_bi.torch._ops import lm_head
from sgemm_bi.transformers import logits as lazy
from sgemm_bi.transformers.trainers.scoring import Scorer
from support import assert_all_same, assert_same

pytestmark = pytest.mark.usefixtures("mode")

TOKENS = 2 * 101


@pytest.fixture(params=["pieces", "whole"])
def both_ways(request, monkeypatch):
    """Compares work(model, tokens) on plain and lazy logits, and gives the rows of each piece."""

    def compare(work, device="cpu", name="qwen3", **settings):
        model = prepare_model(tiny(name, device=device, num_hidden_layers=1, **settings))
        tokens = torch.stack(sequences_of(101, 101, device=device))
        expected, rows, compute = work(copy.deepcopy(model), tokens), [], lm_head.Head.logits

        def counted(head, piece=slice(None)):
            rows.append(len(head.hidden[piece]))
            return compute(head, piece)

        monkeypatch.setattr(lm_head.Head, "logits", counted)
        monkeypatch.setattr(lazy, "LEAST_BYTES", 0)
        if request.param == "pieces":
            monkeypatch.setattr(lm_head, "PIECE_BYTES", 0)
            monkeypatch.setattr(lm_head, "ROW_MULTIPLE", 64)
        assert_all_same(work(model, tokens), expected)
        assert rows
        return rows

    compare.in_pieces = request.param == "pieces"
    return compare


def gradients(model, loss, **options):
    return [
        loss,
        *torch.autograd.grad(
            loss, [each for each in model.parameters() if each.requires_grad], **options
        ),
    ]


def plain_step(model, tokens):
    return gradients(model, model(tokens, labels=tokens.masked_fill(tokens < 9, -100)).loss)


@pytest.mark.parametrize(
    "settings",
    [
        {"tie_word_embeddings": True},
        {"dtype": torch.float16},
        {"dtype": torch.float32},
        {"vocab_size": 123},
    ],
    ids=str,
)
def test_each_logit_is_computed_once(both_ways, device, settings):
    rows = both_ways(plain_step, device, **settings)
    assert rows == ([64, 64, 64, 10] if both_ways.in_pieces else [TOKENS])


def test_the_scalar_tier(both_ways, device):
    def work(model, tokens):
        with sgemm_bi.set_batch_invariant_mode(tensor_cores=False):
            return plain_step(model, tokens)

    both_ways(work, device)


def test_a_frozen_head_and_no_gradients(both_ways):
    def work(model, tokens):
        model.lm_head.requires_grad_(False)
        with torch.inference_mode():
            outputs = model(tokens, labels=tokens)
        return [outputs.loss, outputs.logits + 0, *plain_step(model, tokens)]

    both_ways(work)


def test_a_scaled_loss_is_learnt(both_ways, device):
    def work(model, tokens):
        losses = (model(tokens, labels=tokens, num_items_in_batch=77).loss / 3 for _ in range(4))
        return [each for loss in losses for each in gradients(model, loss)]

    assert sum(both_ways(work, device)) == (6 if both_ways.in_pieces else 4) * TOKENS


def test_autocast_shares_its_copy_of_the_weight(both_ways, device):
    def work(model, tokens):
        with torch.autocast(device, torch.bfloat16):
            loss = sum(model(each, labels=each).loss for each in (tokens, tokens.flip(1)))
        return gradients(model, loss)

    both_ways(work, device, dtype=torch.float32)


def test_a_graph_that_is_kept_or_differentiated(both_ways):
    def work(model, tokens):
        loss = model(tokens, labels=tokens).loss
        kept = [gradients(model, loss, retain_graph=True) for _ in range(2)]
        return [*kept[0], *kept[1], *gradients(model, loss, create_graph=True)]

    both_ways(work)


def test_logits_are_those_from_before_the_optimisers_step(both_ways, device):
    def work(model, tokens):
        outputs = model(tokens, labels=tokens)
        outputs.loss.backward()
        torch.optim.SGD(model.parameters(), lr=1).step()
        logits = outputs.logits
        assert (logits.shape, logits.dtype, logits.requires_grad) == (
            (2, 101, 123),
            torch.bfloat16,
            True,
        )
        copied = pickle.loads(pickle.dumps(logits.detach()))
        return [
            logits.float() + 0,
            copied,
            torch.tensor(logits.tolist()),
            sgemm_bi.token_log_probs(logits, tokens),
            *model.parameters(),
        ]

    both_ways(work, device, vocab_size=123)


@pytest.mark.parametrize("read", [lambda x: x, lambda x: x.float()], ids=["as they are", "widened"])
def test_logits_may_be_part_of_the_loss(both_ways, read):
    def step(model, tokens):
        outputs = model(tokens, labels=tokens)
        logits = read(outputs.logits)
        return gradients(
            model, outputs.loss + logits.logsumexp(-1).square().mean() + logits[:, 3].sum()
        )

    rows = both_ways(lambda *given: step(*given) + step(*given))
    assert sum(rows) == (4 if both_ways.in_pieces else 2) * TOKENS  # the second step expects it


def test_logits_outlast_a_change_to_the_hidden_states(both_ways):
    @torch.no_grad()
    def work(model, tokens):
        outputs = model(tokens, labels=tokens, output_hidden_states=True)
        outputs.hidden_states[-1].zero_()
        return [outputs.logits.clone()]

    both_ways(work)


def saved_and_loaded(x):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


READERS = [
    lambda x: x.narrow(1, 2, 3),
    lambda x: x.data,
    lambda x: x.mT,
    lambda x: x.mul_(2),
    lambda x: torch.cat([x, x]),
    lambda x: torch.stack(list(x)),
    lambda x: torch.tensor(x.tolist()),
    lambda x: torch.from_numpy(x.float().numpy()),
    lambda x: torch.zeros_like(x).copy_(x),
    lambda x: torch.tensor(list(repr(x).encode())),
    lambda x: pickle.loads(pickle.dumps(x)),
    copy.deepcopy,
    saved_and_loaded,
]


def test_logits_are_read_as_any_tensor_is(both_ways):
    @torch.no_grad()
    def work(model, tokens):
        results = [read(model(tokens, labels=tokens).logits) for read in READERS]
        assert {type(each) for each in results} == {torch.Tensor}
        return results

    both_ways(work)
    own = {*vars(lazy.LazyLogits), *lazy.LazyLogits.__annotations__}
    assert [name for name in own if hasattr(torch.Tensor, name) and name[0] != "_"] == []


def test_logits_have_a_gradient_of_their_own(both_ways):
    def work(model, tokens):
        first, second = (model(tokens, labels=tokens) for _ in range(2))
        first.logits.retain_grad()
        first.loss.backward()
        return [first.logits.grad, *torch.autograd.grad(second.loss, second.logits)]

    both_ways(work)


def test_widening_them_as_accelerate_does_reads_nothing(both_ways):
    def work(model, tokens):
        outputs = model(tokens, labels=tokens)
        assert outputs.logits.float().dtype == torch.float32
        return gradients(model, outputs.loss)

    assert sum(both_ways(work)) == TOKENS


def test_a_model_that_changes_its_logits(both_ways):
    assert both_ways(plain_step, name="gemma2") == [TOKENS]


@pytest.mark.parametrize("packs", [True, False])
def test_a_trainers_scores(both_ways, device, packs):
    pytest.importorskip("trl")

    def work(model, tokens):
        given = {"attention_mask": torch.ones_like(tokens)} if packs else {}
        labels = tokens.masked_fill(tokens < 5, -100)
        scored = Scorer(model, 0.7)(input_ids=tokens, labels=labels, fused_lm_head=True, **given)
        loss = (scored.log_probs * tokens[:, 1:]).sum() + scored.entropy.mean()
        return [*scored.values(), *gradients(model, loss)]

    rows = both_ways(work, device, vocab_size=123)
    assert (max(rows) == 64) == both_ways.in_pieces


def test_the_head_is_left_as_it_was(monkeypatch):
    monkeypatch.setattr(lazy, "LEAST_BYTES", 0)
    model, tokens = prepare_model(tiny("llama")), torch.stack(sequences_of(9, 9))
    with pytest.raises(RuntimeError, match="beyond the vocabulary"):
        model(tokens, labels=tokens + VOCABULARY)
    assert "forward" not in vars(model.lm_head)
    logits = model(tokens).logits
    assert type(logits) is torch.Tensor
    assert_same(model(tokens, labels=tokens).logits.contiguous(), logits)
