"""Models in the formats of transformers and timm, held to those libraries' own pipelines."""

import json
import string
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import toys
import transformers
from PIL import Image

import spillover
from spillover import SpilloverError, attacks
from spillover.data import imagenet
from spillover.models.describing import describe
from spillover.models.processors import measure

IMAGES, LABELS = toys.tensors()
PICTURES = [Image.fromarray(pixels) for pixels in toys.pixels_and_labels(8)[0]]
TINY = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
SQUARE = {"height": 12, "width": 12}


def load(reference, **options):
    return spillover.load_model(reference, device="cpu", **options)


def pixel_values(processor):
    return lambda image: processor(image, return_tensors="pt").pixel_values[0]


def save_vit(processor, names=toys.CLASSES):
    torch.manual_seed(0)
    config = transformers.ViTConfig(
        **TINY, image_size=12, patch_size=4, id2label=dict(enumerate(names)), initializer_range=0.2
    )
    network = transformers.ViTForImageClassification(config).eval()
    network.save_pretrained("hub")
    processor.save_pretrained("hub")
    return network


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("EfficientNet", {}),
        ("EfficientNet", {"rescale_offset": True, "rescale_factor": 1 / 127.5}),
        ("MobileViT", {"do_center_crop": False}),
        ("ViT", {"do_rescale": False, "image_mean": [100, 110, 120], "image_std": [50, 60, 70]}),
        ("ViT", {"do_normalize": False}),
    ],
)
def test_a_classifier_sees_what_its_processor_gives(kind, settings):
    processor = getattr(transformers, f"{kind}ImageProcessor")(size=SQUARE, **settings)
    network = save_vit(processor)
    ready, model = processor(PICTURES, return_tensors="pt").pixel_values, load("transformers:hub")
    assert torch.allclose(model.preprocessing(IMAGES), ready, atol=1e-4)
    assert torch.allclose(model(IMAGES), network(ready).logits, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "settings", "size", "fraction"),
    [
        ("ViT", {}, 224, 1),
        ("CLIP", {}, 224, 1),
        ("MobileNetV2", {}, 224, 224 / 256),
        ("ConvNext", {"size": {"shortest_edge": 224}}, 224, 224 / 256),
        ("ConvNext", {}, 384, 1),
        ("PoolFormer", {}, 224, 224 / 248),
        ("MobileViT", {"size": {"shortest_edge": 288}}, 256, 256 / 288),
        ("EfficientNet", {"do_center_crop": True, "resample": 0}, 289, 289 / 346),
    ],
)
def test_the_size_and_crop_are_the_published_ones(kind, settings, size, fraction):
    processor = getattr(transformers, f"{kind}ImageProcessor")(**settings)
    measured = measure(pixel_values(processor), kind)
    assert (measured.preprocessing.size, measured.preprocessing.crop) == (size, 1)
    assert measured.crop_fraction == pytest.approx(fraction, abs=1e-3)
    assert measured.squashes == (kind in ("ViT", "EfficientNet") or size == 384)


def test_a_published_mean_comes_back_digit_for_digit():
    mean, std = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
    processor = transformers.ViTImageProcessor(image_mean=mean, image_std=std)
    found = measure(pixel_values(processor), "ViT").preprocessing
    assert (found.mean, found.std) == (mean, std)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x: x**2, "levels of 255 away"),
        (lambda x: x[[1, 0, 2]], "levels of 255 away"),
        (lambda x: x.flip(1), "levels of 255 away"),
        (lambda x: x - x.mean(), "each image by itself"),
        (lambda x: x[:, :100], r"the shape \(3, 100, 224\)"),
    ],
)
def test_a_processor_that_ours_cannot_match_is_refused(change, cause):
    plain = pixel_values(transformers.ViTImageProcessor(do_normalize=False))
    with pytest.raises(SpilloverError, match=f"{cause}.*spillover card"):
        measure(lambda image: change(plain(image)), "odd")


def test_a_named_background_class_is_dropped_and_a_1001st_class_is_not():
    processor = transformers.ViTImageProcessor(size=SQUARE, do_normalize=False)
    network = save_vit(processor, ["background", *imagenet.lemmas()])
    model = load("transformers:hub")
    assert model.info.classes == imagenet.wordnet_ids()
    assert torch.allclose(model(IMAGES), network(IMAGES).logits[:, 1:], atol=1e-5)
    save_vit(processor, [f"bird {number}" for number in range(1001)])
    assert load("transformers:hub")(IMAGES).shape == (8, 1001)


