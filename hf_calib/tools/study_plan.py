"""A study's YAML file, which `docs/studies.md` describes, and the runs that follow from it."""

import itertools
import json
import math
import re
import runpy
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from string import Template
from typing import Any

from hf_calib.calibration.record import Record
from hf_calib.errors import InputError
from hf_calib.io.atomic import is_our_page, write_text
from hf_calib.io.folder import RESULTS_NAME, all_checkpoints, remove, whole_checkpoints
from hf_calib.io.opening import read_yaml
from hf_calib.metrics.names import better
from hf_calib.metrics.texts import TEXT_METRICS
from hf_calib.recipe.flags import as_flags, parse
from hf_calib.tasks.registry import ModelInfo, task_of_model
from hf_calib.types import Json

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

FlagValues = Json
FLAGS_NAME, LOG_NAME = "study_flags.json", "log.txt"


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


def _study(content: Json, path: Path, seeds: list[int] | None) -> Study:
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


def _mapping(content: Any, where: str) -> Json:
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


def _listed(value: object) -> list[Any]:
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


@dataclass(frozen=True)
class Job:
    """One run. `flags` still say `$data` and name other runs as `$name`, so that the folders can be moved."""

    name: str
    script: Path
    flags: FlagValues
    folder: Path
    needs: dict[str, "Job"]
    data_dir: Path

    @property
    def stamp(self) -> Json:
        return {"recipe": self.script.stem, "flags": self.flags}

    def words(self) -> list[str]:
        folders = {name: job.folder for name, job in self.needs.items()} | {"data": self.data_dir}
        return [Template(word).safe_substitute(folders) for word in as_flags(self.flags)]

    def results(self) -> Json | None:
        """None unless the run has finished. A kill can leave the file cut short."""
        try:
            return json.loads((self.folder / RESULTS_NAME).read_text(encoding="utf-8"))
        except (FileNotFoundError, json.JSONDecodeError):
            return None

    def was_started_alike(self) -> bool:
        stored = self.folder / FLAGS_NAME
        return stored.exists() and stored.read_text(encoding="utf-8") == json.dumps(self.stamp, sort_keys=True)

    def why_unfinished(self) -> str:
        log = self.folder / LOG_NAME
        if not log.exists():
            return "it has not run"
        last = log.read_text(encoding="utf-8", errors="replace").strip().rpartition("\n")[2]
        return f"{LOG_NAME} ends with: {last[-300:]}"

    def run(self, launcher: Sequence[str]) -> None:
        """In a process of its own, which a crash or a lack of memory cannot take the study down with."""
        resumes = self.was_started_alike() and self._trains and whole_checkpoints(self.folder)
        restart = "--resume_from_checkpoint" if resumes else "--overwrite_output_dir"
        self.folder.mkdir(parents=True, exist_ok=True)
        if not self.was_started_alike():
            # Were this run to fail early, the next would take the other flags' checkpoints for its own.
            for checkpoint in all_checkpoints(self.folder):
                remove(checkpoint)
        (self.folder / RESULTS_NAME).unlink(missing_ok=True)
        write_text(self.folder / FLAGS_NAME, json.dumps(self.stamp, sort_keys=True))
        words = [*self.words(), f"--output_dir={self.folder}", "--disable_tqdm=true", restart]
        with (self.folder / LOG_NAME).open("w") as log:
            command = [*(launcher or [sys.executable]), str(self.script), *words]
            status = subprocess.run(command, stdout=log, stderr=log, stdin=subprocess.DEVNULL, check=False).returncode
            if status < 0:
                log.write(f"\nKilled by signal {-status}, perhaps for lack of memory.\n")

    @property
    def _trains(self) -> bool:
        return str(self.flags.get("do_train")).lower() not in ("false", "no", "0")


