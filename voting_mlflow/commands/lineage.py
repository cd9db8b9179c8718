"""`lineage` and `load_studies`: load the provenance of a model and the Optuna studies of its run."""

from typing import Any

from voting_mlflow.errors import InputError
from voting_mlflow.flavor.loading import validate_model_uri
from voting_mlflow.options import document_options, resolve_options
from voting_mlflow.search.study import JOURNAL_FILE, parse_journal
from voting_mlflow.tracking.lineage import diff_lineages, load_lineage
from voting_mlflow.tracking.models import resolve_run_id
from voting_mlflow.tracking.store import open_run_artifact, open_store
from voting_mlflow.uris import redact_credentials


@document_options("lineage")
def lineage(model_uri: Any = None, **options: Any) -> dict[str, Any]:
    """Return the provenance of a model: its version, run, members, trials and data.

    Returns
    -------
    dict
        The model's `lineage.json`, with its `version`, `aliases`, `history` of promotions and evaluations, and each
        member's `trials`. With `compare`, `differences` maps a dotted path to the two values.
    """
    resolved_options = resolve_options("lineage", {"model_uri": model_uri, **options})
    resolved_options.require_options("model_uri")
    validate_model_uri(str(resolved_options.model_uri))
    with open_store() as client:
        record = load_lineage(client, str(resolved_options.model_uri))
        if resolved_options.compare:
            other_record = load_lineage(client, resolved_options.compare)
            record |= {"compared_with": other_record["model_uri"], "differences": diff_lineages(record, other_record)}
        return record


def load_studies(uri: str) -> dict[str, Any]:
    """Load the Optuna studies of the run that trained a model.

    Parameters
    ----------
    uri : str
        A model, such as ``models:/churn/1``, or a run, as ``runs:/ID`` or its id.

    Returns
    -------
    dict of str to optuna.Study
        The study of each member. Trial values have the sign of the optimized metric.
    """
    with open_store() as client, open_run_artifact(client, resolve_run_id(client, uri), JOURNAL_FILE) as path:
        if path is None:
            raise InputError(
                f"{redact_credentials(uri)} has no studies. They are logged with the parent run of train and tune; "
                "for a run of a previous release, see the trials in `lineage`."
            )
        return parse_journal(path.read_text(encoding="utf-8"))