@pytest.fixture
def clip():
    """Saved in models/clip. Gives transformers' own logits for some sentences."""
    letters = string.ascii_lowercase + "."
    words = [*letters, *(f"{each}</w>" for each in letters), "<|startoftext|>", "<|endoftext|>"]
    Path("vocab.json").write_text(json.dumps({word: n for n, word in enumerate(words)}))
    Path("merges.txt").write_text("#version: 0.2\n")
    tokenizer = transformers.CLIPTokenizer("vocab.json", "merges.txt")
    ends = {"bos_token_id": len(words) - 2, "eos_token_id": len(words) - 1}
    torch.manual_seed(0)
    config = transformers.CLIPConfig(
        text_config=TINY | ends | {"vocab_size": len(words), "max_position_embeddings": 40},
        vision_config=TINY | {"image_size": 12, "patch_size": 4},
        projection_dim=6,
    )
    network = transformers.CLIPModel(config).eval()
    processor = transformers.CLIPImageProcessor(size=12, crop_size=12)
    for part in (network, tokenizer, processor):
        part.save_pretrained("models/clip")

    def logits(sentences):
        tokens = tokenizer(sentences, padding=True, return_tensors="pt")
        return network(**tokens, **processor(PICTURES, return_tensors="pt")).logits_per_image

    logits.network = network
    return logits


CLIP = "transformers:models/clip"


def test_clip_gives_its_own_logits_for_the_classes(clip):
    model = load(CLIP, classes=["ant", "honey_bee", "n01440764"])
    expected = clip([f"a photo of a {name}." for name in ("ant", "honey bee", "tench")])
    assert torch.allclose(model(IMAGES), expected, atol=1e-3)
    assert model.info.kind == "vit"
    card = 'arch = "transformers:clip"\nclasses = ["ant", "bee"]\nprompt = "{} drawn"'
    Path("models/card.toml").write_text(card)
    expected = clip(["ant drawn", "bee drawn"])
    assert torch.allclose(load("models/card.toml")(IMAGES), expected, atol=1e-3)
    found = load("models/card.toml", classes=["bee", "ant"])(IMAGES)
    assert torch.allclose(found, expected.flip(1), atol=1e-3)


def test_clips_key_covers_classes_prompt_and_text_tower(clip):
    def key(classes=("ant", "bee"), **options):
        return describe(load(CLIP, classes=classes, **options), (12, 12), 0).key

    keys = [key(), key(["bee", "ant"]), key(prompt="{}")]
    assert key() == keys[0]
    clip.network.text_projection.weight.data[0] += 1
    clip.network.save_pretrained("models/clip")
    assert len({*keys, key()}) == 4


def test_clip_is_attacked_on_the_tuned_path(clip):
    model = load(CLIP, classes=toys.CLASSES)
    labels = model.predict(IMAGES)
    crafted = attacks.pgd(model, IMAGES, labels, 0.2, steps=50)
    assert model.tuning_for(IMAGES.shape[1:], 400).rewritten
    assert (model(crafted).argmax(1) != labels).float().mean() > 0.5


def test_clip_without_what_it_needs_is_refused(clip):
    two = {"classes": ["ant", "bee"]}
    for model, options, cause in [
        (CLIP, {}, "two or more `classes`.*spillover card"),
        (CLIP, two | {"prompt": "a photo"}, "needs {} where"),
        (CLIP, two | {"prompt": "very " * 20 + "{}"}, "over CLIP's 40 tokens"),
        (load(CLIP, **two), {"classes": ["cat", "dog"]}, "again to give it other classes"),
        (toys.matcher(), {"prompt": "{}"}, "Only CLIP"),
        (toys.write_card(Path("a.toml"), extra='prompt = "{}"'), {}, "Only CLIP"),
    ]:
        with pytest.raises(SpilloverError, match=cause):
            load(model, **options)


