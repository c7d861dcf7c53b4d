"""Images as tokens, against the model's own processor and plain transformers with pixel values."""

import asyncio
import json
import shutil
from functools import cache

import pytest
import torch
from PIL import Image

from rnowflow.api import Patch, Refused, Request, SettingError
from rnowflow_plugins.engines.torch import TorchEngine
from rnowflow_plugins.models.causal_lm import CausalLM
from rnowflow_plugins.models.vision import decoding, tower
from rnowflow_plugins.models.vision.architectures import ARCHITECTURES
from tests.support.checkpoints import slow_except
from tests.support.pictures import data_url, encoded, image_part, noise, user
from tests.support.tiny import make_model, make_tokenizer
from tests.support.tiny_vision import OPTIONS, load, segment, stock_logprobs, stock_processor, write_model

WIDE, ALSO_WIDE, TALL = noise(0, (32, 16)), noise(1, (32, 16)), noise(2, (16, 40))
REPLY = {"role": "assistant", "content": "a dog"}
CONVERSATIONS = [
    [(WIDE, "What?")],
    [(ALSO_WIDE, "What?")],
    [(WIDE, "What?"), ("And ", TALL)],
    [(WIDE, "What?"), ("And ", ALSO_WIDE)],
    [("Which: ", TALL, WIDE, " or ", TALL, "?")],
    [("What?",)],
]


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    return cache(lambda kind: write_model(tmp_path_factory.mktemp(kind), kind))


def messages_of(turns):
    return [message for parts in turns for message in (user(*parts), REPLY)][:-1]


def stock_inputs(processor, turns, **options):
    text = processor.apply_chat_template(messages_of(turns), add_generation_prompt=True)
    pictures = [part for parts in turns for part in parts if not isinstance(part, str)]
    return processor(text=[text], images=[pictures] if pictures else None, return_tensors="pt", **options)


def patches(chat, picture):
    return [token for token in chat.render([user(picture)]) if isinstance(token, Patch)]


@pytest.mark.parametrize("kind", slow_except(ARCHITECTURES, "idefics3", "qwen3_vl"))
def test_ids_logprobs_and_gradients_are_those_of_plain_transformers(kind, folder_of):
    split = kind == "idefics3"
    chat, policy, plain = load(folder_of(kind), split_images=split)
    processor = stock_processor(folder_of(kind), kind)
    processor.image_processor.do_image_splitting = split
    segments, expected = [], []
    for index, turns in enumerate(CONVERSATIONS):
        prompt, inputs = chat.render(messages_of(turns)), stock_inputs(processor, turns)
        with_placeholders = [processor.image_token_id if token < 0 else token for token in prompt]
        assert with_placeholders == inputs.input_ids[0].tolist()
        for reply in [[7, 8, 9], [7, 30]][: 1 + (index == 0)]:
            segments.append(segment(prompt, reply))
            expected.append(stock_logprobs(plain, inputs, reply))

    assert policy.shares_prefixes
    actual = policy.logprobs(segments, 1.0)
    torch.testing.assert_close(actual, torch.cat(expected), atol=2e-5, rtol=1e-5)
    assert (expected[0] - expected[2]).abs().max() > 1e-3, "the image must matter"
    direction = torch.randn(len(actual), generator=torch.Generator().manual_seed(0)) / len(actual)
    (actual @ direction).backward()
    (torch.cat(expected) @ direction).backward()
    assert policy.adapter_weights()
    for name, weight in policy.adapter_weights().items():
        assert weight.grad.abs().max() > 0, name
        torch.testing.assert_close(weight.grad, plain.get_parameter(name).grad, atol=1e-5, rtol=1e-4)


def sample(policy, chat, prompts):
    """Sample two turns for each prompt. The second adds an image to the cached prefix."""

    async def episode(sampler, prompt, seed):
        first = await sampler.generate(Request(prompt=prompt, max_tokens=3, seed=seed, continues=True))
        longer = (*prompt, *first.tokens, *chat.render([user(TALL)]))
        second = await sampler.generate(Request(prompt=longer, max_tokens=3, seed=seed))
        return [(prompt, first), (longer, second)]

    async def run():
        sampler = TorchEngine().start(policy, chat.decode)
        return await asyncio.gather(*(episode(sampler, prompt, seed) for seed, prompt in enumerate(prompts)))

    turns = [turn for episode in asyncio.run(run()) for turn in episode]
    sampled = torch.tensor([logprob for _, completion in turns for logprob in completion.logprobs])
    return [segment(prompt, completion.tokens) for prompt, completion in turns], sampled


