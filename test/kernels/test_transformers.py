"""The manual's lines for transformers, against its eager attention in f32."""

import copy
import re
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

PAGE = Path(__file__).resolve().parents[2] / "docs" / "transformers.md"
SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.2,  # so that attention is far from uniform
    "pad_token_id": 0,
}
MASKS = {
    "none": [[1] * 12, [1] * 12],
    "left": [[1] * 12, [0] * 4 + [1] * 8],
    "right": [[1] * 12, [1] * 5 + [0] * 7],
}
# The argument's new name is not in every release.
pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")


def slowly(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


@pytest.fixture
def place(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("torch has no CUDA")
    exec(re.search(r"```python\n(.*?)```", PAGE.read_text(), re.S)[1], {})
    torch.manual_seed(0)
    return "cpu" if device == "sim" else "cuda"


def models(place, family="Llama", **options):
    config = getattr(transformers, f"{family}Config")(**SIZES, **options)
    ours = getattr(transformers, f"{family}ForCausalLM")(config).to(place, torch.bfloat16)
    exact = copy.deepcopy(ours).float()
    ours.set_attn_implementation("nvdsl")
    exact.set_attn_implementation("eager")
    assert ours.config._attn_implementation == "nvdsl"
    return ours, exact


def batch(place, padding):
    return torch.randint(1, 64, (2, 12), device=place), torch.tensor(MASKS[padding], device=place)


def assert_close(found, expected):
    assert (found - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize("padding", ["left", *slowly("none", "right")])
def test_training(place, padding):
    (tokens, mask), pair = batch(place, padding), models(place)
    labels = tokens.masked_fill(mask * mask.roll(1, 1) == 0, -100)
    logits = []
    for model in pair:
        result = model(tokens, attention_mask=mask, labels=labels)
        result.loss.backward()
        logits.append(result.logits[mask == 1])
    assert_close(*logits)
    for found, expected in zip(*(model.parameters() for model in pair), strict=True):
        assert_close(found.grad, expected.grad)


@torch.no_grad()
def assert_same_with_a_cache(pair, tokens, mask, cache):
    """A prompt, then several tokens at once, then single ones."""
    ours, exact = pair
    steps = [
        ours(tokens[:, start:end], attention_mask=mask[:, :end], past_key_values=cache).logits
        for start, end in ((0, 7), (7, 10), (10, 11), (11, 12))
    ]
    found, expected = torch.cat(steps, 1), exact(tokens, attention_mask=mask).logits
    for position, is_real in enumerate(mask.T == 1):
        assert_close(found[is_real, position], expected[is_real, position])


@pytest.mark.parametrize("padding", ["left", *slowly("none", "right")])
@pytest.mark.parametrize("kind", [*slowly("dynamic"), "static"])
def test_caches(place, padding, kind):
    pair = models(place)
    cache = transformers.DynamicCache(config=pair[0].config)
    if kind == "static":
        cache = transformers.StaticCache(pair[0].config, max_cache_len=16)
    assert_same_with_a_cache(pair, *batch(place, padding), cache)


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate(place, cache):
    (tokens, mask), (ours, exact) = batch(place, "left"), models(place)
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    found = ours.generate(tokens, attention_mask=mask, cache_implementation=cache, **options)
    mask = torch.nn.functional.pad(mask, (0, 2), value=1)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    expected = exact(found.sequences[:, :-1], attention_mask=mask, position_ids=positions).logits
    assert_close(torch.stack(found.logits, 1), expected[:, -3:])


@pytest.mark.slow
def test_a_window_and_a_soft_cap(place):
    options = {"sliding_window": 4, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4}
    pair = models(place, "Gemma2", **options)
    cache = transformers.DynamicCache(config=pair[0].config)
    assert_same_with_a_cache(pair, *batch(place, "left"), cache)


def test_dropout_and_sinks_are_refused(place):
    tokens, _ = batch(place, "none")
    model, _ = models(place, attention_dropout=0.1)
    with pytest.raises(NotImplementedError, match="no dropout"):
        model.train()(tokens)
    with pytest.raises(NotImplementedError, match="no s_aux"):
        model.eval()(tokens, s_aux=torch.zeros(4))
