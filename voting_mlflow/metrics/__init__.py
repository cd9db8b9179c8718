"""Metrics, training losses and probability calibration."""
