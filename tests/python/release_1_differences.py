"""Where release 1's own tests and today's product part. Names start in its tests/ folder."""

from dataclasses import dataclass, field

#: What tests release 1's repository or its private code, and not the product. Its --long tests are not run either.
LEFT_OUT = {
    "python/test_bench.py": "its benchmarks",
    "python/test_docs.py": "its manual",
    "python/test_install.py": "its packaging",
    "python/test_needs.py": "its set-up scripts",
    "python/test_torch_leaves.py::test_remote_": "its private stand-in for a GPU; test_gpu.py has today's",
    "perl/pod.t": "where its documentation lies",
}

#: Private names that its tests reach for.
MOVED = {
    "python/test_spark.py": {
        "mstore._spark.read": "mstore._spark.broadcast.read",
        'mstore._spark, "read"': 'mstore._spark.broadcast, "read"',
    },
    "python/test_torch_leaves.py": {
        "from mstore import _leaves, _torch_leaves\nfrom mstore._native import native\n": ""
    },
}


@dataclass
class Difference:
    """Tests that fail today. The reason can only be a wrong result that is corrected, and then CHANGELOG.md tells it,
    or a refusal that is now a feature. Anything else is a broken promise."""

    file: str
    tests: list[str]
    reason: str
    #: With these replacements the tests pass. There are none where a test has nothing else to check.
    edits: dict[str, str] = field(default_factory=dict)

    def names(self) -> list[str]:
        return [f"{self.file}::{test}" for test in self.tests] or [self.file]


def cases(test: str, *ids: str) -> list[str]:
    return [f"{test}[{each}]" for each in ids]


def accepting(refusal: str) -> dict[str, str]:
    return {f"with pytest.raises({refusal}):": "if True:"}


CORRECTED = [
    Difference(
        "python/test_format_torch.py",
        ["test_values_that_become_plainer_are_named"],
        "A PyTorch file's sets, Counters, defaultdicts and devices loaded as lists, dicts and strings.",
        {
            "Counters.*defaultdicts.*devices.*sets.*attributes": "attributes",
            '[[1], {5: 1}, {"a": []}, "cuda:1", 1,': '[{1}, {5: 1}, {"a": []}, torch.device("cuda:1"), 1,',
        },
    ),
    Difference(
        "python/test_safetensors.py",
        ["test_other_weights_are_reported_and_a_tie_is_an_error"],
        "`select` left out a model's configuration in silence. The import is the same, with a warning.",
        {"def test_other_weights_": '@pytest.mark.filterwarnings("ignore:select leaves out")\ndef test_other_weights_'},
    ),
]

