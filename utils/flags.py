"""A strict front for fire, whose flags and help come from the dataclasses in config.py.

Left to itself, fire runs a command before it objects to a misspelled flag, and reads values as
Python: `--env=1e3` becomes 1000.0, and `--visdom=false` a string that is true.
"""

import difflib
import inspect
import math
import os
import re
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import Field, fields
from types import NoneType
from typing import Any, Literal, TypeVar, get_args, get_origin

from config import ALIASES, PATH_FLAGS
from utils.messages import UserError

Settings = TypeVar("Settings")

BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def dashed(name: str) -> str:
    return "--" + name.replace("_", "-")


def _nearest(word: str, known: Iterable[str], show: Callable[[str], str] = str) -> str:
    close = difflib.get_close_matches(word, list(known), n=1)
    return f"; did you mean {show(close[0])}?" if close else "; see --help"


def fill(kind: type[Settings], values: Mapping[str, Any]) -> Settings:
    """A dataclass, from those of the values that are its fields."""
    return kind(**{name: values[name] for name in values.keys() & kind.__annotations__.keys()})


def _required(kind: Any) -> Any:
    """X, for `X | None`."""
    return get_args(kind)[0] if NoneType in get_args(kind) else kind


def _further_positions(kind: Any) -> tuple[str, ...]:
    """The words, for `bool | Literal[...]`."""
    return get_args(get_args(kind)[1]) if bool in get_args(kind) else ()


def _convert(text: str, kind: Any, limits: Mapping[str, Any]) -> Any:
    """Raises a ValueError that says what was expected."""
    if _required(kind) is not kind:
        return None if text == "None" else _convert(text, _required(kind), limits)
    if words := _further_positions(kind):
        if text.lower() not in (*BOOLEANS, *words):
            raise ValueError(f"True, False or {', '.join(words)}")
        return BOOLEANS.get(text.lower(), text.lower())
    if get_origin(kind) is tuple:
        items = (item.strip(" '") for item in text.strip("()[],").split(","))
        return tuple(_convert(item, get_args(kind)[0], limits) for item in items)
    if get_origin(kind) is Literal:
        if text.lower() not in get_args(kind):
            raise ValueError(f"one of {', '.join(get_args(kind))}")
        return text.lower()
    if kind is bool:
        if text.lower() not in BOOLEANS:
            raise ValueError("True or False")
        return BOOLEANS[text.lower()]
    if kind is str:
        if not text:
            raise ValueError("a value")
        return text

    try:
        number = kind(text)
    except ValueError:
        number = math.nan
    above, least, most = (limits.get(key) for key in ("above", "least", "most"))
    if not -math.inf < number < math.inf:
        raise ValueError("a whole number" if kind is int else "a number")
    if above is not None and number <= above:
        raise ValueError(f"a number above {above}")
    if least is not None and number < least:
        raise ValueError(f"a number of at least {least}")
    if most is not None and number > most:
        raise ValueError(f"a number of at most {most}")
    return number


