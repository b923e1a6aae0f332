"""The parts that all precomputed teachers share: calibration, reliability and label fusion."""
