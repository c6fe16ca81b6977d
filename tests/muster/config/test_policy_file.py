import random

import pytest

from controlplane.tenancy.policy import ModelPolicy, Policy, TenantPolicy
from muster.config.document import ConfigError
from muster.config.policy_file import PolicyFile, as_yaml, differences


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (path := tmp_path / "p.yaml").write_bytes(text.encode(encoding))
        return PolicyFile(path).policy

    return read


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("tenant:\n  a: {}", "line 1: tenant: unknown key; did you mean `tenants`?"),
        (
            "tenants:\n  a:\n    wieght: 1",
            "line 3: tenants.a.wieght: unknown key; did you mean `we",
        ),
        ("tenants:\n  a: {}\n  a: {}", "line 3: tenants.a: it is given twice, first on line 2"),
        (
            "tenants:\n  a: {weight: 1,\n    Weight: 2}",
            "line 3: tenants.a.Weight: it is given twice",
        ),
        *(
            (f"tenants:\n  a:\n    weight: {value}", "line 3: tenants.a.weight: ")
            for value in (".nan", "nan", ".inf", "-1", "0", "high", "true", "[1]", "1,5", "")
        ),
        *(
            (f"tenants:\n  a:\n    max_concurrent: {value}", "line 3: tenants.a.max_concurrent: ")
            for value in ("1.5", "200.000", "200,000", "0", "-4", "1k", "9" * 5000)
        ),
        ("tenants:\n  a: {tokens_per_minute: 200,000}", "line 2: tenants.a.000: unknown key"),
        ("tenants:\n  a: {own_cache: maybe}", "expected true or false"),
        ("tenants:\n  a: {default_tier: gold}", "expected one of default, flex, priority"),
        ("tenants:\n  a:\n    models: x, y", "write several as"),
        ("tenants:\n  a b: {}", "line 2: tenants: a tenant's name"),
        ("tenants: [a]", "line 1: tenants: expected `key: value` lines"),
        ("models:\n  m: {ttft_target: 2s}", "line 2: models.m.ttft_target: expected a number"),
        (
            "models:\n  m: {aliases: [x]}\n  n: {aliases: [x]}",
            "line 3: models.n.aliases: `x` is al",
        ),
        ("models:\n  m: {aliases: [n]}\n  n:", "line 2: models.m.aliases: `n` is also the name"),
        ("tenants:\n\ta: {}", "line 2: this is not valid YAML"),
        ("", "empty"),
    ],
)
def test_a_mistake_is_named_with_its_line_and_key(read, text, said):
    with pytest.raises(ConfigError) as error:
        read(text)
    assert said in error.value.message


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_file_from_windows_with_anchors_reads_like_a_clean_one(read, encoding):
    text = (
        "# Équipes\r\ntenants:\r\n  base: &b {Weight: '2', max-concurrent: 1_000}\r\n"
        "  é: {<<: *b, weight: 3, models: m}\r\n  no:\r\n  007: *b\r\n"
    )
    base = TenantPolicy(weight=2, max_concurrent=1000)
    own = TenantPolicy(weight=3, max_concurrent=1000, models=("m",))
    assert read(text, encoding).tenants == {
        "base": base,
        "é": own,
        "no": TenantPolicy(),
        "007": base,
    }


@pytest.mark.parametrize("seed", range(20))
def test_a_policy_that_is_printed_reads_back_the_same(read, seed):
    chance = random.Random(seed)
    names = ["null", "yes", "1e3", "0x10", "a: b", "#c", "模型", "~", "*", "Qwen/Qwen3-8B", "<<"]
    chance.shuffle(names)
    tenants = {
        name: TenantPolicy(
            weight=chance.choice([1.0, 1e-5, 0.1, 3.0]),
            tokens_per_minute=chance.choice([None, 10**15]),
            models=chance.choice([None, (), tuple(names[:3])]),
            own_cache=chance.random() < 0.5,
        )
        for name in chance.sample(["null", "on", "12", "a.b"], seed % 4)
    }
    models = {n: ModelPolicy(aliases=(names.pop(),), itl_target=0.05) for n in names[: seed % 5]}
    policy = Policy(tenants=tenants, models=models)
    assert read(as_yaml(policy)) == policy


def test_differences_name_each_setting(read):
    old = read("tenants: {a: {weight: 2}, b: {}}")
    new = read("tenants: {a: {max_concurrent: 4}}\nmodels: {m: {aliases: x}}")
    assert list(differences(old, new)) == [
        "~ tenants.a.weight: 2 -> 1",
        "~ tenants.a.max_concurrent: null -> 4",
        "- tenants.b",
        "+ models.m: {aliases: [x]}",
    ]
