import re
from pathlib import Path

import pytest

from headrace_learner.loop_settings import ExplorationSettings
from headrace_learner.settings import Settings
from headrace_learner.settings_file import SettingsError, differences, load_settings, template
from headrace_schemas.errors import HeadraceError
from headrace_schemas.spaces import Space, Spaces

BOX, DISCRETE = '{ type = "box", shape = [4] }', '{ type = "discrete", n = 2 }'
REAL = f'name = "pricing"\nspaces.observation = {BOX}\nspaces.action = {DISCRETE}\n'
SIMULATED = 'name = "pricing"\nspaces.env = "CartPole-v1"\n'


def dict_of(**parts):
    return f'{{ type = "dict", spaces = {{ {", ".join(f"{key} = {part}" for key, part in parts.items())} }} }}'


def with_box(keys):
    return REAL.replace(DISCRETE, f'{{ type = "box", {keys} }}')


@pytest.fixture
def load(tmp_path):
    def write_and_load(text, encoding="utf-8"):
        (tmp_path / "headrace.toml").write_bytes(text.encode(encoding))
        return load_settings(tmp_path / "headrace.toml")

    return write_and_load


def test_real_spaces_explore_little_and_a_simulator_starts_wide(load):
    real, simulated = load(REAL), load(SIMULATED)
    assert real.spaces.resolve() == simulated.spaces.resolve() == Spaces.of((4,), 2)
    assert (real.exploration.start, real.rollout.interval_seconds) == (0.1, 10)
    assert (simulated.exploration.start, simulated.rollout.interval_seconds) == (1, 0.1)
    assert load(SIMULATED + "exploration.start = 0.3").exploration.start == 0.3
    assert load(SIMULATED + 'exploration.schedule = "constant"').exploration.start == 0.1


def test_paths_are_relative_to_the_file(load, tmp_path):
    settings = load(REAL + 'checkpoints.mirrors = ["spare", "s3://bucket/x", "~/far"]')
    assert settings.loop_dir == tmp_path / "data" / "pricing"
    assert settings.checkpoints.mirrors == (str(tmp_path / "spare"), "s3://bucket/x", str(Path.home() / "far"))


def test_the_environment_overrides_single_keys(load, monkeypatch):
    text = SIMULATED + "algorithm = { gamma = 0.5, learning_rate = 0.1 }"
    before = load(text)
    overrides = {"ALGORITHM__LEARNING_RATE": "3e-4", "ALGORITHM__HIDDEN": "[8]", "ALGORITHM__DOUBLE": "false"}
    for key, value in (overrides | {"SEED": "7", "NAME": "", "EXPLORATION__END": "0.5"}).items():
        monkeypatch.setenv(f"HEADRACE_{key}", value)
    assert list(differences(before, load(text)).values()) == [
        "algorithm.double: true -> false",
        "algorithm.hidden: [64, 64] -> [8]",
        "algorithm.learning_rate: 0.1 -> 0.0003",
        "exploration.end: 0.05 -> 0.5",
        "seed: 0 -> 7",
    ]