NO_LONGER_REFUSED = [
    Difference(
        "python/test_command_interface.py",
        [
            "test_every_source_lists_the_same_commands",
            *cases("test_every_source_lists_the_same_flags", "inspect TARGET", "import SOURCE NAME", "ls", "log NAME"),
            *cases("test_every_source_lists_the_same_flags", "derive BASE [NAME]", "export REF OUT", "convert IN OUT"),
            *cases("test_every_source_lists_the_same_flags", "diff A B", "du", "verify [TARGET]", "tag REF TAG", "gc"),
            *cases("test_every_source_lists_the_same_flags", "untag NAME TAG", "rm REF", "prune NAME --keep N"),
            *cases("test_every_source_lists_the_same_flags", "cp REF... OTHER_STORE"),
            *cases("test_json_has_the_promised_keys_and_the_page_names_them", "cp m other", "du", "inspect m --stats"),
        ],
        "There are more commands and flags, and more keys that report on them. All of release 1's are there.",
        {
            " == sorted(NAMES)": ' and set(complete("")) >= set(NAMES)',
            "[entry.split()[0] for entry in manual_entries()] == NAMES": "set(NAMES) <= set(entries())",
            "manual_entries()[NAMES.index(name)]": "entries()[name]",
            "def complete(": "def entries():\n    return {e.split()[0]: e for e in manual_entries()}\ndef complete(",
            "== flags | COMMON": ">= flags | COMMON",
            '"--")) == {': '"--")) >= {',
            "flags_in(entry) == flags": "flags_in(entry) >= flags",
            "keys_of(report) == set(": "keys_of(report) >= set(",
            "for key in keys_of(report) if": "for key in JSON_KEYS[line].split() if",
        },
    ),
    Difference(
        "python/test_public_names.py",
        ["test_the_names_and_signatures_are_the_released_ones"],
        "There are more names and keywords. test_its_python_calls_mean_what_they_meant looks for release 1's.",
    ),
    Difference(
        "python/test_languages.py",
        ["test_both_bindings_have_the_same_operations"],
        "There are more classes, and a few differ by each language's habits. Today's test of this name lists them.",
    ),
    Difference(
        "perl/public.t",
        [],
        "There are more calls and options. All of release 1's are there.",
        {
            "is_deeply( { map { $_ => calls_of($_) } @packages }, \\%CALLS, 'the calls' );": """
                sub holds ( $now, $then, $name ) { like( " $now ", qr/ $_ /, $name ) for split q{ }, $then }
                holds( calls_of($_), $CALLS{$_}, $_ ) for keys %CALLS;
                is_deeply( [ grep { my $name = $_; !grep { $_ eq $name } @packages } keys %CALLS ], [] );""",
            """is( $message =~ tr/,//dr, "there""": """holds( $message =~ tr/,//dr, "there""",
        },
    ),
    Difference(
        "python/test_command_mistakes.py",
        ["test_a_mistake_is_named_and_changes_nothing[import distilbert/distilgpt2 gpt-1-fetch a hub model first]"],
        "Hub models are imported, so the hint is to write hf://.",
        {"assert message in done.stderr": "assert 'hf://distilbert/distilgpt2' in done.stderr"},
    ),
    Difference(
        "python/test_format_gguf.py",
        ["test_what_cannot_be_read_or_written_is_named"],
        "Big-endian GGUF is read.",
        accepting('mstore.UnsupportedError, match="big-endian"'),
    ),
    Difference(
        "python/test_format_numpy.py",
        cases("test_arrays_that_are_not_numbers_are_named", "array0-record", "array1-pickled object", "array2-string"),
        "Arrays of records and strings are read, and one of pickled objects is skipped with a warning.",
    ),
    Difference(
        "python/test_format_numpy.py",
        cases("test_mxnets_sparse_arrays", "csr", "row_sparse"),
        "A sparse format that MXNet lacks is read as its plain arrays.",
        accepting("""mstore.UnsupportedError, match="'csc'\""""),
    ),
    Difference(
        "python/test_format_routes.py",
        ["test_every_public_file_imports_as_it_opens"],
        "Arrays of records are read.",
        {'path.name == "structured.npy"': "False"},
    ),
    Difference(
        "python/test_format_torch.py",
        cases("test_no_code_runs_and_the_global_is_named", "zip", "legacy"),
        "Unknown objects are read as Records, and still no code runs.",
        accepting('mstore.UnsupportedError, match=f"m.pt.*{name}.*never runs code"'),
    ),
    Difference(
        "python/test_format_torch.py",
        ["test_the_advice_for_a_namespace_works"],
        "A Namespace is read.",
        accepting(r'mstore.UnsupportedError, match=r"torch\.load\(path, weights_only=False\).*vars\(x\)"'),
    ),
    Difference(
        "python/test_format_torch.py",
        ["test_expansion_and_cycles_are_bounded", "test_torchscript_and_plain_pickles_are_named"],
        "Cycles and repeats past the limit are read as Records, and TorchScript gives up its tensors.",
    ),
    Difference(
        "python/test_models.py",
        ["test_a_bad_option_is_named[option1]"],
        'The framework may be "jax".',
    ),
    Difference(
        "python/test_models.py",
        ["test_a_writer_consumes_each_tensor_and_never_ties"],
        "Sets are saved.",
        {'("bad", {1})': '("bad", object())'},
    ),
    Difference(
        "python/test_safetensors.py",
        ["test_a_bad_file_is_refused_with_its_cause[1]"],
        "Bytes after the last tensor are left out, with a warning.",
    ),
    Difference(
        "python/test_trees.py",
        cases("test_a_refused_value_is_named_and_nothing_changes", "set", "enum", "float key", "bool key"),
        "Sets, Enums and keys of any plain value are saved.",
    ),
]

DIFFERENCES = CORRECTED + NO_LONGER_REFUSED
