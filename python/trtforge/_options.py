"""From keyword arguments to the driver's settings."""

import json
import numbers
import operator
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypedDict

from trtforge.errors import OptionError

FilePath: TypeAlias = str | os.PathLike[str]
Report: TypeAlias = dict[str, Any]
Shape: TypeAlias = Sequence[int]


class Profile(TypedDict, total=False):
    """The ranges of one optimization profile. A range is one value, `(min, opt, max)`, or
    `(min, opt, max, step)` for `min` plus multiples of `step`."""

    dims: Mapping[str, int | Sequence[int]]
    """By the model's name for a dimension."""
    shapes: Mapping[str, Shape | Sequence[Shape]]
    """By the name of an input."""
    values: Mapping[str, Shape | Sequence[Shape]]
    """The elements of integer inputs that decide shapes."""


class Options(Profile, total=False):
    """How a model is converted. Each is the command line's option of that name."""

    profiles: Sequence[Profile]
    """Several optimization profiles. `dims`, `shapes` and `values` hold in all of them."""
    dynamic_axes: Mapping[str, Mapping[int, str]]
    """For a PyTorch module: by argument and axis, the names that `dims` gives ranges for."""
    precision: Literal["fp32", "tf32", "fp16", "bf16", "int8", "fp8", "int4", "nvfp4"]
    calibrate: FilePath | Iterable[Any]
    """Tensor files, or any iterable of samples. It is gone through once."""
    max_error: float
    weights_only: bool
    fp32_nodes: Iterable[str]
    fp32_ops: Iterable[str]
    half_io: bool
    input_ranges: Mapping[str, tuple[float, float]]
    """By the name of an input, its least and its greatest value."""
    fast_sums: bool
    narrow_float64: bool
    context: int
    """The tokens that a decoder's caches have room for."""
    state: Mapping[str, str]
    """By the name of an output, the input that gets it in the next run."""
    strip_weights: bool
    refittable: bool
    fallback: bool
    keep_out_nodes: Iterable[str]
    keep_out_ops: Iterable[str]
    min_segment_size: int
    targets: Iterable[str]
    workspace: int
    """In MiB."""
    optimization_level: int
    detailed: bool
    cache: bool
    cache_size: int
    """In megabytes."""
    signature: str
    tags: Iterable[str]
    input_nodes: Iterable[str]
    output_nodes: Iterable[str]