@pytest.fixture
def encodings(monkeypatch):
    """A list that grows by one whenever an image goes through the vision tower."""
    calls, stock = [], tower._decoder_arguments
    monkeypatch.setattr(tower, "_decoder_arguments", lambda *arguments: calls.append(1) or stock(*arguments))
    return calls


@pytest.mark.parametrize("kind", ["idefics3", "qwen3_vl"])
def test_the_sampler_agrees_with_the_learner_and_each_image_is_encoded_once(kind, folder_of, encodings):
    chat, policy, _ = load(folder_of(kind))
    prompts = [chat.render(messages_of(turns)) for turns in CONVERSATIONS]
    inside = next(index for index, token in enumerate(prompts[0]) if token < 0) + 3
    placeholder_as_text = (*prompts[0], policy.model.config.image_token_id)
    segments, sampled = sample(policy, chat, [prompts[0][:inside], *prompts, prompts[0], placeholder_as_text])

    with policy.recomputing_activations():
        learned = policy.logprobs(segments, 1.0)
        learned.sum().backward()
    assert (learned - sampled).abs().max() < 1e-4
    torch.testing.assert_close(policy.frozen_copy().logprobs(segments, 1.0), learned)
    assert len(encodings) == 3


def test_a_sampled_placeholder_is_an_ordinary_token(folder_of):
    chat, policy, plain = load(folder_of("qwen3_vl"))
    placeholder, prompt = plain.config.image_token_id, chat.render([user(WIDE)])
    actual = policy.logprobs([segment(prompt, [placeholder, 7])], 1.0)
    assert chat.parse(prompt, [placeholder, *make_tokenizer().encode("x")])["content"] == "x"

    # Plain transformers would take it for a patch, so there its embedding goes by another id.
    inputs = stock_inputs(stock_processor(folder_of("qwen3_vl"), "qwen3_vl"), [(WIDE,)])
    embeddings = plain.get_input_embeddings().weight
    embeddings[9] = embeddings[placeholder]
    torch.testing.assert_close(actual[1], stock_logprobs(plain, inputs, [9, 7])[1])


@pytest.mark.parametrize("capacity", [0.5, 1])
def test_features_that_were_evicted_are_computed_again(capacity, folder_of, encodings, monkeypatch):
    one_image = 4 * 32 * 4
    monkeypatch.setattr(tower, "free_memory", lambda device: int(capacity * one_image * tower._MEMORY_SHARE))
    chat, policy, _ = load(folder_of("idefics3"))
    wide, also_wide = ([segment(chat.render([user(picture)]), [7])] for picture in (WIDE, ALSO_WIDE))
    first, _, again = (policy.logprobs(segments, 1.0) for segments in (wide, also_wide, wide))
    assert first == again
    assert len(encodings) == 3


def test_patches_follow_from_the_images_content(folder_of):
    chat, twin = (CausalLM().load_format(str(folder_of("qwen3_vl")), OPTIONS) for _ in range(2))
    assert patches(chat, WIDE) == patches(twin, WIDE)
    assert len({*patches(chat, WIDE), *patches(chat, ALSO_WIDE)}) == 2 * 8


@pytest.mark.parametrize(
    ("kind", "settings", "count"),
    [
        ("qwen3_vl", {}, 256),
        ("qwen3_vl", {"max_image_pixels": 64 * 64}, 64),
        ("idefics3", {}, 4),
        ("idefics3", {"split_images": True}, (9 + 1) * 4),
        ("idefics3", {"split_images": True, "max_image_pixels": 40 * 40}, (4 + 1) * 4),
    ],
)
def test_the_settings_decide_an_images_length(kind, settings, count, folder_of, monkeypatch, caplog):
    monkeypatch.setattr("rnowflow_plugins.models.causal_lm._MIN_IMAGE_PIXELS", 1)
    chat = CausalLM(**settings).load_format(str(folder_of(kind)), OPTIONS)
    assert len(patches(chat, noise(0, (200, 200)))) == count
    assert "no effect" not in caplog.text


@pytest.mark.parametrize(
    ("kind", "key"),
    [
        ("qwen3_vl", "split_images"),
        ("idefics3", "max_image_pixels"),
        ("llava", "split_images"),
        (None, "split_images"),
    ],
)
def test_a_setting_that_can_have_no_effect_says_so(kind, key, folder_of, tiny_model, caplog):
    value = True if key == "split_images" else 10**6
    CausalLM(**{key: value}).load_format(str(folder_of(kind) if kind else tiny_model), OPTIONS)
    assert f"model.{key} has no effect" in caplog.text


def test_an_edge_length_is_not_taken_for_a_pixel_count():
    with pytest.raises(SettingError, match="width times the height"):
        CausalLM(max_image_pixels=1024)


