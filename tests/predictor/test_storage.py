"""The model file: its stored names, its checksum, and the migration of released formats."""

import json
import re
from dataclasses import fields, is_dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from saved_runs import FIXTURES

from torchlogreg.checksum import compute_checksum
from torchlogreg.errors import InputError
from torchlogreg.features.encoders import BooleanEncoder
from torchlogreg.predictor import load
from torchlogreg.predictor.codec import Record, TaggedUnion
from torchlogreg.predictor.model_schema import MODEL

pytestmark = pytest.mark.filterwarnings("ignore::torchlogreg.errors.InputWarning")
MODELS = FIXTURES / "models"
SPECIFICATION = Path(__file__).parents[2] / "docs" / "model-file.md"


@pytest.fixture
def model_path(tmp_path):
    load(MODELS / "table_2.safetensors").save(tmp_path)
    return tmp_path / "model.safetensors"


def read_metadata(path):
    with safe_open(path, "numpy") as file:
        return file.metadata()


def rewrite_model(path, tensors=None, **changes):
    """Replace tensors and top-level fields of the document, and recompute the checksum."""
    tensors = load_file(path) | (tensors or {})
    document = json.loads(tensors["document"].tobytes()) | changes
    tensors["document"] = np.frombuffer(json.dumps(document).encode(), np.uint8)
    metadata = {"format": "torchlogreg", "format_version": "3"}
    save_file(tensors, path, metadata | {"checksum": compute_checksum(metadata, tensors)})


def zero_tensor_data(path):
    content = path.read_bytes()
    header_end = 8 + int.from_bytes(content[:8], "little")
    path.write_bytes(content[:header_end].ljust(len(content), b"\0"))


def find_records(codec, ancestors=()):
    if any(codec is ancestor for ancestor in ancestors):
        return
    if isinstance(codec, Record):
        yield codec
        children = [child for _, child in codec.fields.values()]
    elif isinstance(codec, TaggedUnion):
        children = codec.records.values()
    else:
        children = [codec.item] if hasattr(codec, "item") else []
    for child in children:
        yield from find_records(child, (*ancestors, codec))


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", ["table", "trials", "one_hot", "libsvm"])
def test_released_model_predicts_as_its_version_did(name, version, tmp_path):
    saved = json.loads((MODELS / f"expected_{version}.json").read_text())
    inputs, expected = np.array(saved["matrix"]) if name == "libsvm" else saved["rows"], saved[name]
    path = MODELS / f"{name}_{version}.safetensors"
    assert read_metadata(path)["format_version"] == str(version)
    load(path).save(tmp_path)
    assert read_metadata(tmp_path / "model.safetensors")["format_version"] == "3"
    for model in (load(path), load(tmp_path)):
        assert (model.classes_.tolist(), model.terms_) == (expected["classes"], expected["terms"])
        np.testing.assert_allclose(model.predict_proba(inputs), expected["probabilities"], 1e-12)


@pytest.mark.parametrize("version", [1, 2])
def test_released_softmax_model_loads(version):
    expected = json.loads((FIXTURES / "format_1.json").read_text(encoding="utf-8"))
    model = load(FIXTURES / f"format_{version}.safetensors")
    assert model.classes_.tolist() == [10, 20, 50]
    np.testing.assert_allclose(model.predict_proba(expected["rows"]), expected["probabilities"])


def test_equal_models_are_equal_files(model_path, tmp_path):
    for name in "abc":
        load(model_path).save(tmp_path / name)
    assert len({path.read_bytes() for path in tmp_path.iterdir()}) == 1


def test_every_attribute_has_a_stored_name():
    for record in find_records(MODEL):
        names = (
            [f.name for f in fields(record.cls) if f.compare] if is_dataclass(record.cls) else None
        )
        stored = {attribute for attribute, _ in record.fields.values()}
        unused = {"convention"} if record.cls is BooleanEncoder else set()
        assert stored == set(names or record.cls._fields) - unused, record.cls


def test_every_stored_name_is_documented():
    specification = SPECIFICATION.read_text(encoding="utf-8")
    stored = {name for record in find_records(MODEL) for name in record.fields}
    assert stored - set(re.findall(r"`(\w+)`", specification)) == set()


def test_the_documented_reader_verifies_the_checksum(model_path, monkeypatch):
    monkeypatch.chdir(model_path.parent)
    Path("iris").symlink_to(".")
    (code,) = re.findall(r"```python\n(.*?)```", SPECIFICATION.read_text(encoding="utf-8"), re.S)
    exec(code, variables := {})
    np.testing.assert_array_equal(variables["weight"], load(model_path).coef_)


def test_a_flipped_bit_in_any_tensor_is_detected(model_path):
    content = model_path.read_bytes()
    for index in range(8 + int.from_bytes(content[:8], "little"), len(content), 97):
        model_path.write_bytes(content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :])
        with pytest.raises(InputError, match="checksum"):
            load(model_path)


@pytest.mark.parametrize("version", [1, 2])
def test_zeroed_released_model_is_rejected(version, model_path):
    model_path.write_bytes((MODELS / f"libsvm_{version}.safetensors").read_bytes())
    zero_tensor_data(model_path)
    with pytest.raises(InputError, match="damaged"):
        load(model_path)


def replace_metadata(path, **changes):
    save_file(load_file(path), path, read_metadata(path) | changes)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (zero_tensor_data, "checksum"),
        (lambda path: path.write_bytes(path.read_bytes()[:-4]), "truncated"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (lambda path: torch.save({"weight": torch.ones(1)}, path), "not a saved model"),
        (lambda path: save_file({"weight": np.ones(1)}, path), "not a torchlogreg model"),
        (lambda path: replace_metadata(path, format_version="4"), "version 4.*Upgrade"),
        (lambda path: replace_metadata(path, format_version="1"), "checksum"),
        (lambda path: rewrite_model(path, link="os.system"), "link is 'os.system'"),
        (lambda path: rewrite_model(path, encoder={}), "encoder.table is absent"),
        (lambda path: rewrite_model(path, {"weight": np.ones((1, 5))}), "one column per term"),
        (lambda path: rewrite_model(path, {"bias": np.array([np.nan])}), "not finite"),
        (lambda path: rewrite_model(path, threshold=2), "threshold"),
        (Path.unlink, "holds no model.safetensors"),
    ],
)
def test_unusable_model_file_is_rejected(model_path, corrupt, message):
    corrupt(model_path)
    with pytest.raises(InputError, match=message):
        load(model_path.parent)
