import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import mstore
from mstore.torch import MismatchError, attach, state

TOKENS = torch.tensor([[1, 2, 3], [4, 5, 6]])


class Net(nn.Module):
    def __init__(self, tied=True):
        super().__init__()
        self.embed = nn.Embedding(9, 8)
        self.rnn = nn.LSTM(8, 8, batch_first=True)
        self.norm = nn.BatchNorm1d(3)
        self.head = nn.Linear(8, 9)
        self.register_buffer("scale", torch.rand(8), persistent=False)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.norm(self.rnn(self.embed(tokens) * self.scale)[0]))


def built_on(device, make=Net, **options):
    with torch.device(device):
        return make(**options)


def step(model, optimizer):
    model(TOKENS).square().sum().backward()
    optimizer.step()


@pytest.fixture
def saved(store):
    model = Net()
    store.save("net", state(model))
    return model


@pytest.mark.parametrize("device", ["meta", "cpu"])
@pytest.mark.parametrize("tied", [True, False])
def test_everything_is_mapped_and_trains_as_the_original(store, saved, device, tied):
    model, tree = built_on(device, tied=tied), store.load("net")
    report = attach(model, tree)
    assert (sorted(report.mapped), report.copied, report.missing, report.unexpected) == (sorted(tree), {}, [], [])
    assert all(tensor.data_ptr() == tree[name].data_ptr() for name, tensor in state(model).items())
    assert model.head.weight is model.embed.weight
    before = saved.embed.weight.clone()
    for each in saved, model:
        step(each, torch.optim.AdamW(each.parameters()))
    assert torch.equal(model(TOKENS), saved(TOKENS))
    assert torch.equal(store.load("net")["embed.weight"], before)


@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_an_earlier_optimizer_and_frozen_parameters_survive(store, saved, device):
    model = built_on(device)
    model.head.bias.requires_grad_(False)
    model.embed.weight.note = "kept"
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    attach(model, store.load("net"))
    step(model, optimizer)
    assert not torch.equal(model.embed.weight, saved.embed.weight)
    assert torch.equal(model.head.bias, saved.head.bias)
    assert model.embed.weight.note == "kept"


def test_one_name_of_a_tie_is_enough(store, saved):
    model, tree = built_on("meta"), store.load("net")
    del tree["embed.weight"]
    assert not attach(model, tree).missing
    assert torch.equal(model(TOKENS), saved(TOKENS))


def test_equal_tensors_stay_apart(store):
    model = nn.Sequential(nn.LayerNorm(2000), nn.LayerNorm(2000))
    attach(model, store.load(store.save("norms", state(model))))
    model[0].weight.data += 1
    assert model[1].weight.max() == 1


def test_a_buffer_left_on_meta_is_an_error_even_when_not_strict(saved):
    model = built_on("meta")
    with pytest.raises(MismatchError, match=r"'scale' would stay on the meta device"):
        attach(model, saved.state_dict(), strict=False)
    assert model.head.bias.is_meta
    assert attach(Net(), saved.state_dict()).missing == []


def test_a_plain_attribute_on_meta_is_an_error(saved):
    model = built_on("meta")
    model.head.mask = torch.ones(2, device="meta")
    with pytest.raises(MismatchError, match=r"head\.mask"):
        attach(model, state(saved))


@pytest.mark.parametrize(
    "change, message",
    [
        ({"head.bias": torch.ones(1)}, r"'head.bias' is \[1\] in the tree, not \[9\]"),
        ({"head.weight": torch.ones(9, 8)}, "ties 'embed.weight', 'head.weight', which differ"),
        ({"extra": torch.ones(1)}, "has no 'extra'"),
        ({"head.bias": 3}, "not a tensor"),
    ],
)
def test_a_mismatch_changes_nothing(saved, change, message):
    model = Net()
    before = {name: tensor.data_ptr() for name, tensor in state(model).items()}
    with pytest.raises(MismatchError, match=message):
        attach(model, state(saved) | change)
    assert {name: tensor.data_ptr() for name, tensor in state(model).items()} == before


