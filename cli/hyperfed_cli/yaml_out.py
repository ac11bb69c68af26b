"""YAML that reads back the same, in hyperfed and in kubectl."""

import re

import yaml

# PyYAML leaves words such as `y` and `1e3` bare, which kubectl reads as a boolean and a number.
_AMBIGUOUS = re.compile(r"[yYnN]|[-+.]?[0-9][0-9_.]*([eE][-+]?[0-9]+)?|[-+]?0[oOxXbB].*")
# Unless they are escaped, a reader takes these for line breaks and folds them.
_ODD_BREAKS = re.compile("[\x85\u2028\u2029]")


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


def _text(dumper: yaml.SafeDumper, text: str) -> yaml.ScalarNode:
    style = "|" if "\n" in text else '"' if _AMBIGUOUS.fullmatch(text) else None
    if _ODD_BREAKS.search(text):
        style = '"'
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _text)


def to_yaml(data: object) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1000)
