"""Any PyTorch file gives up its tensors, and runs nothing."""

import collections
import functools
import io
import os
import sys
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from record_samples import Attributes, Callback, Config, Mode, Point, Schedule, Steps, listed_values
from test_format_torch import assert_same, both_containers, rezip, saved  # noqa: F401
from torch import _weights_only_unpickler

import mstore
from mstore import Record

# ruff: noqa: F811
every_protocol = pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*(prototype|experimental|deprecated)")


class Calls:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


@both_containers
@every_protocol
def test_listed_values_under_every_protocol(saved, zipped, protocol):
    tree = listed_values() | {"w": torch.ones(2), "ints": [True, False, 2**31, -(2**63), -(2**63) - 1, 255**40, 0]}
    tree |= {"text": ["\ud800", torch.__version__], "permuted": np.ones((2, 3, 4)).swapaxes(0, 1)}
    tree["defaults"] = collections.defaultdict(list, a=[1])
    if protocol >= 4:
        tree["format"] = torch.channels_last
    path = saved(tree, zipped, pickle_protocol=protocol)
    loaded = mstore.load_file(path)
    tree["text"][1] = str(torch.__version__)
    assert_same(loaded, tree)


@both_containers
@every_protocol
def test_unknown_objects_are_records(saved, store, zipped, protocol):
    weight = torch.arange(3.0)
    tree = {
        "object": Callback(best=weight),
        "by class": {Callback: 1, Callback(): 2, Callback(): 3},
        "function": torch.nn.functional.mse_loss,
        "dict": Attributes(lr=0.5, w=weight),
        "list": Steps([1, weight]),
        "point": Point(1, 2),
        "config": Config(),
        "others": [io.BytesIO(b"abc") if protocol > 1 else None, np.array(["a"]), np.array([None]), np.str_("a")],
    }
    if protocol == 1:
        del tree["config"]
    path = saved(tree, zipped, pickle_protocol=protocol)
    assert list(mstore.open_file(path)) == ["object/best", "dict/w", "list/1"]
    loaded = mstore.load_file(path)
    assert (loaded["object"].type, loaded["object"].state["best"].tolist()) == ("record_samples.Callback", [0, 1, 2])
    assert list(loaded["by class"].values()) == [1, 2, 3]
    assert loaded["by class"][Record("record_samples.Callback", form="name")] == 1
    assert loaded["function"] == Record("torch.nn.functional.mse_loss", form="name")
    assert (loaded["dict"]["lr"], loaded["list"].contents[0]) == (0.5, 1)
    assert list(dict(loaded["dict"])) == ["lr", "w"]
    assert store.save("m", loaded).id == store.import_model(path, "n").id

    made = store.load("m", types=[Callback, Attributes, Steps, Config, Schedule, Mode, *[Point] * (protocol > 1)])
    assert made["by class"][Callback] == 1
    assert_same(vars(made["object"]), {"best": weight})
    for name in tree.keys() & {"dict", "list", "config", *["point"] * (protocol > 1)}:
        assert_same(made[name], tree[name])


def test_every_name_that_torch_allows(saved):
    allowed = _weights_only_unpickler._get_allowed_globals()
    body = b"".join(b"c%s\n%s\n" % tuple(name.encode().rsplit(b".", 1)) for name in allowed)
    path = rezip(saved(None), {"data.pkl": b"\x80\x02](" + body + b"e."})
    for name, ours, theirs in zip(allowed, mstore.load_file(path), torch.load(path, weights_only=True), strict=True):
        # No value of a checkpoint is one of torch's private functions, or its stand-in for a storage's class.
        is_value = isinstance(theirs, type | torch.dtype | torch.qscheme) and not name.endswith("Storage")
        assert ours == (theirs if is_value else Record(name, form="name")), name