@pytest.mark.parametrize(
    ("key", "value"), [("ALGORITHM__GAMMA", "2"), ("ALGORITHM__GAMA", "1"), ("ALGORITHM__HIDDEN", "8,8"), ("SEED", "x")]
)
def test_a_wrong_override_names_its_variable(load, monkeypatch, key, value):
    monkeypatch.setenv(f"HEADRACE_{key}", value)
    with pytest.raises(SettingsError, match=f"^HEADRACE_{key}: "):
        load(REAL)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "name: required"),
        ('name = "a"', "spaces: required"),
        ('name = "a"\n[spaces]', "spaces: give either env, or both"),
        (REAL + 'spaces.env = "CartPole-v1"', "spaces: give either env, or both"),
        (REAL.replace("pricing", "my loop"), "toml: name: expected 1 to 200 letters"),
        (REAL + "algorithm.gamma = 1.5", "algorithm.gamma: expected less than or equal to 1, got 1.5"),
        (REAL + "algorithm.gamma = nan", "algorithm.gamma: "),
        (REAL + "algorithm.gama = 0.5", "algorithm.gama: unknown key; did you mean algorithm.gamma?"),
        (REAL + "training.batch_size = 8", "did you mean algorithm.batch_size?"),
        (REAL + 'kafka.env = "CartPole-v1"', "did you mean spaces.env?"),
        (REAL + "_env_file = 1", "_env_file: unknown key"),
        (REAL + 'algorithm = "dqn"', "algorithm: expected a table"),
        (REAL + 'algorithm.name = "ppo"', "algorithm.name: expected dqn, sac, bandit, module:object, got 'ppo'"),
        (REAL + 'algorithm.network = "nets.py"', "algorithm.network: expected module:object, got 'nets.py'"),
        (REAL + 'rewards.function = "rewards.shape"', "rewards.function: expected module:object"),
        (REAL + "rewards.window_seconds = 0", "rewards.window_seconds: expected greater than or equal to 0.001"),
        (REAL + 'rewards.window_seconds = "10m"', "rewards.window_seconds: expected a valid number"),
        (REAL + 'rewards.combine = "mean"', "rewards.combine: expected 'sum', 'first' or 'max'"),
        (
            REAL + "rewards = { window_seconds = 600, memory_seconds = 60 }",
            "memory_seconds must be at least two windows",
        ),
        (REAL + "rewards.window_seconds = 604800", "toml: kafka.retention_days: expected at least"),
        (REAL + "rewards.scales.energy = 2", "rewards: scales needs a function"),
        (REAL + "algorithm.hidden = 64", "algorithm.hidden: expected a list"),
        (REAL + "algorithm.hidden = [true]", "algorithm.hidden: is not a switch, but got true"),
        (REAL + "algorithm.gamma = true", "algorithm.gamma: is not a switch"),
        (REAL + "seed = false", "seed: is not a switch, but got false"),
        (REAL + "checkpoints.interval_episodes = true", "checkpoints.interval_episodes: is not a switch"),
        (REAL + "replay.capacity = 1.5", "replay.capacity: "),
        (REAL + 'training.device = "gpu"', "training.device: "),
        (REAL + "exploration.end = 0.5", "exploration: end (0.5) is above start (0.1)"),
        (REAL + 'exploration = { schedule = "exponential", end = 0 }', "exploration: an exponential schedule"),
        (REAL.replace("n = 2", "n = 1"), "spaces: action: expected 2 to 10,000 choices, got 1"),
        (REAL.replace("[4]", "[1000, 1000]"), "spaces: observation: expected at most 400,000 bytes"),
        (REAL.replace("[4]", '[4], dtype = "complex64"'), "dtype complex64 is not supported"),
        (REAL.replace("shape = [4]", "n = 4"), "spaces.observation: a box takes dtype, high, low, shape, not n"),
        (REAL.replace(BOX, '{ type = "dict" }'), "spaces.observation: a dict needs spaces"),
        (REAL.replace(BOX, '{ type = "tuple" }'), "got 'tuple'"),
        (REAL.replace(BOX, dict_of(a=dict_of(b=BOX))), "observation['a']: a dict inside a dict is not supported"),
        (REAL.replace(BOX, dict_of(mask=BOX)), "observation['mask']: the exported model needs this name"),
        (REAL.replace(BOX, dict_of()), "a Dict needs 1 to 1,000 keys"),
        (REAL.replace(DISCRETE, BOX), "action: a box needs low and high"),
        (REAL.replace(DISCRETE, '{ type = "multi_binary", n = 3 }'), "action: a multi_binary is not supported"),
        (with_box("low = [0], high = [inf]"), "action: expected finite bounds with low at most high, got 0.0 to inf"),
        (with_box("low = 2, high = 1"), "with low at most high, got 2.0 to 1.0"),
        (with_box("low = [0, 0], high = [1, 2, 3]"), "numbers in low and high that fit shape [2]"),
        (with_box("low = 1e9, high = 1.000001e9"), "float32 cannot resolve the range"),
        (with_box('low = 0, high = 9, dtype = "int32"'), "of int32 from 0.0 to 9.0 is not supported"),
        (REAL + r'data_dir = "C:\Users\me"', "in 'single quotes'"),
        (REAL + r'data_dir = "C:\temp\new"', "data_dir: got a control character"),
        (REAL + r'checkpoints.mirrors = ["D:\backup"]', "checkpoints.mirrors: got a control character"),
        (REAL.replace('"pricing"', "\u201cpricing\u201d"), "use straight quotes"),
        (REAL + "algorithm.gamma = 0,99\n", "'algorithm.gamma = 0,99'"),
        (REAL + "checkpoints.mirrors = sftp://me:secret@localhost/x", "= sftp://localhost/x"),
    ],
)
def test_an_error_names_its_key_or_line(load, text, message):
    with pytest.raises(SettingsError, match=re.escape(message)):
        load(text)


@pytest.mark.parametrize(
    "text",
    ["\ufeff" + SIMULATED, SIMULATED.replace("\n", "\r\n"), SIMULATED.replace("spaces.", ""), SIMULATED + "seed = 0.0"],
    ids=["BOM", "CRLF", "env at the top", "whole float"],
)
def test_files_as_people_save_them_read_alike(load, text):
    assert load(text) == load(SIMULATED)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_other_encodings_get_the_remedy(load, encoding):
    with pytest.raises(SettingsError, match="save it as UTF-8"):
        load(REAL + ("# café" if encoding == "cp1252" else ""), encoding)


