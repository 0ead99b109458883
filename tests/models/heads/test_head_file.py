"""A head's file gives the outputs of the torch module that it was saved from."""

import io
import os
import pickle

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from scanner import RefusedError
from scanner.models.heads.head import Head
from scanner.models.heads.head_file import parse_head

SIZE = 8
INPUTS = np.random.default_rng(0).normal(size=(20, SIZE)).astype(np.float32)


def save_torch(value):
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def save_npz(tensors):
    np.savez(buffer := io.BytesIO(), **{name: np.asarray(value) for name, value in tensors.items()})
    return buffer.getvalue()


def parse(content, activation=None, *, normalize=True):
    return parse_head(content, "--head x", SIZE, activation=activation, normalize=normalize)


def assert_same_outputs(head, module, *, normalize=True, tolerance=1e-5):
    inputs = torch.tensor(INPUTS)
    expected = module.eval()(nn.functional.normalize(inputs) if normalize else inputs).detach()
    stored_head = Head.from_bytes(head.to_bytes())
    outputs = stored_head.compute_outputs(INPUTS, np.linalg.norm(INPUTS, axis=1))
    np.testing.assert_allclose(outputs, expected, atol=tolerance)


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    "save",
    [
        save_torch,
        save_npz,
        safetensors.torch.save,
        lambda state: save_torch({"state_dict": state, "epoch": 3}),
    ],
)
def test_each_format_with_more_than_ten_modules(save, caplog):
    hidden_modules = [module for _ in range(6) for module in (nn.Linear(SIZE, SIZE), nn.ReLU())]
    module = nn.Sequential(*hidden_modules, nn.Linear(SIZE, 3, bias=False))
    assert_same_outputs(parse(save(module.state_dict())), module)
    assert "Assuming --activation relu" in caplog.text


@pytest.mark.parametrize("function", [nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid])
def test_activation_on_raw_embeddings(function):
    module = nn.Sequential(nn.Linear(SIZE, 5), function(), nn.Linear(5, 1))
    head = parse(save_npz(module.state_dict()), function.__name__.lower(), normalize=False)
    assert_same_outputs(head, module, normalize=False)


def test_bfloat16_safetensors():
    module = nn.Linear(SIZE, 1)
    tensors = {name: value.bfloat16() for name, value in module.state_dict().items()}
    assert_same_outputs(parse(safetensors.torch.save(tensors)), module, tolerance=0.01)


def test_layers_are_chained_by_shape_if_their_names_are_out_of_order():
    module = nn.Sequential()
    for name, child in [
        ("hidden", nn.Linear(SIZE, 5)),
        ("relu", nn.ReLU()),
        ("fc", nn.Linear(5, 1)),
    ]:
        module.add_module(name, child)
    assert_same_outputs(parse(safetensors.torch.save(module.state_dict())), module)


def test_dropout_only_layout_needs_an_explicit_activation():
    module = nn.Sequential(nn.Linear(SIZE, 6), nn.Dropout(), nn.Linear(6, 4), nn.Linear(4, 1))
    with pytest.raises(RefusedError, match="pass --activation none"):
        parse(content := save_torch(module.state_dict()))
    assert_same_outputs(parse(content, "none"), module)


@pytest.mark.parametrize("save", [pickle.dumps, save_torch, save_npz])
def test_pickled_code_does_not_run(save, tmp_path):
    class CreatesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    with pytest.raises(RefusedError, match="never loaded"):
        parse(save({"weight": CreatesDirectory()}))
    assert not (tmp_path / "created").exists()


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"weight": np.ones((1, 9))}, "map 9 to 1, but the run's embeddings have 8"),
        ({"weight": np.full((1, SIZE), np.nan)}, "not a finite number"),
        ({"weight": np.ones((101, SIZE))}, "101 outputs"),
        ({"weight": np.ones((2, SIZE)), "bias": np.ones(3)}, "not a linear layer"),
        ({"norm.weight": np.ones(SIZE), "out.weight": np.ones((1, SIZE))}, "'norm', which is not"),
        ({"running_mean": np.ones(SIZE)}, "no layer's weight or bias"),
    ],
)
def test_unsuitable_tensors_are_refused(tensors, message):
    with pytest.raises(RefusedError, match=message):
        parse(save_npz(tensors))