def save_timm(folder, **arguments):
    torch.manual_seed(0)
    arguments = {"depth": 1, "embed_dim": 8, "num_heads": 1, "img_size": 12} | arguments
    network = timm.create_model("vit_tiny_patch16_224", num_classes=4, patch_size=4, **arguments)
    network.pretrained_cfg |= {"mean": (0.1, 0.2, 0.3), "crop_pct": 1.0}
    timm.models.save_for_hf(
        network, folder, {"label_names": list(toys.CLASSES)}, safe_serialization=True
    )
    config = timm.data.resolve_model_data_config(network)
    transform = timm.data.create_transform(**config | {"input_size": (3, 12, 12)})
    return network.eval()(torch.stack([transform(picture) for picture in PICTURES]))


def test_a_timm_folder_brings_its_classes_and_preprocessing():
    expected = save_timm("models/own")
    model = load("local-dir:models/own")
    assert (model.info.classes, model.info.family, model.size) == (toys.CLASSES, "ViT", 12)
    assert torch.allclose(model(IMAGES), expected, atol=1e-5)
    Path("models/card.toml").write_text('arch = "local-dir:own"\ntraining = "AT"')
    assert load("models/card.toml")(IMAGES).equal(model(IMAGES))
    assert load("local-dir:models/own", size=16)(IMAGES).shape == (8, 4)
    save_timm("models/own", num_heads=2)
    before, after = (describe(m, (12, 12), 0) for m in (model, load("local-dir:models/own")))
    assert before.weights == after.weights and before.key != after.key
    with pytest.raises(SpilloverError, match=r"gone.config\.json"):
        load("local-dir:gone")


def test_a_timm_repository_is_downloaded(monkeypatch):
    expected, asked = save_timm("own"), set()

    def download(repo_id, filename, **options):
        asked.add((repo_id, options["revision"]))
        return f"own/{filename}"

    monkeypatch.setattr("timm.models._hub.hf_hub_download", download)
    assert torch.allclose(load("hf-hub:someone/insects@v2")(IMAGES), expected, atol=1e-5)
    assert asked == {("someone/insects", "v2")}


@pytest.fixture
def gated(monkeypatch, tmp_path):
    """A Hub whose every repository is gated."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo")
            self.send_header("X-Error-Message", "Access is restricted to those who have asked.")
            self.end_headers()

        do_GET = do_HEAD

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "downloads"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            # Older releases copy some of them on import.
            for module in ("constants", "file_download"):
                monkeypatch.setattr(f"huggingface_hub.{module}.{name}", value, raising=False)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield
        server.shutdown()


@pytest.mark.parametrize(
    "model", ["resnet18", "hf-hub:someone/shut", "transformers:someone/shut", "card.toml"]
)
def test_a_gated_repository_gives_its_reason(gated, model):
    Path("card.toml").write_text('arch = "resnet18"\nweights = "hf://someone/shut/w.pt"')
    with pytest.raises(SpilloverError, match="gated repo.*restricted to those who have asked"):
        load(model)


@pytest.mark.parametrize("file", ["w.pt", "w.pkl", "w.keras", "w.h5", "w.pt.best", "epoch=3"])
def test_any_file_as_a_model_asks_for_a_card(file):
    Path(file).write_bytes(b"weights")
    with pytest.raises(SpilloverError, match=f"spillover card {file} --data"):
        load(file)


def test_missing_weights_are_not_called_an_unknown_model():
    with pytest.raises(SpilloverError, match=r"w\.pt does not exist"):
        load("w.pt")
    with pytest.raises(SpilloverError, match="`arch` of a model card"):
        load("keras:DenseNet121")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["microsoft/resnet-50", "timm/resnet18.a1_in1k"])
def test_real_repositories_give_their_own_logits(name):
    picture = Image.fromarray(toys.pixels_and_labels(1)[0][0]).resize((224, 224))
    images = torch.from_numpy(np.array(picture)).permute(2, 0, 1)[None] / 255
    mean, std = timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD
    ready = (images - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(std).view(3, 1, 1)
    expected = transformers.AutoModelForImageClassification.from_pretrained(name)(ready).logits
    references = [f"transformers:{name}", *[f"hf-hub:{name}@main"] * name.startswith("timm/")]
    for reference in references:
        assert torch.allclose(load(reference)(images), expected, atol=1e-3)