def test_a_missing_file_gets_the_remedy(tmp_path):
    with pytest.raises(SettingsError, match="headrace init"):
        load_settings(tmp_path / "absent.toml")


def test_a_simulator_with_unsupported_spaces_is_refused_by_name(load):
    with pytest.raises(HeadraceError, match=r"Blackjack-v1: observation: Tuple\(.* is not supported"):
        load(SIMULATED.replace("CartPole", "Blackjack")).resolved()


@pytest.mark.parametrize(
    "keys",
    ["low = [0.0], high = [10.0]", "low = 0, high = 10", "low = 0, high = [10]", "shape = [1], low = 0, high = 10"],
)
def test_bounds_can_be_lists_or_numbers(load, keys):
    assert load(with_box(keys)).spaces.resolve().action == Space("box", "float32", (1,), low=(0.0,), high=(10.0,))


def test_the_order_of_a_dicts_keys_does_not_matter(load):
    first, second = (
        load(REAL.replace(BOX, dict_of(**parts))).spaces.resolve()
        for parts in ({"a": BOX, "b": DISCRETE}, {"b": DISCRETE, "a": BOX})
    )
    assert first == second
    assert first.input_names == ["a", "b"]


def test_the_algorithm_follows_the_action_and_brings_its_own_defaults(load):
    box = with_box("low = 0, high = 1")
    dqn, sac, tuned = (load(text).resolved() for text in (REAL, box, box + "algorithm.n_step = 5"))
    assert (dqn.algorithm.name, dqn.algorithm.n_step) == ("dqn", 1)
    assert load(REAL + 'rollout.strategy = "immediate"').resolved().algorithm.n_step == 5
    assert (sac.algorithm.name, sac.algorithm.n_step) == ("sac", 1)
    assert list(differences(sac, tuned)) == ["algorithm.n_step"]
    assert sac.resolved() == sac


@pytest.mark.parametrize(
    ("text", "name"), [(REAL, "sac"), *((with_box("low = 0, high = 1"), n) for n in ("dqn", "bandit"))]
)
def test_an_algorithm_for_the_other_kind_of_action_is_refused(load, text, name):
    with pytest.raises(HeadraceError, match=f"algorithm.name: {name} cannot choose from"):
        load(f'{text}algorithm.name = "{name}"').resolved()


@pytest.mark.parametrize(
    ("env", "shortest"), [(None, REAL), ("CartPole-v1", SIMULATED + 'rollout.strategy = "immediate"')]
)
def test_template_shows_the_defaults(load, env, shortest):
    text = template("pricing", env)
    assert load(text) == load(shortest)
    switched_on = re.sub(r"(?m)^# (?!env |observation |action )", "", text)
    # These are off by default, so the template shows an example.
    assert set(differences(load(switched_on).resolved(), load(text).resolved())) == {
        "algorithm.network",
        "rewards.function",
        "rewards.window_seconds",
        "rewards.quiet_seconds",
        "rewards.memory_seconds",
        "training.gpu_memory_mb",
        "rollout.baseline",
        "metrics.prometheus_port",
        "rollout.validation_env",
        "checkpoints.interval_episodes",
        *(f"kafka.{key}" for key in ("replicas", "security_protocol", "ssl_ca_location", "schema_registry_url")),
        *(f"kafka.sasl_{key}" for key in ("mechanism", "username", "password")),
    }


def test_every_key_is_documented_with_its_default():
    page = (Path(__file__).parents[2] / "docs" / "settings.md").read_text(encoding="utf-8")
    documented = dict(re.findall(r"(?m)^\| `([a-z_.]+)` \| (.*?) \|", page))
    settings = Settings(name="a", spaces={"env": "CartPole-v1"})
    keys, section = set(), ""
    for line in template("a", None).splitlines():
        if line.startswith("["):
            section = line.strip("[]")
        elif match := re.fullmatch(r"(# )?(\w+) = (.*)", line):
            keys.add(key := f"{section}.{match[2]}".lstrip("."))
            if match[1] and section != "spaces" and getattr(getattr(settings, section, settings), match[2]) is not None:
                assert documented[key].startswith(f"`{match[3]}`"), key
    assert keys == set(documented)


@pytest.mark.parametrize(
    ("schedule", "levels"),
    [("linear", [1, 0.55, 0.1, 0.1]), ("exponential", [1, 0.1**0.5, 0.1, 0.1]), ("constant", [1, 1, 1, 1])],
)
def test_exploration_follows_the_stored_count(schedule, levels):
    exploration = ExplorationSettings(schedule=schedule, start=1, end=0.1, steps=1000)
    assert [exploration.level(stored) for stored in (0, 500, 1000, 10**9)] == pytest.approx(levels)


def test_a_start_below_the_default_end_never_rises():
    assert ExplorationSettings(start=0.01).level(10**6) == 0.01
