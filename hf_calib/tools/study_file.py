"""Read a study's YAML file. `docs/studies.md` describes it."""

import itertools
import re
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from hf_calib.errors import InputError
from hf_calib.io.opening import read_yaml
from hf_calib.metrics.texts import TEXT_METRICS

RECIPES = (
    "translate",
    "language_model",
    "summarize",
    "transcribe",
    "multiple_choice",
    "classify_images",
    "vit",
    "classify_text",
    "tag_tokens",
    "distill",
)
_KEYS = ("title", "recipe", "seeds", "pick", "measures", "against", "prepare", "common", "tune", "arms")
_SET_BY_THE_STUDY = ("output_dir", "seed", "resume_from_checkpoint", "overwrite_output_dir", "config")
_PICKS = (
    "nll",
    "perplexity",
    "brier",
    "ece",
    "accuracy",
    "macro_f1",
    "micro_f1",
    "average_precision",
    "entity_f1",
    *TEXT_METRICS,
)
_MOST_RUNS = 1000

FlagValues = dict[str, Any]


@dataclass(frozen=True)
class Arm:
    """`model_of` names an arm whose models this one only measures, and `versus` the arm it is compared with."""

    name: str
    script: Path
    flags: FlagValues
    model_of: str | None = None
    versus: str | None = None


@dataclass(frozen=True)
class Study:
    """The first arm is the baseline. `grid` has the settings that every arm tries, and `against` a curve's x.

    An empty `pick` leaves that to the task.
    """

    title: str
    arms: list[Arm]
    seeds: list[int]
    pick: str = ""
    measures: list[str] = field(default_factory=list)
    prepared: list[Arm] = field(default_factory=list)
    grid: list[FlagValues] = field(default_factory=lambda: [{}])
    against: str | None = None


def read_study(path: Path, seeds: list[int] | None = None) -> Study:
    content = read_yaml(path)
    try:
        return _study(_mapping(content, "The file"), path, seeds)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _study(content: dict[str, Any], path: Path, seeds: list[int] | None) -> Study:
    if len(lowered := {key.lower(): value for key, value in content.items()}) < len(content):
        raise InputError("A key is given twice, in different letter case. Keep one of the two.")
    content = lowered
    if unknown := [key for key in content if key not in _KEYS]:
        raise InputError(f"{unknown[0]!r} is no part of a study. Use {', '.join(_KEYS)}; flags go under `common`.")
    if not (content.get("recipe") and content.get("arms")):
        raise InputError("A study needs a `recipe` and `arms`.")
    script, common = _script(content["recipe"], path), _flags(content.get("common"), "`common`")
    tuned = {name: _listed(values) for name, values in _flags(content.get("tune"), "`tune`").items()}
    arms = _arms(_named(content["arms"], "`arms`"), script, common, tuned, path)
    prepared = []
    for name, flags in _named(content.get("prepare"), "`prepare`").items():
        if not (name.isidentifier() and name.isascii()) or name == "data":
            raise InputError(f"`prepare` has {name!r}, which cannot be used as ${name}. Give it a plain word.")
        prepared.append(Arm(name, _script(flags.pop("recipe", content["recipe"]), path), flags))
    pick, seeds = str(content.get("pick", "")).lower(), _seeds(seeds or _listed(content.get("seeds", "0 1 2")))
    if pick and pick not in _PICKS:
        raise InputError(f"`pick` is {pick!r}. Choose from {', '.join(_PICKS)}.")
    settings = list(itertools.islice(itertools.product(*tuned.values()), _MOST_RUNS + 1))
    if not 0 < len(arms) * (len(settings) + len(seeds) - 1) * bool(settings) <= _MOST_RUNS:
        raise InputError(f"A study has 1 to {_MOST_RUNS:,} runs. Check `arms`, `seeds` and the lists under `tune`.")
    measures = [str(name).lower() for name in _listed(content.get("measures", []))]
    grid = [dict(zip(tuned, values, strict=True)) for values in settings]
    against = str(content.get("against", "")).lower() or None
    return Study(str(content.get("title", path.stem)), arms, seeds, pick, measures, prepared, grid, against)