def rebuilt_by_torch():
    """A value for each of torch's functions that rebuild a tensor."""
    utils, dense = torch._utils, torch.arange(6.0).reshape(2, 3)
    storage, hooks = dense._typed_storage(), collections.OrderedDict()
    return {
        "_rebuild_tensor": Calls(utils._rebuild_tensor, (storage, 1, (2,), (2,))),
        "_rebuild_tensor_v2": dense,
        "_rebuild_tensor_v3": dense.to(torch.uint16),
        "_rebuild_parameter": torch.nn.Parameter(dense),
        "_rebuild_parameter_with_state": Calls(utils._rebuild_parameter_with_state, (dense, False, hooks, {})),
        "_rebuild_sparse_tensor": dense.to_sparse(),
        "_rebuild_qtensor": torch.quantize_per_tensor(dense, 0.5, 1, torch.qint8),
        "_rebuild_meta_tensor_no_storage": torch.nn.Parameter(dense.T.to("meta")),
        "_rebuild_nested_tensor": torch.nested.nested_tensor([dense, dense[:1]]),
        "_rebuild_device_tensor_from_cpu_tensor": Calls(
            utils._rebuild_device_tensor_from_cpu_tensor, (dense, torch.float32, "xla:0", False)
        ),
        "_rebuild_device_tensor_from_numpy": Calls(
            utils._rebuild_device_tensor_from_numpy, (dense.numpy().T, torch.bfloat16, "xla:0", False)
        ),
        "Parameter": Calls(torch.nn.Parameter, (dense, False)),
        "Tensor": Calls(torch.Tensor, (), (storage, 1, (2,), (2,))),
    }


@pytest.mark.filterwarnings("ignore:.*Python attributes")
def test_every_way_that_torch_rebuilds_a_tensor(saved):
    tree = rebuilt_by_torch()
    functions = {function.__name__ for function in _weights_only_unpickler._tensor_rebuild_functions()}
    assert functions - tree.keys() == {"_rebuild_wrapper_subclass"}
    path = saved(tree)
    ours, theirs = mstore.load_file(path), torch.load(path, map_location="cpu", weights_only=False)
    assert repr(ours) == repr(theirs)
    assert ours["_rebuild_meta_tensor_no_storage"].stride() == (1, 3)


def test_dtypes_that_mstore_lacks_keep_their_bits(saved):
    dtypes = torch.complex32, torch.bits16, torch.bits8, torch.bits4x2
    viewed = [torch.arange(16, dtype=torch.uint8).view(dtype)[1:] for dtype in dtypes]
    packed = [torch.quantize_per_tensor(torch.arange(7.0), 2, 0, dtype) for dtype in (torch.quint4x2, torch.quint2x4)]
    loaded = mstore.load_file(saved([viewed, packed]))
    for ours, theirs in zip(loaded[0], viewed, strict=True):
        assert (ours.dtype, ours.view(torch.uint8).tolist()) == (theirs.dtype, theirs.view(torch.uint8).tolist())
    for ours, theirs in zip(loaded[1], packed, strict=True):
        assert (ours.dtype, ours.dequantize().tolist()) == (theirs.dtype, theirs.dequantize().tolist())


class Tagged(torch.Tensor):
    pass


def test_tensor_subclasses(saved):
    from torch.testing._internal.two_tensor import TwoTensor

    path = saved({"tagged": torch.ones(2).as_subclass(Tagged), "two": TwoTensor(torch.ones(1), torch.zeros(1))})
    with pytest.warns(mstore.LossWarning, match="without their subclasses|Tagged"):
        model = mstore.open_file(path)
    assert {name: model[name].tolist() for name in model} == {"tagged": [1, 1], "two/a": [1], "two/b": [0]}
    assert model.tree()["two"].type.endswith(".TwoTensor")


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body = torch.nn.Sequential(torch.nn.Linear(2, 2, bias=False), torch.nn.BatchNorm1d(2))
        self.again = self.body[0]
        self.rnn = torch.nn.GRU(2, 2)
        self.register_buffer("count", torch.zeros(1))
        self.scale = torch.nn.Parameter(torch.ones(2))

    def forward(self, x):
        return self.rnn(self.again(self.body(x)) * self.scale)[0]


def assert_gives_the_state_dict(path, module, others=()):
    expected, model = module.state_dict(), mstore.open_file(path)
    assert list(model) == [*expected, *others]
    assert_same([model[name].data for name in expected], list(expected.values()))
    module.load_state_dict(mstore.load_file(path))
    return model.tree()