class StudyPlan:
    """Every arm tries the whole grid on the first seed, and its best setting on validation data gets the others."""

    def __init__(self, study: Study, folder: Path, data_dir: Path, overrides: FlagValues) -> None:
        self.study, self.folder, self._data_dir, self._overrides = study, folder, data_dir, overrides
        self._arms = {arm.name: arm for arm in study.arms}
        self.prepared: dict[str, Job] = {}
        for arm in study.prepared:
            self.prepared[arm.name] = self._job(arm.name, arm, {"seed": "0"}, folder / "prepared" / arm.name)

    def _job(self, name: str, arm: Arm, more: FlagValues, folder: Path, model: Job | None = None) -> Job:
        flags = arm.flags | self._overrides | more
        used = {name for word in as_flags(flags) for name in Template(word).get_identifiers()}
        known = self.prepared | ({"model_of": model} if model else {})
        if unknown := used - {"data", *known}:
            raise InputError(f"{arm.name!r} uses ${unknown.pop()}. Use $data, or the name of a run under `prepare`.")
        if "data" in used and not self._data_dir.is_dir():
            raise InputError(f"The study reads from $data, and {self._data_dir} is no folder. Give --data_dir.")
        needs = {key: job for key, job in known.items() if key in used}
        return Job(name, arm.script, flags, folder, needs, self._data_dir)

    def job(self, arm: Arm, setting: FlagValues, seed: int) -> Job:
        described = [f"{flag} {value}" for flag, value in setting.items()]
        name = ", ".join([arm.name, *described, f"seed {seed}"])
        folder = self.folder.joinpath("arms", *map(folder_name, [arm.name, *described]), f"seed-{seed}")
        more = setting | {"seed": str(seed)}
        if not arm.model_of:
            return self._job(name, arm, more, folder)
        model = self.job(self._arms[arm.model_of], setting, seed)
        return self._job(name, arm, more | {"model_name_or_path": "$model_of"}, folder, model)

    @property
    def pick(self) -> str:
        """The study's, or else the task's own, which is known once a run has finished."""
        arm, seed = self.study.arms[0], self.study.seeds[0]
        for job in () if self.study.pick else (self.job(arm, setting, seed) for setting in self.study.grid):
            if (results := job.results()) is not None and (record := Record.find(job.folder)) is not None:
                own = task_of_model(ModelInfo.of_folder(job.folder), record.task).outputs.study_pick
                return own if f"eval_{own}" in results else "nll"
        return self.study.pick or "nll"

    def setting_of(self, arm: Arm) -> FlagValues | None:
        """None until a try of the grid has finished."""
        study, trained = self.study, self._arms[arm.model_of or arm.name]
        if len(study.grid) == 1:
            return study.grid[0]
        scores = [self.validation_score(self.job(trained, setting, study.seeds[0])) for setting in study.grid]
        tried = [place for place, score in enumerate(scores) if score is not None]
        best = max(tried, key=lambda place: better(self.pick) * (scores[place] or 0), default=None)
        return None if best is None else study.grid[best]

    def validation_score(self, job: Job) -> float | None:
        results, key = job.results(), f"eval_{self.pick}"
        if results is not None and key not in results and job.script == self.study.arms[0].script:
            raise InputError(f"`pick` is {self.pick}, which {job.name} did not measure. Pick by nll.")
        score = (results or {}).get(key)
        return score if score is not None and math.isfinite(score) else None

    def seed_jobs(self, arm: Arm) -> dict[int, Job]:
        setting = self.setting_of(arm)
        return {} if setting is None else {seed: self.job(arm, setting, seed) for seed in self.study.seeds}

    def jobs(self) -> Iterator[Job]:
        """Seed by seed, so that a study stopped early has every arm. Later jobs depend on earlier ones' results."""
        yield from self.prepared.values()
        for seed in self.study.seeds:
            for arm in self.study.arms:
                if seed == self.study.seeds[0] and not arm.model_of:
                    yield from (self.job(arm, setting, seed) for setting in self.study.grid)
                elif job := self.seed_jobs(arm).get(seed):
                    yield job

    def check(self) -> None:
        """Refuse bad flags, and finished runs that are not this study's, before the first run."""
        page = self.folder / "results.html"
        if any(self.folder.glob("results.*")) and not (page.is_file() and is_our_page(page)):
            raise InputError(f"{self.folder} holds results that no study wrote. Choose another --output_dir.")
        study = self.study
        tries = [[self.job(arm, each, seed) for seed in study.seeds] for arm in study.arms for each in study.grid]
        recipes: dict[Path, Json] = {}
        for job, *others in [*([job] for job in self.prepared.values()), *tries]:
            if job.script not in recipes:
                recipes[job.script] = runpy.run_path(str(job.script))
            self._check_flags(job, recipes[job.script])
            for each in (each for each in (job, *others) if each.results() is not None):
                if not each.was_started_alike() or any(need.results() is None for need in each.needs.values()):
                    raise InputError(
                        f"{each.folder} holds a finished run that was made with other flags, or from a run that is "
                        "gone. Delete that folder, or choose another --output_dir."
                    )

    def _check_flags(self, job: Job, recipe: Json) -> None:
        if not {"Options", "defaults"} <= recipe.keys():
            raise InputError(f"{job.script} has no `Options` and `defaults`. Start it from a copy of a recipe.")
        try:
            options, args = parse(recipe["Options"], job.words(), recipe["defaults"])
        except InputError as error:
            raise InputError(f"{job.name}: {error}") from None
        if job.name in self.prepared:
            return
        has_test = options.test_file or options.dataset_name or not options.has_data
        if not (args.do_eval and args.do_predict and has_test):
            raise InputError(f"{job.name}: a study picks on validation data and reports on test data. Give it both.")
        if self.study.pick in ("macro_f1", *TEXT_METRICS) and self.study.pick not in options.extra_metrics:
            raise InputError(f"`pick` is {self.study.pick}, which {job.script.stem} does not measure.")