def to_json(value: object) -> str:
    """With NumPy's numbers and paths as plain ones."""

    def plain(other: Any) -> Any:
        return other.item() if hasattr(other, "item") else os.fspath(other)

    try:
        return json.dumps(value, default=plain, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise OptionError(f"an option has no such value: {error}") from None


def reusable(options: Any) -> Any:
    """With a list for each iterator but the samples, since options are read several times."""

    def listed(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: listed(item) for key, item in value.items()}
        return [*map(listed, value)] if isinstance(value, Iterator | list | tuple) else value

    return {key: value if key == "calibrate" else listed(value) for key, value in options.items()}


def _range(option: str, name: str, given: Any) -> dict[str, Any]:
    def one(value: Any) -> Any:
        return operator.index(value) if option == "dims" else list(map(operator.index, value))

    try:
        ends = [one(given)] * 3
    except TypeError:
        try:
            ends = [one(end) for end in given]
        except TypeError:
            ends = []
    if len(ends) not in (3, 4):
        kind = "a number" if option == "dims" else "a shape"
        raise OptionError(
            f"{option}[{name!r}] must be {kind} or (min, opt, max), with or without a step, "
            f"not {given!r}"
        )
    return dict(zip(("min", "opt", "max", "step"), ends, strict=False))


def profiles(options: Options) -> list[dict[str, dict[str, Any]]]:
    """For each profile and each of its three options, the ranges by name."""

    def ranges(profile: Mapping[str, Any], option: str) -> dict[str, Any]:
        shared: Mapping[str, Any] = options
        both = [shared.get(option) or {}, profile.get(option) or {}]
        if not all(isinstance(each, Mapping) for each in both):
            raise OptionError(f"{option} must be a dict of ranges by name")
        merged = {**both[0], **both[1]}
        return {name: _range(option, name, given) for name, given in merged.items()}

    each = options.get("profiles") or [Profile()]
    for profile in each:
        _check_names(profile, Profile)
    return [{key: ranges(profile, key) for key in Profile.__annotations__} for profile in each]


def _check_names(given: Mapping[str, Any], known: type) -> None:
    if unknown := [name for name in given if name not in known.__annotations__]:
        names = ", ".join(known.__annotations__)
        raise OptionError(f"there is no option `{unknown[0]}`; the options are {names}")


def settings(options: Options, calibration: FilePath | None = None) -> str:
    """The driver's `Settings`."""
    _check_names(options, Options)
    given: Mapping[str, Any] = {key: value for key, value in options.items() if value is not None}

    def names(option: str) -> list[str]:
        value = given.get(option, ())
        return [value] if isinstance(value, str) else list(value)

    def in_bytes(option: str, unit: int) -> int | None:
        if not isinstance(size := given.get(option), numbers.Real | None):
            raise OptionError(f"{option} must be a number, not {size!r}")
        return None if size is None else round(float(size) * unit)

    def selector(prefix: str) -> dict[str, list[str]]:
        return {"names": names(f"{prefix}_nodes"), "kinds": names(f"{prefix}_ops")}

    fallback = {"keep_out": selector("keep_out"), "min_segment_size": given.get("min_segment_size")}
    if not given.get("fallback") and {"keep_out_nodes", "keep_out_ops", "min_segment_size"} & {
        *given
    }:
        raise OptionError("keep_out_nodes, keep_out_ops and min_segment_size need fallback=True")
    cache: dict[str, Any] = {} if given.get("cache", True) else {"folder": None}
    if "cache_size" in given:
        cache["largest_bytes"] = in_bytes("cache_size", 1_000_000)
    gpus = [gpu for gpu in names("targets") if gpu != "default"] if "targets" in given else None
    shapes = [
        {key: [{"name": n, "value": v} for n, v in by_name.items()] for key, by_name in one.items()}
        for one in profiles(options)
    ]
    weights = "stripped" if given.get("strip_weights") else "in_plan"
    return to_json(
        {
            "selection": {
                "signature": given.get("signature"),
                "tags": names("tags"),
                "inputs": names("input_nodes"),
                "outputs": names("output_nodes"),
            },
            "shapes": shapes,
            "precision": given.get("precision", "fp32"),
            "calibration": calibration,
            "half": {
                "float32": selector("fp32"),
                "inputs_and_outputs": given.get("half_io", False),
                "input_ranges": given.get("input_ranges", {}),
                "fast_sums": given.get("fast_sums", False),
            },
            "quantization": {
                "weights_only": given.get("weights_only", False),
                "max_error": given.get("max_error"),
            },
            "narrow_float64": given.get("narrow_float64", False),
            "context": given.get("context"),
            "state": given.get("state", {}),
            "weights": "refittable" if given.get("refittable") else weights,
            "fallback": fallback if given.get("fallback") else None,
            "target": {"gpus": gpus},
            "builder": {
                "workspace_bytes": in_bytes("workspace", 1 << 20),
                "optimization_level": given.get("optimization_level"),
                "keep_node_names": given.get("detailed", False),
            },
            "cache": cache,
        }
    )


def gpu_number(device: object) -> int | None:
    """`None` for the CPU. It takes `cpu`, `gpu`, `cuda`, `cuda:1` and PyTorch's devices."""
    kind, _, number = str(device).lower().partition(":")
    if kind == "cpu":
        return None
    if kind not in ("gpu", "cuda") or not (number or "0").isdecimal():
        raise OptionError(f"the device must be 'cpu', 'gpu' or 'gpu:N', not {device!r}")
    return int(number or 0)


def device_setting(device: object) -> Any:
    """The driver's `Device`."""
    number = gpu_number(device)
    return "cpu" if number is None else {"gpu": number}
