"""Option declarations, and their validation into a frozen `CommandOptions`."""

from voting_mlflow.options.options import OPTIONS, SEARCH_COMMANDS, CommandOptions, get_option_names
from voting_mlflow.options.resolving import inherit_options, read_config_file, resolve_options
from voting_mlflow.options.signatures import document_options

__all__ = [
    "OPTIONS",
    "SEARCH_COMMANDS",
    "CommandOptions",
    "document_options",
    "get_option_names",
    "inherit_options",
    "read_config_file",
    "resolve_options",
]
