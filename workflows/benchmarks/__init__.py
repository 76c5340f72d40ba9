"""dasknewton against tuned AdamW, scikit-learn, CatBoost and LightGBM. See `python -m workflows.benchmarks --help`."""
