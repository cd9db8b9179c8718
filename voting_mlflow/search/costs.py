"""The cost model: estimated durations of fits and of the stages that follow the search."""

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from voting_mlflow.data.dataset import Dataset
from voting_mlflow.ensemble.candidates import Candidate, Trial
from voting_mlflow.families import FAMILIES
from voting_mlflow.families.base import DatasetMetadata, ModelFamily, Params, ResourceIncrease

WORKER_RESTART_SECONDS = 0.5  # to send the full dataset to the workers for the refit
_FIT_OVERHEAD_SECONDS = 0.02  # without this term, a fast family would appear many times slower than its estimate
_MIN_SUBSAMPLE_ROW_COUNT = 1500
_SMOOTHING_FACTOR = 0.3  # weight of the latest measurement in the exponential moving average


@dataclass
class CostModel:
    """Each family's estimate of a fit's duration, corrected by the durations measured in this run."""

    families: Mapping[str, ModelFamily]  # by member name
    metadata: DatasetMetadata
    _log_ratios: dict[str, float] = field(default_factory=dict)  # log(measured / estimated), by member name

    def with_fit_budget(self, max_fit_seconds: float) -> CostModel:
        """Return a cost model whose fit budget is at most `max_fit_seconds`, sharing these measurements."""
        return replace(
            self,
            metadata=replace(self.metadata, fit_budget_seconds=min(max_fit_seconds, self.metadata.fit_budget_seconds)),
        )

    def record_duration(self, member_name: str, params: Params, row_count: float, duration_seconds: float) -> None:
        """Update the member's correction factor with the measured duration of one fit."""
        log_ratio = math.log(
            max(duration_seconds, 1e-3) / self._estimate_uncorrected_seconds(member_name, params, row_count)
        )
        self._log_ratios[member_name] = (1 - _SMOOTHING_FACTOR) * self._log_ratios.get(
            member_name, log_ratio
        ) + _SMOOTHING_FACTOR * log_ratio

    def estimate_fit_seconds(self, member_name: str, params: Params, row_count: float) -> float:
        """Return the expected duration of one fit on at most `row_count` rows."""
        return self._get_correction_factor(member_name) * self._estimate_uncorrected_seconds(
            member_name, params, row_count
        )

    def estimate_first_fit_seconds(self, member_name: str) -> float:
        """Return the expected duration of one fit of the first configuration in a built-in member's portfolio."""
        family = self.families[member_name]
        params = self.scale_params_to_budget(
            member_name, family.default_params | family.get_portfolio(self.metadata)[0][1]
        )
        return self.estimate_fit_seconds(member_name, params, self.estimate_max_row_count(member_name, params))

    def estimate_max_row_count(self, member_name: str, params: Params) -> float:
        """Return the number of rows that one fit can be trained on within the fit budget.

        An iterative fit can also be stopped early, so its rows are subsampled only above twice the budget.
        """
        family = self.families[member_name]
        max_seconds = self.metadata.fit_budget_seconds * family.time_fraction * (2 if family.is_iterative else 1)
        max_row_count = family.compute_max_row_count(self.metadata, params)
        row_count = int(min(self.metadata.row_count, max_row_count))
        while (
            row_count > _MIN_SUBSAMPLE_ROW_COUNT
            and not family.is_custom
            and self.estimate_fit_seconds(member_name, params, row_count) > max_seconds
        ):
            row_count = int(row_count * 0.85)
        return row_count if row_count < self.metadata.row_count else max_row_count

    def estimate_time_ratio(self, member_name: str, params: Params, row_count: float, row_ratio: float) -> float:
        """Return the factor by which a fit's duration grows when `row_count` is multiplied by `row_ratio`."""
        if (family := self.families[member_name]).is_custom:
            return row_ratio**1.5
        row_count = min(row_count, self.metadata.row_count)
        scaled_metadata = replace(self.metadata, row_count=int(min(row_count * row_ratio, family.max_row_count)))
        return max(
            (_FIT_OVERHEAD_SECONDS + family.estimate_fit_seconds(scaled_metadata, params))
            / self._estimate_uncorrected_seconds(member_name, params, row_count),
            scaled_metadata.row_count / row_count,
        )

    def scale_params_to_budget(self, member_name: str, params: Params) -> Params:
        """Return `params` adjusted so that one fit uses about the fit budget on this machine."""
        return self.families[member_name].scale_params_to_budget(self._get_corrected_metadata(member_name), params)

    def scale_params_to_rung(self, trial: Trial, params: Params) -> Params:
        """Return a lower-rung trial's `params` adjusted to this fit budget, which is allocated to more rows first."""
        row_count = min(self.estimate_max_row_count(trial.member, params), self.metadata.row_count)
        seconds_with_more_rows = trial.fit_seconds * self.estimate_time_ratio(
            trial.member, params, trial.row_count, max(row_count / trial.row_count, 1)
        )
        return self.families[trial.member].scale_params_to_rung(
            self._get_corrected_metadata(trial.member),
            params,
            ResourceIncrease(
                previous_metadata=replace(
                    self.with_fit_budget(trial.fit_budget_seconds).metadata, row_count=trial.row_count
                ),
                round_count=max(trial.round_counts, default=0),
                time_factor=self.metadata.fit_budget_seconds / seconds_with_more_rows,
            ),
        )

    def _get_correction_factor(self, member_name: str) -> float:
        """Return measured / estimated duration. Without a measurement, use the shrunk median of built-in members."""
        if member_name in self._log_ratios:
            return math.exp(self._log_ratios[member_name])
        log_ratios = [log_ratio for name, log_ratio in self._log_ratios.items() if not self.families[name].is_custom]
        return math.exp(statistics.median(log_ratios) * len(log_ratios) / (len(log_ratios) + 1)) if log_ratios else 1.0

    def _get_corrected_metadata(self, member_name: str) -> DatasetMetadata:
        """Return the metadata with the fit budget converted to the scale of the family's uncorrected estimates."""
        return replace(
            self.metadata,
            fit_budget_seconds=self.metadata.fit_budget_seconds / self._get_correction_factor(member_name),
        )

    def _estimate_uncorrected_seconds(self, member_name: str, params: Params, row_count: float) -> float:
        return _FIT_OVERHEAD_SECONDS + self.families[member_name].estimate_fit_seconds(
            self.metadata if row_count >= self.metadata.row_count else replace(self.metadata, row_count=int(row_count)),
            params,
        )