class Command:
    """A function, with the dataclasses whose fields are its flags."""

    def __init__(self, function: Callable[..., None], groups: Sequence[type]) -> None:
        self.function, self.groups = function, groups
        self.fields: dict[str, Field] = {f.name: f for group in groups for f in fields(group)}
        self.aliases = {alias: name for alias, name in ALIASES.items() if name in self.fields}
        self.takes_paths = inspect.getfullargspec(function).varargs

    def __call__(self, *paths: Any, **flags: Any) -> None:
        """Check and convert every flag, and only then run. Flags not given are not passed on."""
        if paths and not self.takes_paths:
            raise UserError(f"unexpected word {paths[0]!r}; flags look like --name=value")
        if flags.get("data") == "voc" and "voc_data_dir" in flags:  # simple-faster-rcnn's way
            del flags["data"]
        values: dict[str, Any] = {}
        for typed, value in flags.items():
            field, text = self._field(typed), str(value)
            text = os.path.expanduser(text) if field.name in PATH_FLAGS else text
            try:
                converted = _convert(text, field.type, field.metadata)
            except ValueError as expected:
                raise UserError(f"{dashed(typed)} takes {expected}, not {text!r}") from None
            if values.setdefault(field.name, converted) != converted:
                raise UserError(f"{dashed(field.name)} is given twice, under two of its names")
        self.function(*map(str, paths), **values)

    def _field(self, typed: str) -> Field:
        name = typed.lower().replace("-", "_")
        name = self.aliases.get(name, name)
        if name not in self.fields:
            hint = _nearest(name, [*self.fields, *self.aliases], dashed)
            raise UserError(f"{self.function.__name__} has no flag {dashed(typed)}{hint}")
        return self.fields[name]

    def for_fire(self, words: Sequence[str]) -> list[str]:
        """Every flag as --name='value' and every path as 'path': quoted text is left as text."""
        rest, quoted = list(words), []
        while rest:
            word = rest.pop(0)
            if word == "--":
                continue
            if not word.startswith("-"):
                quoted.append(repr(word))
                continue
            name, equals, value = word.lstrip("-").partition("=")
            positive = re.sub(r"^no[-_]?", "", name.replace("-", "_"))
            if not equals and positive != name.replace("-", "_") and self._is_switch(positive):
                name, value = positive, "False"
            elif not equals and self._is_switch(self._field(name).name):
                positions = (*BOOLEANS, *_further_positions(self._field(name).type))
                value = rest.pop(0) if rest and rest[0].lower() in positions else "True"
            elif not equals and rest and not rest[0].startswith("--"):
                value = rest.pop(0)
            self._field(name)
            quoted.append(f"--{name}={value!r}")
        return quoted

    def _is_switch(self, name: str) -> bool:
        kind = self.fields[name].type if name in self.fields else None
        return bool in (kind, *get_args(kind))

    def help(self) -> str:
        paths = f" {self.takes_paths.upper().removesuffix('S')}..." if self.takes_paths else ""
        lines = [f"usage: frcnn {self.function.__name__}{paths} [--flag=value]...", ""]
        lines.append(inspect.getdoc(self.function) or "")
        for group in self.groups:
            lines += ["", inspect.getdoc(group) or ""]
            for field in fields(group):
                text = field.metadata["help"]
                if get_origin(kind := _required(field.type)) is Literal:
                    text += f" [{'|'.join(get_args(kind))}]"
                text += "".join(
                    f"; also {dashed(a)}" for a, n in ALIASES.items() if n == field.name
                )
                start = f"  {show_flag(field.name, field.default):<28} "
                indents = {"initial_indent": start, "subsequent_indent": " " * 31}
                lines.append(textwrap.fill(text, 100, break_on_hyphens=False, **indents))  # type: ignore[arg-type]
        return "\n".join(lines)


def show_flag(name: str, value: Any) -> str:
    return f"{dashed(name)}={','.join(map(str, value)) if isinstance(value, tuple) else value}"


def command(*groups: type) -> Callable[[Callable[..., None]], Command]:
    return lambda function: Command(function, groups)


def run(commands: Mapping[str, Command], words: Sequence[str]) -> None:
    """Run a command line, or print the help that it asks for."""
    wants_help = not words or words[0] == "help" or not {"-h", "--help"}.isdisjoint(words)
    named = [commands[word] for word in words[:2] if word in commands]
    if wants_help and named:
        print(named[0].help())
    elif wants_help:
        print("usage: frcnn COMMAND [--flag=value]...    (in a checkout, frcnn is python train.py)")
        print("".join(f"\n{'=' * 100}\n{c.help()}\n" for c in commands.values()), end="")
    elif words[0] not in commands:
        raise UserError(f"there is no command {words[0]!r}{_nearest(words[0], commands)}")
    else:
        import fire  # here, so that the rest of the program works without it

        chosen = commands[words[0]]
        fire.Fire(chosen.__call__, chosen.for_fire(words[1:]), name=words[0])
