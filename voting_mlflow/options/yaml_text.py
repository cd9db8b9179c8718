"""A YAML loader for options, which keeps names as strings and limits the size of a document.

It is imported on first use, since most commands read no YAML.
"""

import re
from collections.abc import Collection
from typing import Any

import yaml

from voting_mlflow.errors import InputError, format_one_line

_MAX_VALUE_COUNT = 200_000
_MAX_DEPTH = 50
_TAG_PREFIX = "tag:yaml.org,2002:"


class _Loader(yaml.SafeLoader):
    """Parses 1e-3 as a float. PyYAML follows YAML 1.1, where it is a string."""


_Loader.add_implicit_resolver(f"{_TAG_PREFIX}float", re.compile(r"^[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), "-+0123456789")


def load_yaml(text: str | bytes, *, text_keys: Collection[str] = (), is_text: bool = False) -> Any:
    """Return the parsed document, or raise `InputError`.

    YAML converts 01 to 1 and no to False. These scalars remain strings instead: the keys of the first two levels, the
    values under `text_keys`, and the top-level items if `is_text`.
    """
    try:
        if (root := yaml.compose(text, _Loader)) is None:
            return None
        _check_size(root)
        _tag_as_strings(root, include_values=is_text)
        for key, value in root.value if isinstance(root, yaml.MappingNode) else ():
            _tag_as_strings(value, include_values=str(key.value).replace("-", "_") in text_keys)
        return _Loader("").construct_document(root)
    except RecursionError:
        raise InputError(f"it is nested more than {_MAX_DEPTH} levels deep") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(format_one_line(error, 200)) from None


def _get_children(node: yaml.Node) -> list[yaml.Node]:
    items = node.value if isinstance(node, yaml.CollectionNode) else []
    return [child for item in items for child in (item if isinstance(item, tuple) else [item])]


def _tag_as_strings(node: yaml.Node, *, include_values: bool) -> None:
    keys = [key for key, _ in node.value] if isinstance(node, yaml.MappingNode) else []
    for scalar in [node, *_get_children(node)] if include_values else keys:
        if scalar.tag.removeprefix(_TAG_PREFIX) in ("bool", "int", "float", "timestamp"):
            scalar.tag = f"{_TAG_PREFIX}str"


def _check_size(root: yaml.Node) -> None:
    """Raise if the document is too large or too deep with its aliases expanded."""
    nodes = [root]
    value_count = 0
    for _ in range(_MAX_DEPTH):
        value_count += sum(len(node.value) for node in nodes if isinstance(node, yaml.CollectionNode))
        if value_count > _MAX_VALUE_COUNT:
            raise ValueError(f"it expands to more than {_MAX_VALUE_COUNT:,} values")
        if not (nodes := [child for node in nodes for child in _get_children(node)]):
            return
    raise RecursionError