def _arms(named: dict[str, FlagValues], script: Path, common: FlagValues, tuned: FlagValues, path: Path) -> list[Arm]:
    arms: dict[str, Arm] = {}
    for name, flags in named.items():
        links = {key: flags.pop(key, None) for key in ("model_of", "versus")}
        for key, other in links.items():
            if other is not None and str(other) not in arms:
                raise InputError(f"The arm {name!r} has `{key}: {other}`, which must name an arm above it.")
        if links["model_of"] and arms[links["model_of"]].model_of:
            raise InputError(f"The arm {name!r} must take `model_of` from an arm that trains its own.")
        if fixed := [flag for flag in tuned if flag in flags or flag in common]:
            raise InputError(f"{fixed[0]} is under `tune`, and also set for the arm {name!r}. Keep one of the two.")
        own_script, inherited = script, common
        if "recipe" in flags:  # Another recipe would not know the common flags.
            own_script = _script(flags.pop("recipe"), path)
            inherited = {"do_train": "false"} if links["model_of"] else {}
        elif links["model_of"]:
            own_script = arms[links["model_of"]].script
            inherited = arms[links["model_of"]].flags | {"from_scratch": "false", "do_train": "false"}
        first_alike = next((arm.name for arm in arms.values() if arm.script == own_script), None)
        arms[name] = Arm(name, own_script, inherited | flags, links["model_of"], links["versus"] or first_alike)
    return list(arms.values())


def _script(recipe: Any, path: Path) -> Path:
    name = str(recipe).lower().replace("-", "_").removeprefix("recipes/").removesuffix(".py")
    if str(recipe).endswith(".py") and (path.parent / recipe).is_file():
        return (path.parent / recipe).absolute()
    if name not in RECIPES:
        raise InputError(f"`recipe` is {recipe!r}. Choose from {', '.join(RECIPES)}, or name a script beside the file.")
    return Path(find_spec(f"hf_calib.recipes.{name}").origin)  # type: ignore[arg-type, union-attr]


def _mapping(content: Any, where: str) -> dict[str, Any]:
    if content in (None, "", "null", "~"):
        return {}
    if not isinstance(content, dict):
        raise InputError(f"{where} must hold lines of the form `name: value`.")
    return dict(content)


def _flags(content: Any, where: str) -> FlagValues:
    flags = {name.removeprefix("--"): value for name, value in _mapping(content, where).items()}
    if taken := [name for name in flags if name in _SET_BY_THE_STUDY]:
        raise InputError(f"{where} sets {taken[0]}, which the study sets for each run. Remove it.")
    return flags


def _named(content: Any, where: str) -> dict[str, FlagValues]:
    named = {name: _flags(flags, repr(name)) for name, flags in _mapping(content, where).items()}
    folders: dict[str, str] = {}
    for name in named:
        if (other := folders.setdefault(folder_name(name), name)) != name:
            raise InputError(f"{other!r} and {name!r} would share the folder {folder_name(name)}. Rename one.")
    return named


def folder_name(name: str) -> str:
    return re.sub(r"[^\w.+-]+", "-", name.casefold()).strip("-.")[:80] or "arm"


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else str(value).replace(",", " ").split()


def _seeds(words: list[Any]) -> list[int]:
    seeds = [int(word) for word in map(str, words) if word.isdecimal() and len(word) < 10]
    if not seeds or len(set(seeds)) < len(words):
        raise InputError(f"`seeds` is {words}. Give different whole numbers, such as [0, 1, 2].")
    return seeds


def read_overrides(words: list[str]) -> FlagValues:
    if bare := [word for word in words if "=" not in word]:
        raise InputError(f"--set has {bare[0]!r}. Write FLAG=VALUE.")
    return _flags(dict(word.split("=", 1) for word in words), "--set")