@both_containers
@pytest.mark.parametrize("protocol", [1, 2, 5])
def test_a_whole_module(saved, store, zipped, protocol):
    net = Net()
    del net.rnn
    net.body.register_buffer("cache", torch.ones(1), persistent=False)
    vars(net.body)["owner"] = net
    path = saved(net, zipped, pickle_protocol=protocol)
    record = assert_gives_the_state_dict(path, net, ["@args/0/body.cache"])
    assert record.type == f"{__name__}.Net" and record["again.weight"] is record["body.0.weight"]
    attributes = record.args[0]
    assert (attributes["body.1"].type, attributes["body.1.eps"]) == ("torch.nn.modules.batchnorm.BatchNorm1d", 1e-5)
    assert store.save("m", record).id == store.import_model(path, "n").id
    with pytest.raises(mstore.UnsupportedError, match="load_state_dict"):
        mstore.load_file(path, types=Net)


def test_modules_of_other_kinds_and_places(saved):
    for module in (Net(), torch.fx.symbolic_trace(Net().body)):
        assert_gives_the_state_dict(saved(module), module)
    assert list(mstore.open_file(saved({"ema": torch.nn.Linear(1, 1)}))) == ["ema/weight", "ema/bias"]


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.filterwarnings("error::mstore.LossWarning")
def test_the_hooks_of_torchs_own_wrappers_are_followed(saved, protocol):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper, offload_wrapper

    inner = torch.nn.Sequential(checkpoint_wrapper(torch.nn.Linear(2, 2)), torch.nn.BatchNorm1d(2))
    module = offload_wrapper(torch.nn.Sequential(inner, torch.nn.utils.spectral_norm(torch.nn.Linear(2, 2))))
    model = mstore.open_file(saved(module, pickle_protocol=protocol))
    assert_same(
        {name: model[name].data for name in model if not name.startswith("@")}, dict(module.state_dict().items())
    )


def test_a_compiled_module(saved):
    compiled = torch.compile(torch.nn.Linear(2, 2), backend="eager")
    assert_gives_the_state_dict(saved(compiled), compiled)


def test_a_quantised_module_is_said_to_have_other_names(saved):
    module = torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(torch.nn.Linear(2, 2)))
    with pytest.warns(mstore.LossWarning, match="quantised layers .* not under their state_dict names"):
        model = mstore.open_file(saved(module))
    assert [model[name].tolist() for name in model] == [
        module[0].weight().int_repr().tolist(),
        module[0].bias().tolist(),
    ]


@pytest.mark.parametrize("subtree", [None, "ema"])
def test_a_module_is_converted_to_its_state_dict(saved, tmp_path, subtree):
    module, out = torch.nn.Linear(2, 2), tmp_path / "m.safetensors"
    module.register_buffer("cache", torch.ones(1), persistent=False)
    with pytest.warns(mstore.LossWarning) as caught:
        mstore.convert(saved({subtree: module} if subtree else module), out, subtree=subtree)
    said = " ".join(str(warning.message) for warning in caught)
    assert "which lacks '@args/0/cache'" in said and "--subtree" not in said
    assert_same(dict(sorted(safetensors.torch.load_file(out).items())), dict(sorted(module.state_dict().items())))


def drop_bias(module, state, prefix, metadata):
    del state[prefix + "bias"]


def test_a_hook_that_cannot_be_run_is_named(saved):
    module = torch.nn.Sequential(torch.nn.Linear(1, 1))
    module[0].register_state_dict_post_hook(drop_bias)
    with pytest.warns(mstore.LossWarning, match="without running their state_dict hooks"):
        assert list(mstore.open_file(saved(module))) == ["0.weight", "0.bias"]


def test_torchscript(tmp_path):
    net, path = Net().eval(), tmp_path / "script.pt"
    torch.jit.trace(net.body, torch.ones(3, 2)).save(path)
    assert_gives_the_state_dict(path, torch.jit.load(path))
    net.table = torch.ones(5)
    torch.jit.script(net).save(path)
    assert_gives_the_state_dict(path, torch.jit.load(path), ["@args/0/table"])
    torch.jit.freeze(torch.jit.script(net.again)).save(path)
    assert_same(dict(mstore.open_file(path)), {"@args/1/0": net.again.weight.data})


