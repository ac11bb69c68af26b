"""Writes YAML that both hyperfed and kubectl read back as the same values."""

import re

import yaml

from hyperfed_cli.output import CONTROL_CHARACTERS

# PyYAML leaves words such as `y` and `1e3` bare, which kubectl reads as a boolean and a number.
_AMBIGUOUS = re.compile(r"[yYnN]|[-+]?\.?[0-9][0-9.]*([eE][-+]?[0-9]+)?|[-+]?0[oOxXbB].*")


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


def _text(dumper: yaml.SafeDumper, text: str) -> yaml.ScalarNode:
    # A number may have underscores anywhere.
    ambiguous = _AMBIGUOUS.fullmatch(text.replace("_", ""))
    style = "|" if "\n" in text else '"' if ambiguous else None
    # Only double quotes allow escapes. Without one, a reader would also fold the odd line breaks.
    if CONTROL_CHARACTERS.search(text):
        style = '"'
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _text)


def to_yaml(data: object) -> str:
    text = yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1000)
    # PyYAML escapes control characters, but not those that change the direction of writing.
    return CONTROL_CHARACTERS.sub(lambda found: f"\\u{ord(found[0]):04X}", text)
