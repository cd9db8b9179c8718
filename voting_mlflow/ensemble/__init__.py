"""Selection of members, weights, calibration and cutoffs from out-of-fold predictions."""