def test_missing_and_unexpected_are_reported(saved):
    tree = state(saved)
    tree["extra"] = tree.pop("head.bias")
    report = attach(Net(), tree, strict=False)
    assert (report.missing, report.unexpected) == (["head.bias"], ["extra"])
    with pytest.raises(MismatchError, match=r"lacks 'head\.bias'"):
        attach(Net(), tree)


def test_another_dtype_is_copied_with_its_reason(store, saved):
    model = built_on("meta", tied=False).double()
    report = attach(model, store.load("net"))
    assert report.mapped == ["norm.num_batches_tracked"]
    assert "torch.float32" in report.copied["head.bias"]
    assert model.head.weight is model.embed.weight
    assert torch.equal(model(TOKENS), saved.double()(TOKENS))


@pytest.mark.parametrize("mode, mapped", [("private", ["weight", "bias"]), ("readonly", [])])
def test_an_open_model_of_numpy_arrays(store, mode, mapped):
    saved, model = nn.Linear(3, 3).bfloat16(), built_on("meta", nn.Linear, in_features=3, out_features=3).bfloat16()
    store.save("linear", state(saved))
    assert attach(model, store.open("linear", framework="numpy", mode=mode)).mapped == mapped
    model.weight.data.neg_()
    assert torch.equal(model.weight, -saved.weight)


def test_lazy_and_parametrised_modules(store):
    def make(first):
        return nn.Sequential(first, nn.utils.parametrizations.weight_norm(nn.Linear(4, 2)))

    saved, model, x = make(nn.Linear(3, 4)), make(nn.LazyLinear(4)), torch.rand(2, 3)
    assert not attach(model, store.load(store.save("m", state(saved)))).copied
    assert torch.equal(model(x), saved(x))


def test_extra_state_goes_through_its_module(store):
    class Counting(nn.Linear):
        calls = 0

        def get_extra_state(self):
            return {"calls": self.calls}

        def set_extra_state(self, extra):
            self.calls = extra["calls"]

    saved, model = Counting(2, 2), Counting(2, 2, device="meta")
    saved.calls = 5
    tree = store.load(store.save("m", state(saved)))
    assert list(attach(model, tree).copied) == ["_extra_state"]
    assert (model.calls, model.weight.data_ptr()) == (5, tree["weight"].data_ptr())


def test_each_old_tensor_is_freed_before_the_next_is_copied(store):
    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.Tensor.to:
                alive.append(sum(not storage.expired() for storage in old))
            return function(*args, **kwargs or {})

    model, alive = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), []
    floats = {name: tensor.half() for name, tensor in model.state_dict().items() if tensor.is_floating_point()}
    old = [StorageWeakRef(model.state_dict()[name].untyped_storage()) for name in floats]
    tree = store.load(store.save("m", floats))
    with Watch():
        attach(model, tree, strict=False)
    assert alive == [6, 5, 4, 3, 2, 1]


def sharded_rank(rank, ranks, folder):
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("gloo", init_method=f"file://{folder}/meeting", rank=rank, world_size=ranks)
    try:
        tree, sample = mstore.Store(f"{folder}/store").load("m"), torch.ones(4)
        model = fully_shard(nn.Linear(4, 5), mesh=torch.distributed.init_device_mesh("cpu", (ranks,)))
        # This leaves it gathered.
        model(sample)
        assert set(attach(model, tree).copied) == {"weight", "bias"}
        assert torch.equal(model(sample), nn.functional.linear(sample, **tree))
        with pytest.raises(MismatchError, match="full_tensor"):
            attach(nn.Linear(4, 5), model.state_dict())
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.needs(torch="2.7")
def test_fsdp2_gets_its_shards(store, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store.save("m", nn.Linear(4, 5).state_dict())
    sharded_rank(0, 1, tmp_path)


@pytest.mark.long
@pytest.mark.needs(torch="2.7")
def test_fsdp2_on_two_ranks(store, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store.save("m", nn.Linear(4, 5).state_dict())
    torch.multiprocessing.spawn(sharded_rank, (2, tmp_path), nprocs=2)