@both_containers
@every_protocol
def test_no_code_runs_on_any_route(saved, store, cli, tmp_path, zipped, protocol):
    ran = tmp_path / "ran"
    shell, source = Calls(os.system, (f"touch {ran}",)), f"open({str(ran)!r}, 'w')"
    tree = {"w": torch.ones(1), "shell": shell, "keys": {Calls(eval, (source,)): 1}, "inner": Callback(x=(shell,))}
    path = saved(tree, zipped, pickle_protocol=protocol)
    loaded = mstore.load_file(path)
    assert loaded["shell"] == Record("posix.system", (f"touch {ran}",))
    assert loaded["keys"] == {Record("builtins.eval", (source,)): 1}
    assert "posix.system at shell and 1 more" in (shown := cli("inspect", path).stdout) and "builtins.eval" in shown

    store.export_model(store.save("m", loaded), again := tmp_path / "again.mstore")
    assert mstore.load_file(again)["shell"] == loaded["shell"]
    with pytest.warns(mstore.LossWarning):
        store.export_model("m", tmp_path / "m.safetensors")
    with pytest.raises(mstore.Error):
        store.export_model("m", tmp_path / "out.pt", format="torch")
    torch.save(loaded, tmp_path / "again.pt")
    assert torch.load(tmp_path / "again.pt", weights_only=False)["shell"] == loaded["shell"]
    assert not ran.exists()


def test_calls_that_leave_no_value_are_still_named(saved, cli):
    tagged = torch.ones(1)
    tagged.note = Calls(eval, ("1",))
    with pytest.warns(mstore.LossWarning, match="Python attributes|also names 'builtins.eval'"):
        assert mstore.open_file(saved(tagged)).metadata == {"mstore.dropped_types": ["builtins.eval"]}
    path = rezip(saved(None), {"data.pkl": b"\x80\x02cantigravity\nfly\n)R0K\x01."})
    assert cli("inspect", path, "--json")["records"] == [{"type": "antigravity.fly", "count": 0, "first": None}]
    assert "antigravity" not in sys.modules


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (b"(K\x01im\nOld\n}b", Record("m.Old", (1,), {})),
        (b"(cm\nOld\no", Record("m.Old")),
        (b"cm\nf\n)RK\x01\x85R", Record("mstore.call", (Record("m.f"), (1,)))),
        (b"cm\nC\n)}U\x01kK\x01s\x92", Record("copyreg.__newobj_ex__", (Record("m.C", form="name"), (), {"k": 1}))),
        (b"\x82\x07", Record("mstore.extension.7", form="name")),
        (b"U\x02idQ", Record("mstore.persistent_id", ("id",))),
        (b"cm\n\xff\n", Record("m.\\xff", form="name")),
    ],
)
def test_rare_opcodes(saved, body, expected):
    assert mstore.load_file(rezip(saved(None), {"data.pkl": b"\x80\x02" + body + b"."})) == expected


def test_another_compression_is_named(saved):
    with pytest.raises(mstore.UnsupportedError, match="other than deflate; zip it again"):
        mstore.open_file(rezip(saved(torch.ones(1)), {}, zipfile.ZIP_BZIP2))


def test_cycles(saved):
    cycle = [torch.ones(1)]
    cycle.append([cycle])
    assert mstore.load_file(saved(cycle))[1] == [Record("mstore.cycle", ("builtins.list", 1))]
    parent = Callback()
    parent.child = Callback(parent=parent, w=torch.ones(1))
    parent.child.me = parent.child
    assert list(mstore.open_file(saved(parent))) == ["child/w"]
    made = mstore.load_file(saved(parent), types=Callback)
    assert made.child.parent is made and made.child.me is made.child


def doubled(first, double):
    return functools.reduce(lambda inner, _: double(inner, inner), range(40), first)


def clique():
    members = [Callback() for _ in range(40)]
    for member in members:
        member.others = members[:]
    return members


@pytest.mark.parametrize(
    "bomb",
    [
        pytest.param(lambda: doubled([0], lambda *both: both), id="tuples"),
        pytest.param(lambda: ["x" * 100_000] * 2_000, id="text"),
        pytest.param(clique, id="clique", marks=pytest.mark.long),
        pytest.param(lambda: doubled(torch.nn.ReLU(), torch.nn.Sequential), id="modules", marks=pytest.mark.long),
    ],
)
def test_repeats_are_bounded_and_hide_no_tensor(saved, bomb):
    weight = torch.ones(1)
    with pytest.warns(mstore.LossWarning, match="repeats past the limit"):
        assert list(mstore.open_file(saved({"a": weight, "bomb": bomb(), "b": weight}))) == ["a", "b"]
