"""The thresholds and limits that control the search. The coefficients of time estimates are in `costs`."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class SearchPolicy:
    """The tuning constants of the search. Weights are ensemble weights, which sum to 1."""

    # Folds and fit budgets
    untimed_fit_seconds: float = 120.0  # the fit budget if the run has no time budget
    main_trial_count: int = 6  # trials of a main family that the time budget should cover
    sequential_stage_count: int = 4  # fits that run in sequence, regardless of the worker count
    small_dataset_row_count: int = 3000  # below this, more folds are used if the budget allows
    large_dataset_row_count: int = 50_000  # from this size, a single validation split is sufficient
    default_split_count: int = 5
    min_validation_row_count: int = 6000

    # Rungs
    rung_reduction_factor: int = 6  # the full fit budget divided by the first rung's
    min_low_fidelity_seconds: float = 2.0
    min_rung_speedup: float = 2.5  # with a smaller speedup, the search has one rung
    first_rung_fraction: float = 0.55  # of the search time
    min_next_rung_weight: float = 0.1
    min_budget_growth: int = 2  # ratio of a trial's fit budgets on two consecutive rungs
    min_cost_growth: float = 1.5  # ratio of its estimated fit durations on those rungs

    # Timeouts
    grace_period_seconds: float = 30.0  # allowed past the deadline while a required member has no complete trial
    min_soft_timeout_seconds: float = 0.1
    min_required_soft_timeout_seconds: float = 1.0  # for a member without which the run would fail
    min_hard_timeout_seconds: float = 3.0
    soft_timeout_budget_ratio: float = 1.6  # the maximum soft timeout divided by the fit budget
    min_search_seconds: float = 4.0  # the start-up of `mlflow run` is not counted as far as it would leave less
    min_compilation_seconds: float = 0.5  # a shorter pause only loads cached kernels, and counts against the budget

    # Scheduling and pruning
    cheap_trial_fraction: float = 0.08  # of the total core-seconds; such a trial runs ahead of the portfolio
    expensive_trial_fraction: float = 0.02  # of the total core-seconds; such a trial is pruned if it adds no weight
    reliable_fold_row_count: int = 1000  # validation rows from which the first fold predicts a trial's weight
    min_expensive_trial_weight: float = 0.08
    exploration_weight: float = 0.02  # added to each member's weight, so that no member is starved
    portfolio_gain_ratio: int = 4  # expected gain of a portfolio configuration relative to a sampled one
    max_fit_budget_ratio: float = 2.5  # the maximum fit duration divided by the fit budget

    # Sampling
    startup_trial_count: int = 4  # random trials before TPE starts
    max_failure_count: int = 3
    max_rejection_count: int = 12  # consecutive rejected proposals that end a study
    max_stagnant_trial_count: int = 150  # trials without improvement that end a study
    best_parent_weight: float = 0.02  # selection weight of the best trial as the parent of a proposal
    min_mutated_param_count: int = 3
    trials_per_mutated_param: int = 12  # one more hyperparameter is resampled after this many trials
    max_unscaled_budget_fraction: float = 0.8  # a slower proposal is scaled down to the fit budget
    requeued_trial_count: int = 3  # per member, when a resumed run has different folds or features

    # Shortlist. It is small because the weights overfit the folds if they can choose among many trials.
    top_candidate_count: int = 3  # per study
    max_extra_candidate_count: int = 12  # retained for their weight, regardless of their loss
    rows_per_extra_candidate: int = 1000  # validation rows
    min_candidate_weight: float = 0.03  # a candidate with less is usually dropped from the ensemble
    pruning_exemption_weight: float = 0.15
    reweighting_time_fraction: float = 0.05  # the maximum fraction of the driver's time

    # Refit. The base values apply up to `base_budget_seconds`, and grow with the time budget.
    base_budget_seconds: float = 60.0
    base_seed_count: int = 4  # for a neural network
    base_extra_seed_fraction: float = 0.12  # of the time budget
    base_serving_microseconds: float = 60.0  # per row, for the whole ensemble
    reserved_seed_gain: float = 0.15  # expected gain per extra seed for which time is always reserved


POLICY = SearchPolicy()