def estimate_boosting_seconds(data: Dataset) -> float:
    """Return the duration of a typical LightGBM fit, with an approximate feature count.

    The folds are planned before the features are fitted, so the exact count is not available.
    """
    metadata = DatasetMetadata(
        row_count=len(data),
        feature_count=sum({"date": 5, "text": 40}.get(column.column_type, 1) for column in data.schema.columns),
        pair_count=0,
        transform_feature_counts={},
        level_counts=(),
        class_count=len(data.target.classes),
        fit_budget_seconds=math.inf,
    )
    family = FAMILIES["lightgbm"]
    return family.estimate_fit_seconds(metadata, family.get_portfolio(metadata)[0][1] | {"learning_rate": 0.07})


def estimate_selection_seconds(
    candidates: list[Candidate], *, scoring_seconds: float, has_custom_metric: bool, has_latency_limit: bool
) -> float:
    """Return the duration of ensemble selection. `scoring_seconds` is the measured duration of one metric call."""
    score_count = min(sum(candidate.oof_scores.size for candidate in candidates), 5e6)
    metric_call_count = 130 + 20 * min(len(candidates), 12) if has_custom_metric else 60
    return (0.3 + 1.5e-7 * score_count) * (2.5 if has_latency_limit else 1) + metric_call_count * scoring_seconds


def estimate_publishing_seconds(
    candidates: list[Candidate], *, member_count: int, holdout_row_count: int, value_count: int
) -> float:
    """Return the duration of holdout scoring, reporting and logging. The coefficients were measured on two cores.

    `value_count` is the training table's row count times its column count.
    """
    logged_count = min(len(candidates), member_count + 3) or member_count
    logged_fraction = logged_count / max(len(candidates), 1)
    row_microseconds = sum(candidate.member.predictor.estimate_row_microseconds() for candidate in candidates)
    score_count = sum(
        candidate.oof_scores.size + holdout_row_count * candidate.oof_scores.shape[1] for candidate in candidates[:1]
    )
    return (
        1.4
        + 0.2 * logged_count
        + holdout_row_count * logged_fraction * row_microseconds * 0.7e-6  # predicting the holdout
        + score_count * logged_count * 5e-7  # computing the metrics
        # Saving a model takes about 1% of its training time.
        + logged_fraction * sum(candidate.trial.seconds for candidate in candidates if candidate.trial) * 0.01
        + value_count * 4e-8
    )