def test_another_architecture_works_on_text_and_refuses_images(folder_of, caplog):
    chat, policy, plain = load(folder_of("gemma3"))
    assert "images are not supported for gemma3" in caplog.text
    prompt = chat.render([user("hello")])
    inputs = {"input_ids": torch.tensor([prompt]), "attention_mask": None}
    torch.testing.assert_close(policy.logprobs([segment(prompt, [7])], 1.0), stock_logprobs(plain, inputs, [7]))
    with pytest.raises(ValueError, match="image"):
        chat.render([user(WIDE)])


def test_a_model_that_cannot_share_prefixes_works_on_text_and_refuses_images(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    chat, policy, _ = load(write_model(tmp_path, "idefics3", rope_parameters=rope))

    async def generate(message):
        sampler = TorchEngine().start(policy, chat.decode)
        return await sampler.generate(Request(prompt=chat.render([message]), max_tokens=2, seed=0))

    assert len(asyncio.run(generate(user("hello"))).tokens) == 2
    with pytest.raises(Refused, match="images need"):
        asyncio.run(generate(user(WIDE)))


@pytest.mark.parametrize("generation_config", [None, {"top_k": 1}])
def test_stop_ids_fall_back_to_the_models_config(generation_config, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    make_model(eos_token_id=[7, 8]).config.save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    if generation_config:
        (folder / "generation_config.json").write_text(json.dumps(generation_config | {"do_sample": True}))
    assert CausalLM().load_format(str(folder), OPTIONS).stop_ids >= {7, 8}


def _palette_with_a_hole():
    picture = Image.new("P", (2, 2), 1)
    picture.putpalette([255, 0, 0, 0, 0, 255])
    picture.putpixel((1, 1), 0)
    return encoded(picture, "gif", transparency=1)


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (encoded(Image.new("RGBA", (2, 2), (0, 0, 0, 0))), (255, 255, 255)),
        (encoded(Image.new("RGBA", (2, 2), (255, 0, 0, 128)), "webp", lossless=True), (255, 127, 127)),
        (encoded(Image.new("LA", (2, 2), (0, 0))), (255, 255, 255)),
        (encoded(Image.new("RGB", (2, 2), (1, 2, 3)), transparency=(1, 2, 3)), (255, 255, 255)),
        (_palette_with_a_hole(), (255, 255, 255)),
        (encoded(Image.new("RGB", (2, 2), (0, 0, 255)).quantize()), (0, 0, 255)),
        (encoded(Image.new("L", (2, 2), 90), "bmp"), (90, 90, 90)),
        (encoded(Image.new("I;16", (2, 2), 90 * 257)), (90, 90, 90)),
        (encoded(Image.new("CMYK", (2, 2), (255, 0, 0, 0)), "jpeg"), (0, 255, 255)),
    ],
    ids=["clear", "half", "clear grey", "colour key", "clear palette", "palette", "grey", "16 bits", "cmyk"],
)
def test_colours_come_out_as_a_person_sees_them(data, colour):
    picture = decoding.decode(data_url(data))
    assert (picture.mode, picture.getpixel((0, 0))) == ("RGB", colour)


def test_a_photograph_is_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6  # the camera was turned a quarter
    assert decoding.decode(data_url(encoded(WIDE, exif=exif))).tobytes() == WIDE.rotate(-90, expand=True).tobytes()


def _claiming(width, height):
    """Return a small file whose header claims many pixels."""
    data = encoded(WIDE, "bmp")
    return data[:18] + width.to_bytes(4, "little") + height.to_bytes(4, "little") + data[26:]


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("cat.png", "not a base64 data URL"),
        ("data:image/png;base64,é", "can't be read"),
        (data_url(b""), "not a PNG"),
        (data_url(encoded(WIDE, "tiff")), "not a PNG"),
        (data_url(encoded(WIDE)[:200]), "can't be read"),
        (data_url(_claiming(9000, 9000)), "more than 64,000,000 pixels"),
        (data_url(_claiming(90000, 90000)), "more than 64,000,000 pixels"),
        (data_url(encoded(noise(0, (201, 1)))), "aspect ratio"),
    ],
    ids=["path", "base64", "empty", "tiff", "cut", "large", "huge", "thin"],
)
def test_an_image_that_cannot_be_used_is_a_value_error(url, cause, folder_of):
    chat = CausalLM().load_format(str(folder_of("qwen3_vl")), OPTIONS)
    with pytest.raises(ValueError, match=cause):
        chat.render([{"role": "user", "content": [image_part(url)]}])
