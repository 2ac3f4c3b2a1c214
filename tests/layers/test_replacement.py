import copy
import gc
import pickle

import torch
from torch import nn

from erpn_d2.layers.replacement import replace_modules


class ReplacementLinear(nn.Linear):
    pass


def replace_linear_layers(root):
    return replace_modules(root, lambda m: ReplacementLinear if type(m) is nn.Linear else None)


def build_mlp():
    return nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Sequential(nn.Linear(3, 1)))


def test_replacement_shares_parameters_and_preserves_order_mode_and_rng_state():
    model = build_mlp().eval()
    original, keys, parameters = model[0], list(model.state_dict()), list(model.parameters())
    rng_state = torch.get_rng_state()
    assert replace_linear_layers(model) is model
    assert type(original) is nn.Linear
    assert type(model[0]) is type(model[2][0]) is ReplacementLinear
    assert list(model.state_dict()) == keys
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert not model[0].training
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_root_is_replaced():
    layer = nn.Linear(2, 2)
    replacement = replace_linear_layers(layer)
    assert type(replacement) is ReplacementLinear
    assert replacement.weight is layer.weight


def test_all_references_point_to_one_replacement():
    layer = nn.Linear(2, 2)
    model = nn.Sequential(layer, layer, nn.Sequential(layer))
    model.unregistered = {"list": [layer], "tuple": (layer,)}
    replace_linear_layers(model)
    assert type(model[0]) is ReplacementLinear
    assert model[0] is model[1] is model[2][0]
    assert model.unregistered == {"list": [model[0]], "tuple": (model[0],)}


def test_hooks_receive_replacement_and_stay_removable():
    model, hooked_modules = build_mlp().eval(), []
    handle = model[0].register_forward_hook(lambda module, *_: hooked_modules.append(module))
    model[0].register_load_state_dict_pre_hook(lambda module, *_: hooked_modules.append(module))
    replace_linear_layers(model)
    gc.collect()
    model(torch.zeros(1, 2))
    model.load_state_dict(model.state_dict())
    handle.remove()
    model(torch.zeros(1, 2))
    assert hooked_modules == [model[0]] * 2


def test_replacement_supports_deepcopy_and_pickle():
    model, x = replace_linear_layers(build_mlp()), torch.randn(4, 2)
    for clone in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert type(clone[0]) is ReplacementLinear
        assert clone[0].weight is not model[0].weight
        assert torch.equal(clone(x), model(x))
